"""What is installed works without the checkout."""

import subprocess
import sys
import zipfile

import pytest

from dtopk.gpu import nvrtc
from tests.commands import ROOT


def test_a_wheel_finds_its_kernels(tmp_path, monkeypatch):
    backend = pytest.importorskip("hatchling.build")
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / backend.build_wheel(str(tmp_path))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    script = "from dtopk.gpu import nvrtc; print(nvrtc.DIRECTORY, nvrtc._digest(), sep='\\n')"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True)
    assert found.splitlines() == [str(site / "dtopk/gpu/kernels"), nvrtc._digest()]
