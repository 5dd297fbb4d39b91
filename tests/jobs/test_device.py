"""`--device auto`, for machines that are only described."""

from types import SimpleNamespace

import numpy as np
import pytest

from dtopk.jobs.device import choose
from dtopk.launch import devices

GIB = 1 << 30
SEARCH = 2 * 65536 * 2**21 * 256


def chosen(monkeypatch, size, operations, gpus, device="auto", share=1):
    def why_no_gpu():
        assert gpus is not None, "looking for a GPU takes longer than this job"
        return None if gpus else "there is none"

    monkeypatch.setattr(devices, "why_no_gpu", why_no_gpu)
    monkeypatch.setattr(devices, "gpus_for_workers", lambda: list(range(gpus)))
    data = SimpleNamespace(dtype=np.dtype("f4"), host_only=None)
    spec = SimpleNamespace(operands=[data], input_bytes=size, operations=operations)
    return choose(spec, share, device, cores=16, on_cluster=False)


@pytest.mark.parametrize(
    ("size", "operations", "gpus", "expected", "reason"),
    [
        (4 * GIB, 2e9, None, ("cpu", 0), "too small to gain from a GPU"),
        (4000 * GIB, 1e12, None, ("cpu", 0), "time goes to reading"),
        (4000 * GIB, 1e13, 1, ("cpu", 0), "a GPU would take about"),
        (2 * GIB, SEARCH, 0, ("cpu", 0), "no GPU is usable"),
        (2 * GIB, SEARCH, 8, ("gpu", 1), "the CPU would take about"),
        (2 * GIB, 100 * SEARCH, 8, ("gpu", 8), "the CPU would take about"),
    ],
)
def test_auto_takes_what_finishes_first(monkeypatch, size, operations, gpus, expected, reason):
    choice = chosen(monkeypatch, size, operations, gpus)
    assert choice[:2] == expected
    assert reason in choice.reason


def test_only_what_is_left_to_do_counts(monkeypatch):
    assert chosen(monkeypatch, 2 * GIB, SEARCH, None, share=0.001).device == "cpu"


def test_asking_for_gpus_takes_them_all(monkeypatch):
    assert chosen(monkeypatch, 96, 0, 4, "gpu") == ("gpu", 4, None)
