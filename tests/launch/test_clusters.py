"""`dtopk cluster`, jobs on it, and what crashes do to them, all with real processes."""

import json
import os
import re
import signal
import socket
import stat
import sys
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from pathlib import Path

import dask
import ml_dtypes
import numpy as np
import pytest
import zarr
from cryptography import x509
from distributed import Client, Event, LocalCluster, Security

import dtopk
from tests import oracle
from tests.commands import (
    DTOPK,
    ROOT,
    Process,
    cluster_in,
    eventually,
    fail,
    listening_hosts,
    output_of,
    read_store,
    succeed,
)
from tests.strategies import make

X = make("ties", (120, 500), ml_dtypes.bfloat16).astype("f4")
ONE_ROW_A_BLOCK = {"DASK_DTOPK__CHUNK_SIZE__CPU": "2000", "DASK_DTOPK__DEVICE": "cpu"}


@pytest.fixture(autouse=True)
def inputs(monkeypatch, tmp_path):
    """In a folder that is not the workers' own working directory."""
    monkeypatch.chdir(tmp_path)
    zarr.create_array("x.zarr", data=X, chunks=(1, 500))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_in(tmp_path_factory.mktemp("shared") / "cluster") as cluster:
        yield cluster


@pytest.fixture
def impatient():
    with dask.config.set({"dtopk.cluster": {"connect-timeout": "0.5s", "start-timeout": "0.5s"}}):
        yield


def address_of(folder):
    return json.loads((folder / "cluster.json").read_text())["address"]


def finished_blocks():
    return list(Path("o.zarr").glob("draft-*/[0-9]*"))


def test_status_shows_the_workers(cluster):
    out = succeed("cluster", "status", cluster.folder).out
    assert f"{address_of(cluster.folder)} with 2 workers" in out
    assert len(re.findall(r"tls://127.0.0.1:\d+ +\d+ +[\d.]+ MiB of [\d.]+ GiB +none", out)) == 2
    assert "no work is running" in out
    assert ("dashboard" in out) == bool(find_spec("bokeh"))


def test_status_shows_running_work(cluster):
    with dtopk.connect(cluster.folder) as client:
        running = client.submit(lambda: Event("end").wait())
        waiting = client.submit(bool, running)
        eventually(lambda: any(client.processing().values()), "the task to start")
        assert "tasks: 1 on workers, 1 waiting" in succeed("cluster", "status", cluster.folder).out
        Event("end", client).set()
        assert waiting.result()


def test_only_the_owner_and_this_machine_have_access(cluster):
    for path in (cluster.folder, *cluster.folder.iterdir()):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    assert listening_hosts(cluster.up.family() + cluster.join.family()) == {"127.0.0.1"}


def test_a_client_without_the_keys_cannot_connect(cluster, impatient):
    address = address_of(cluster.folder)
    assert "needs keys" in fail("run", "x.zarr", "-k", 1, "--cluster", address)
    assert "refuses" in fail("run", "x.zarr", "-k", 1, "--cluster", address.replace("tls", "tcp"))
    # This one trusts the scheduler, so that it is the scheduler which has to refuse.
    stranger = Security.temporary()
    stranger.tls_ca_file = json.loads((cluster.folder / "cluster.json").read_text())["certificate"]
    with pytest.raises(OSError, match=r"unknown ca|closed|reset"):
        Client(address, security=stranger, timeout=1)


def test_jobs_and_connect(cluster):
    np.save("x.npy", x := make("normal", (50, 3000), ml_dtypes.bfloat16))
    where = "--cluster", cluster.folder
    with dask.config.set({"dtopk.chunk-size.cpu": 70_000}):
        assert "on the CPU" in succeed("run", "x.npy", "-k", 7, "-o", "o.zarr", *where).err
        succeed("run", "x.npy", "-k", 7, "--recall-target", 0.5, "-o", "o.npz", *where)
    oracle.assert_same(read_store("o.zarr"), oracle.topk(x, 7))
    with dtopk.connect(cluster.folder) as client:
        assert len(client.nthreads()) == 2
        stored = [dtopk.read_array("o.npz", key) for key in ("values", "indices")]
        oracle.assert_same(stored, oracle.approx_topk(x, 7, 256))


def test_mistakes_on_a_cluster_get_one_line(cluster):
    job = "run", "x.zarr", "-k", 1, "--cluster", cluster.folder
    assert "is a CPU worker" in fail(*job, "--device", "gpu")
    assert "already up" in fail("cluster", "up", cluster.folder, "--workers", 0)
    Path("x.zarr/c/3/0").write_bytes(b"damaged")
    assert "cannot read" in fail(*job, "-o", "o.zarr")


def test_a_client_that_fails_to_close_hides_no_error(cluster, monkeypatch):
    def close_badly(client, close=Client.close):
        close(client)
        monkeypatch.setattr(Client, "close", close)
        raise ValueError("IOStream is not idle")

    monkeypatch.setattr(Client, "close", close_badly)
    assert "k=999" in fail("run", "x.zarr", "-k", 999, "--cluster", cluster.folder)


def test_a_worker_killed_mid_job_changes_nothing(cluster):
    with dtopk.connect(cluster.folder) as client:
        victim = min(client.run(os.getpid).values())
    command = *DTOPK, "run", "x.zarr", "-k", 9, "-o", "o.zarr", "--cluster", cluster.folder
    with Process(*command, **ONE_ROW_A_BLOCK) as job:
        eventually(lambda: len(finished_blocks()) >= 5, "the first blocks")
        os.kill(victim, signal.SIGKILL)
        assert 0 < len(finished_blocks()) < len(X)
        assert job.finish() == 0
        assert job.log.count("warning: lost the worker tls://") == 1
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 9))
    with dtopk.connect(cluster.folder) as client:
        client.wait_for_workers(2, timeout=60)
        assert victim not in client.run(os.getpid).values()


def test_a_job_killed_and_run_again_skips_the_finished_blocks():
    command = *DTOPK, "run", "x.zarr", "-k", 9, "-o", "o.zarr"
    with Process(*command, **ONE_ROW_A_BLOCK) as job:
        eventually(lambda: len(finished_blocks()) >= 5, "the first blocks")
        job.popen.kill()
        assert job.finish() == -signal.SIGKILL
    rows = [marker.name.split(".")[0] for marker in finished_blocks()]
    written = {row: Path("o.zarr/values/c", row, "0").stat().st_mtime_ns for row in rows}
    assert 0 < len(rows) < len(X)
    assert f"wrote {len(X) - len(rows)} of {len(X)} blocks" in output_of(
        *command, **ONE_ROW_A_BLOCK
    )
    assert written == {row: Path("o.zarr/values/c", row, "0").stat().st_mtime_ns for row in rows}
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 9))


def test_batch_job_example(cluster):
    sizes = "--shards", 3, "--users", 10, "--items", 400, "--device", "cpu"
    out = output_of(sys.executable, ROOT / "examples/batch_job.py", cluster.folder, "work", *sizes)
    x = np.concatenate([np.load(f"work/scores-{number}.npy") for number in range(3)])
    oracle.assert_same(read_store("work/best.zarr"), oracle.topk(x, 100))
    assert "user {}, item {}".format(*np.unravel_index(x.argmax(), x.shape)) in out


@pytest.mark.parametrize("how", ["down", "Ctrl-C", "SIGTERM"])
def test_stopping_leaves_no_process(tmp_path, how):
    with cluster_in(tmp_path / "cluster") as (folder, up, join):
        if how == "down":
            succeed("cluster", "down", folder)
        elif how == "Ctrl-C":
            os.killpg(up.popen.pid, signal.SIGINT)  # as a terminal does
        else:
            up.popen.terminate()
        assert (up.finish(), join.finish()) == (0, 0)
        assert not list(folder.iterdir())
        assert "KeyboardInterrupt" not in up.log


def test_a_signal_while_workers_start_leaves_no_process():
    with Process(*DTOPK, "cluster", "up", "cluster", "--device", "cpu", "--workers", 1) as up:
        eventually(lambda: len(up.family()) > 1, "a first child")
        up.popen.terminate()
        assert up.finish() == 0
    assert not list(Path("cluster").iterdir())


@pytest.mark.slow
def test_a_cluster_that_dies_fails_its_job_and_leaves_a_stale_folder(tmp_path, impatient):
    with cluster_in(tmp_path / "cluster") as (folder, up, join):
        command = "run", "x.zarr", "-k", 9, "-o", "o.zarr", "--cluster", folder
        with Process(*DTOPK, *command, **ONE_ROW_A_BLOCK) as job:
            eventually(finished_blocks, "the first block")
            up.popen.kill()
            assert job.finish() == 1
            assert job.log.splitlines()[-1].startswith("dtopk: the cluster was lost")
        assert (up.finish(), join.finish()) == (-signal.SIGKILL, 1)
        assert join.log.splitlines()[-1].endswith("was lost")
    for arguments in (command, *(("cluster", verb, folder) for verb in ("status", "join", "down"))):
        assert "is stale" in fail(*arguments)
    patience = {"DASK_DTOPK__CLUSTER__CONNECT_TIMEOUT": "0.5s"}
    with Process(*DTOPK, "cluster", "up", folder, "--workers", 0, **patience) as up:
        up.wait_for("is up")
        assert "has no workers" in fail(*command)


def test_folders_that_name_no_reachable_cluster(cluster):
    record = json.loads((cluster.folder / "cluster.json").read_text())
    for text, cause in [
        (json.dumps(record | {"hostname": "elsewhere"}), "start it with --host"),
        (json.dumps(record | {"format_version": 2}), "format version 2"),
        ("[]", "not a file that `dtopk cluster up` wrote"),
    ]:
        Path("cluster.json").write_text(text)
        assert cause in fail("cluster", "status", ".")


def test_the_address_of_another_cluster(impatient):
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, processes=False, **options) as theirs:
        succeed("run", "x.zarr", "-k", 3, "-o", "o.zarr", "--cluster", theirs.scheduler_address)
        dashboard = f"127.0.0.1:{theirs.scheduler.http_server.port}"
        assert "no scheduler answers" in fail("run", "x.zarr", "-k", 3, "--cluster", dashboard)
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 3))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = "{}:{}".format(*silent.getsockname())
        assert "no scheduler answers" in fail("run", "x.zarr", "-k", 3, "--cluster", address)


def test_the_command_needs_no_main_guard():
    Path("script.py").write_text(
        "from dtopk.cli import main\nmain('cluster up cluster --device cpu --workers 1'.split())\n"
    )
    with Process(sys.executable, "script.py") as up:
        up.wait_for("is up")
        succeed("run", "x.zarr", "-k", 3, "-o", "o.zarr", "--cluster", "cluster")
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 3))


def test_the_options_of_workers_and_the_dashboard(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "is in use" in fail("cluster", "up", "c", "--workers", 0, "--dashboard-port", port)
    options = "--device", "cpu", "--workers", 1, "--threads", 3, "--memory-limit", "1 GiB"
    options += "--local-directory", "spill", "--dashboard-port", port
    with Process(*DTOPK, "cluster", "up", "c", *options) as up:
        up.wait_for("is up")
        assert re.search(r" 3 +[\d.]+ MiB of 1.00 GiB", succeed("cluster", "status", "c").out)
        with dtopk.connect("c") as client:
            (folder,) = client.run(lambda dask_worker: dask_worker.local_directory).values()
            assert Path(folder).is_relative_to(tmp_path / "spill")
            assert (
                client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.http_server.port)
                == port
            )


@pytest.mark.parametrize("limit", ["lots", "-1GiB", "16", "inf"])
def test_a_bad_memory_limit_is_named(limit):
    assert "--memory-limit" in fail(
        "cluster", "up", "c", "--device", "cpu", "--memory-limit", limit
    )


@pytest.mark.parametrize("verb", ["", "up", "join", "status", "down"])
def test_help_has_an_example_and_every_default(verb):
    text = succeed("cluster", *verb.split(), "--help").out
    assert re.search(rf"Example:\n +dtopk cluster {verb}", text)
    options = text.partition("  -h, --help")[0].split("\n  --")[1:]
    assert [option for option in options if "default" not in option] == []


def test_the_certificate_holds_on_a_host_whose_clock_is_behind(cluster):
    text = json.loads((cluster.folder / "cluster.json").read_text())["certificate"]
    certificate, now = x509.load_pem_x509_certificate(text.encode()), datetime.now(UTC)
    assert certificate.not_valid_before_utc < now - timedelta(days=1)
    assert now + timedelta(days=360) < certificate.not_valid_after_utc


def test_an_adaptive_cluster_without_workers_starts_one():
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, processes=False, **options) as theirs:
        theirs.adapt(minimum=0, maximum=1, interval="50ms", wait_count=1)
        succeed("run", "x.zarr", "-k", 3, "-o", "o.npz", "--cluster", theirs.scheduler_address)
    with np.load("o.npz") as stored:
        oracle.assert_same((stored["values"], stored["indices"]), oracle.topk(X, 3))
