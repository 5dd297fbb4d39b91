import dask
import numpy as np
import pytest

from dtopk.cli.common import ProgressBar
from dtopk.jobs.stores.draft import Draft
from tests.commands import X, fail


@pytest.fixture
def small_job(monkeypatch, tmp_path):
    """`x.npy` in the working directory, to be read in six blocks of four rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ProgressBar, "QUIET_SECONDS", 1000)
    np.save("x.npy", X)
    with dask.config.set({"dtopk.chunk-size": X[:4].nbytes, "dtopk.device": "cpu"}):
        yield


@pytest.fixture
def interrupt(monkeypatch):
    """Runs a command whose store's disk goes away after some blocks."""

    def run(arguments, blocks):
        write, left = Draft.write, iter(range(blocks))

        def flaky(*arguments):
            if next(left, None) is None:
                raise OSError("the disk went away")
            write(*arguments)

        with monkeypatch.context() as patch, dask.config.set({"dtopk.threads": 1}):
            patch.setattr(Draft, "write", flaky)
            assert "the disk went away" in fail(*arguments)

    return run
