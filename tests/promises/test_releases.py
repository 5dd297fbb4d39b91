import sys
from importlib.util import find_spec

import pytest

from tests.commands import ROOT, output_of

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")


@pytest.mark.parametrize(
    ("program", "stored"),
    [
        ("release_one.py", "release-one"),
        ("release_two.py", "release-two"),
        pytest.param("release_two_torch.py", "release-two", marks=needs_torch),
    ],
)
def test_its_program_runs_and_what_it_stored_opens(tmp_path, program, stored):
    paths = ROOT / "tests/promises" / program, ROOT / "tests/data" / stored
    output_of(sys.executable, *paths, cwd=tmp_path, seconds=240)
