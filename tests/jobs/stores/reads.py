"""Watches which entries of which files a job in this process reads."""

import math
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from dtopk.core.boxes import extent
from dtopk.io.shards.concatenated import Concatenated


@contextmanager
def counted(fail_after=math.inf):
    """Yields the number of entries read, by file name. Past `fail_after` of them, reading fails."""
    counts, read = Counter(), Concatenated.read

    def counting(joined, box):
        if counts.total() >= fail_after:
            raise OSError("the input went away")
        for source, own, _ in joined._parts(box):
            if entries := math.prod(extent(own)):
                counts[Path(source.path).name] += entries
        return read(joined, box)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Concatenated, "read", counting)
        yield counts
