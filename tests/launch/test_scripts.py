"""The launch scripts: on a real SLURM and a real sshd, and with stand-ins that fail."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import oracle
from tests.commands import ROOT, Process, output_of, read_store
from tests.strategies import make

X = make("ties", (120, 500), np.float32)
SCRIPTS, SITE = ROOT / "cluster", Path(__file__).with_name("site")
DAEMONS = Path(sys.prefix, "daemons")
JOB = "run", "../x.npy", "-k", 3, "-o", "the best; ever.zarr"
EXPECTED_LINE = re.compile(r"scheduler tls://\S+ is up, with .*|\[[# ]+\] .*|.* on the CPU.*")


def executable(path, body):
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, which has the only `dtopk` on the PATH."""
    np.save(tmp_path / "x.npy", X)
    (folder := tmp_path / "it's $(a) folder").mkdir()
    # Variables do not cross SSH.
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    settings = (
        f"PYTHONPATH={shlex.quote(path)} DASK_DTOPK__DEVICE=cpu DASK_DTOPK__CLUSTER__WORKERS=1"
    )
    executable(folder / "dtopk", f'{settings} exec "{sys.executable}" -m dtopk "$@"')
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def site(tmp_path):
    """The start of a command that runs where the daemons do."""
    if not DAEMONS.is_dir():
        pytest.skip(f"needs SLURM and sshd: run tests/launch/site/unpack.sh {DAEMONS}")
    probe = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "ip", "-V"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs `ip`, and the right to make namespaces with `unshare`")
    (state := tmp_path / "state").mkdir()
    return SITE / "run.sh", DAEMONS, state


def check_success(log, hosts):
    assert [line for line in log.splitlines() if not EXPECTED_LINE.fullmatch(line)] == []
    assert log.count("with 1 CPU worker") == hosts
    oracle.assert_same(read_store(Path(JOB[-1])), oracle.topk(X, 3))
    assert not list(Path().glob(".*"))


def test_one_machine(folder):
    check_success(output_of(SCRIPTS / "one-machine.sh", *JOB), hosts=1)


def test_ssh_hosts(folder, site):
    check_success(output_of(*site, "ssh", SCRIPTS / "ssh-hosts.sh", "first,second", *JOB), hosts=2)


def on_slurm(site, *job):
    """The exit status and the log of a batch job."""
    # `sbatch --wait` would look only every half minute.
    wait = 'sbatch "$@" && while [[ $(squeue -h) ]]; do sleep 0.5; done && scontrol show job'
    submit = "bash", "-c", wait, "-", "--nodes=2", "--output=log", SCRIPTS / "slurm.sh"
    report = output_of(*site, "slurm", *submit, *job, seconds=120)
    return int(re.search(r" ExitCode=(\d+):0", report)[1]), Path("log").read_text()


def test_slurm(folder, site):
    status, log = on_slurm(site, *JOB)
    assert status == 0, log
    check_success(log, hosts=2)


@pytest.mark.slow
def test_slurm_waits_for_a_late_node_and_reports_only_the_jobs_mistake(folder, site):
    real = (folder / "dtopk").rename(folder / "real")
    late = "[[ $2 != join || $SLURMD_NODENAME != second ]] || sleep 8"
    executable(folder / "dtopk", f'{late}\nexec {shlex.quote(str(real))} "$@"')
    status, log = on_slurm(site, "run", "../x.npy", "-k", 999)
    (complaint,) = [line for line in log.splitlines() if not EXPECTED_LINE.fullmatch(line)]
    assert (status, "k=999" in complaint) == (1, True)


@pytest.mark.parametrize("script", ["ssh-hosts.sh first,second", "slurm.sh"])
def test_a_script_does_not_wait_for_workers_that_failed(folder, script):
    name, *hosts = script.split()
    executable(folder / "ssh", "exit 255")
    executable(folder / "srun", "exit 1")
    with Process(SCRIPTS / name, *hosts, *JOB, DTOPK_HOST="127.0.0.1") as job:
        assert job.finish() == 1
        assert re.search("no host has workers|left no workers", job.log)


def test_scripts_are_clean_under_shellcheck():
    shellcheck = shutil.which("shellcheck", path=Path(sys.executable).parent)
    if not shellcheck:
        pytest.skip("needs shellcheck")
    subprocess.run([shellcheck, *SCRIPTS.glob("*.sh"), *SITE.glob("*.sh")], check=True)
