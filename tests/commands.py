"""Runs the `dtopk` command for tests: in this process, or in real ones that cannot outlive them."""

import io
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import psutil
import zarr

from dtopk.cli import main
from tests.strategies import make

ROOT = Path(__file__).parent.parent
DTOPK = (sys.executable, "-m", "dtopk")
X = make("half-nan", (24, 16384), "f4")  # what the fixture `small_job` saves
RUN = ("run", "x.npy", "-k", 5)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def invoke(*arguments):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with redirect_stdout(out), redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.getvalue(), err.getvalue())


def succeed(*arguments):
    outcome = invoke(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome


def fail(*arguments):
    """The one line with which the command fails."""
    status, out, err = invoke(*arguments)
    assert status != 0
    assert not out
    assert len(err.splitlines()) == 1, err
    return err.removesuffix("\n")


def read_store(path):
    group = zarr.open_group(path, mode="r")
    assert group.attrs["dtopk"]["complete"]
    values, indices = group["values"][...], group["indices"][...]
    is_bfloat16 = group["values"].attrs.get("dtype") == "bfloat16"
    return values.view(ml_dtypes.bfloat16) if is_bfloat16 else values, indices


def read_npz(path):
    with np.load(path) as arrays:
        values, indices = arrays["values"], arrays["indices"]
    return values.view(ml_dtypes.bfloat16) if values.dtype == "V2" else values, indices


def contents(path):
    files = (file for file in Path(path).rglob("*") if file.is_file())
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in files}


def eventually(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return found


class Process:
    """A command in a process group of its own. If a test fails, pytest shows what it wrote."""

    def __init__(self, *command, cwd=None, quiet=False, **variables):
        self._quiet = quiet
        path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        environment = os.environ | {"PYTHONPATH": path} | variables
        # compute-sanitizer sets this. A child that it does not trace would load the tool's library
        # in CuPy's first CUB reduction, and then wait for the tool for ever.
        environment.pop("NVTX_INJECTION64_PATH", None)
        self.popen = subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def family(self):
        """The processes of its session that still run."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.popen.pid and process.status() != "zombie":
                    found.append(process)
        return found

    def wait_for(self, text, seconds=60):
        eventually(lambda: text in self.log or self.popen.poll() is not None, repr(text), seconds)
        assert text in self.log, self.log

    def finish(self, seconds=90):
        """Its exit status, once it and all that it started have ended."""
        status = self.popen.wait(seconds)
        eventually(lambda: not self.family(), "its children to end", 10)
        return status

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()
        self.popen.wait()
        if not self._quiet or any(error):
            print(f"$ {' '.join(self.popen.args)}\n{self.log}")
        self._log.close()


def output_of(*command, seconds=90, **options):
    with Process(*command, **options) as process:
        assert process.finish(seconds) == 0, process.log
        return process.log


class Cluster(NamedTuple):
    folder: Path
    up: Process
    join: Process | None


@contextmanager
def cluster_in(folder, device="cpu", join=True):
    """`cluster up` and one `cluster join`, with a worker each."""
    options = folder, "--device", device, "--workers", 1
    with ExitStack() as stack:
        up, joined = stack.enter_context(Process(*DTOPK, "cluster", "up", *options)), None
        up.wait_for("is up")
        if join:
            joined = stack.enter_context(Process(*DTOPK, "cluster", "join", *options))
            joined.wait_for("is up")
        yield Cluster(folder, up, joined)


def listening_hosts(processes):
    sockets = [socket for process in processes for socket in process.net_connections()]
    return {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
