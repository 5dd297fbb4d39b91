import dask
import pytest

from dtopk.io import upload
from dtopk.io.sources import raw


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, tmp_path):
    """Small arrays are cut as large ones are, and files go to a folder of the test's own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(raw, "SHORTEST_READ", 64)
    monkeypatch.setattr(upload, "PIECE_BYTES", 1000)
    with dask.config.set({"dtopk.chunk-size": {"cpu": 4000, "gpu": 4000}}):
        yield
