"""Which device finishes a job first, from its bytes, its arithmetic and the hardware.

The rates are round figures for a server's cores and a recent card. They need only be right to
within a factor of two or so, as near the crossing either choice is good.
"""

from typing import NamedTuple

from dtopk.jobs.spec import Spec
from dtopk.launch import devices

CORE_BYTES_PER_SECOND = 2e9  # while all cores share the memory
CORE_OPERATIONS_PER_SECOND = 6e10
GPU_BYTES_PER_SECOND = 1.6e10  # over its link; one core feeds it no faster than it would rank
GPU_OPERATIONS_PER_SECOND = 1e14
GPU_START_SECONDS = 1.5
CLUSTER_START_SECONDS = 6


class Choice(NamedTuple):
    device: str
    gpus: int = 0  # of this machine
    reason: str | None = None  # where `auto` chose


def choose(spec: Spec, share: float, device: str, cores: int, on_cluster: bool) -> Choice:
    """On a cluster `auto` stays open, as the workers' devices have started already."""
    for data in spec.operands:
        if device == "gpu" and data.dtype.kind in "mM":
            raise TypeError(f"{data.path} has dtype {data.dtype}, which only the CPU supports")
    reason = next(filter(None, (data.host_only for data in spec.operands)), None)
    if reason and device != "cpu":
        return Choice("cpu", reason=f"only the CPU supports this input: {reason}")
    if on_cluster or device == "cpu":
        return Choice(
            device, reason="that is where the cluster's workers run" if device == "auto" else None
        )
    if device == "gpu":
        if problem := devices.why_no_gpu():
            raise RuntimeError(f"--device gpu needs a usable GPU, but {problem}")
        return Choice(device, _usable_gpus())
    return _fastest(share * spec.input_bytes, share * spec.operations, cores)


def _fastest(size: float, operations: float, cores: int) -> Choice:
    """Decoding and fetching take the same cores the same time for either, and so are left out."""
    reading = size / (cores * CORE_BYTES_PER_SECOND)
    on_cpu = reading + operations / (cores * CORE_OPERATIONS_PER_SECOND)

    def on_gpus(count: int) -> float:
        start = GPU_START_SECONDS if count == 1 else CLUSTER_START_SECONDS
        moving = max(reading, size / (count * GPU_BYTES_PER_SECOND))
        return start + moving + operations / (count * GPU_OPERATIONS_PER_SECOND)

    # Even looking for a GPU takes a second.
    if on_cpu <= GPU_START_SECONDS:
        return Choice("cpu", reason="the job is too small to gain from a GPU")
    if on_cpu <= reading + GPU_START_SECONDS:
        return Choice("cpu", reason="the job's time goes to reading, which a GPU cannot speed up")
    if devices.why_no_gpu():
        return Choice("cpu", reason="no GPU is usable")
    gpus = min(1, _usable_gpus(), key=on_gpus)
    if on_cpu <= on_gpus(gpus):
        return Choice("cpu", reason=f"a GPU would take about {on_gpus(gpus):.0f} s")
    return Choice("gpu", gpus, f"the CPU would take about {on_cpu:.0f} s")


def _usable_gpus() -> int:
    return max(1, len(devices.gpus_for_workers()))
