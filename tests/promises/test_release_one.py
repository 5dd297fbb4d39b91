import sys

from tests.commands import ROOT, output_of


def test_its_program_runs_and_what_it_stored_opens(tmp_path):
    program, stored = ROOT / "tests/promises/program.py", ROOT / "tests/data/release-one"
    output_of(sys.executable, program, stored, cwd=tmp_path)
