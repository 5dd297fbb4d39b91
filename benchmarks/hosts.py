"""A job with a large k on three hosts, which are network namespaces with links of 1 Gbit/s.

    unshare -n -m python benchmarks/hosts.py [FOLDER]

It needs root, `ip` and `tc`, and touches no real network. FOLDER is a checkout of another release
to compare with. The last run cuts one host off in the middle of the job.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import zarr

import dtopk

N, K, HOSTS = 240_000_000, 8_000_000, 3


def shell(command: str) -> None:
    subprocess.run(command.split(), check=True)


def make_hosts() -> None:
    if subprocess.check_output(["ip", "-oneline", "address"]):  # a new namespace has none
        sys.exit("run this under `unshare -n -m`")
    shell("mount -t tmpfs none /run")
    shell("ip link add hub up type bridge")
    for host in range(HOSTS):
        shell(f"ip netns add host{host}")
        shell(f"ip link add link{host} up master hub type veth peer eth0 netns host{host}")
        shell(f"ip -n host{host} address add 10.0.0.{host + 1}/24 dev eth0")
        for device in "lo", "eth0":
            shell(f"ip -n host{host} link set {device} up")
        for end in f"tc qdisc add dev link{host}", f"tc -n host{host} qdisc add dev eth0":
            shell(f"{end} root tbf rate 1gbit burst 1mb latency 50ms")


def start(host: int, checkout: Path, folder: Path, *arguments: object) -> subprocess.Popen[str]:
    command = [
        "ip",
        "netns",
        "exec",
        f"host{host}",
        sys.executable,
        "-m",
        "dtopk",
        *map(str, arguments),
    ]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True)


@contextmanager
def cluster(checkout: Path, folder: Path) -> Iterator[None]:
    options = "c", "--device", "cpu", "--workers", 1, "--threads", 1, "--memory-limit", "6GiB"
    with ExitStack() as running:
        for host in range(HOSTS):
            verb = ["join"] if host else ["up", "--host", "10.0.0.1"]
            process = start(host, checkout, folder, "cluster", *verb, *options)
            running.callback(process.communicate)
            running.callback(process.terminate)
            assert "is up" in (line := process.stderr.readline()), line
        yield


def mebibytes_sent() -> float:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if "link" in line) / 2**20


def run(
    name: str, checkout: Path, folder: Path, expected: np.ndarray, cut_after: float = 0
) -> float:
    began, sent = time.perf_counter(), mebibytes_sent()
    job = start(
        0, checkout, folder, "run", "x.npy", "-k", K, "-o", f"{began}.zarr", "--cluster", "c"
    )
    if cut_after:
        time.sleep(cut_after)
        shell("ip link set link2 down")
    _, log = job.communicate()
    seconds = time.perf_counter() - began
    assert job.returncode == 0, log
    assert (zarr.open_group(folder / f"{began}.zarr")["indices"][:] == expected).all()
    moved, lost = mebibytes_sent() - sent, log.count("lost the worker")
    print(f"| {name} | {seconds:.1f} | {moved:.0f} | {lost} |", flush=True)
    return seconds


def main() -> None:
    make_hosts()
    ours = Path(dtopk.__file__).parent.parent
    print("| Run | Seconds | MiB on the links | Workers lost |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        np.save(
            (folder := Path(name)) / "x.npy", x := np.random.default_rng(0).random(N, np.float32)
        )
        expected = dtopk.topk(x, K).indices
        for checkout in *map(Path, sys.argv[1:]), ours:
            with cluster(checkout.resolve(), folder):
                for label in "first job", "second job", "third job":
                    seconds = run(f"{checkout.name}, {label}", checkout.resolve(), folder, expected)
                if checkout is ours:
                    run("With a host cut off", ours, folder, expected, cut_after=0.6 * seconds)
                    shell("ip link set link2 up")


if __name__ == "__main__":
    main()
