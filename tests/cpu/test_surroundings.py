"""No hang or crash from the surroundings: the kernel cache, a fork, late threads and Ctrl-C."""

import gc
import os
import platform
import subprocess
import sys
import threading

import numpy as np
import pytest
from llvmlite.binding import ffi

import dtopk
from dtopk.cpu import threads
from tests.commands import ROOT

QUICKEST_KERNEL = """
import numpy as np
from dtopk.cpu import tiles
x = np.arange(64).reshape(1, 8, 8).swapaxes(1, 2)
assert (tiles.packed(x) == x).all()
"""
LARGE_CALL = """
import os, signal, sys, threading, time
import numpy as np
import dtopk

def call():
    x = np.arange(1 << 22, dtype=np.float32).reshape(4, -1)
    print(dtopk.topk(x, 1).indices.max(), flush=True)
"""
ANSWER = f"{(1 << 20) - 1}\n"


def run(code, **variables):
    """What it prints, which must not include a complaint."""
    environment = os.environ | {"DASK_DTOPK__THREADS": "2"} | variables
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=90
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def cache_log(folder, before="", **variables):
    cache = {"NUMBA_CACHE_DIR": str(folder), "NUMBA_DEBUG_CACHE": "1"}
    return run(before + QUICKEST_KERNEL, **cache, **variables)


def test_a_damaged_cache_is_replaced(tmp_path):
    cache_log(tmp_path)
    (index,), (code,) = tmp_path.rglob("*.nbi"), tmp_path.rglob("*.nbc")
    whole = code.read_bytes()
    for path, content in (index, b""), (code, b""), (code, whole[:900] + bytes(999) + whole[1899:]):
        path.write_bytes(content)
        assert "data saved" in cache_log(tmp_path)
    log = cache_log(tmp_path)
    assert "data loaded" in log
    assert "saved" not in log


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk(tmp_path):
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert "saved" not in cache_log(tmp_path, no_room, PYTHONDONTWRITEBYTECODE="1")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_two_processors_share_no_file(tmp_path):
    cache_log(tmp_path)
    cache_log(tmp_path, NUMBA_CPU_NAME="generic")
    assert len(list(tmp_path.rglob("*.nbi"))) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("loading", ["numba", "dask"])
def test_a_fork_while_another_thread_makes_the_first_large_call(loading):
    fork = f"""
thread = threading.Thread(target=call)
thread.start()
while {loading!r} not in sys.modules:
    time.sleep(0.001)
if os.fork() == 0:
    signal.alarm(80)
    call()
    os._exit(0)
assert os.wait()[1] == 0
"""
    assert run(LARGE_CALL + fork).count(ANSWER.strip()) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda x: dtopk.topk(x, 3),
        lambda x: dtopk.topk(x, 3, lengths=np.arange(len(x)), where=x > 0.5),
        lambda x: dtopk.approx_topk(x, 3),
        lambda x: dtopk.knn(x[:2], x, 3),
        lambda x: dtopk.knn(x[:20], x, 3),
        lambda x: dtopk.Index(x).search(x[:2], 3),
    ],
)
def test_a_warm_call_takes_no_lock_of_llvm_that_a_fork_could_inherit(call):
    x, events = np.random.default_rng(0).random((500, 1000), np.float32), []
    call(x)
    callbacks = lambda: events.append("taken"), lambda: events.append("released")
    gc.collect()  # what a compilation leaves behind is freed under that lock
    ffi.register_lock_callback(*callbacks)
    try:
        call(x)
    finally:
        ffi.unregister_lock_callback(*callbacks)
    assert events == []


def test_a_call_from_a_thread_that_outlives_the_main_one():
    late = "threading.Thread(target=lambda: (threading.main_thread().join(), call())).start()"
    assert run(LARGE_CALL + late) == ANSWER


def test_the_caller_does_the_work_of_threads_that_cannot_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    threads.for_each((done := []).append, range(5), 3, long=True)
    assert done == [0, 1, 2, 3, 4]


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
@pytest.mark.parametrize("thread_count", ["1", "2"])
def test_ctrl_c_ends_a_call_of_many_minutes_and_its_threads(thread_count):
    interrupted = """
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
call()
rows = np.broadcast_to(np.arange(1 << 24, dtype=np.float32), (1 << 18, 1 << 24))
threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    dtopk.topk(rows, 1)
except KeyboardInterrupt:
    for thread in threading.enumerate()[1:]:
        thread.join()
    call()
"""
    assert run(LARGE_CALL + interrupted, DASK_DTOPK__THREADS=thread_count) == 2 * ANSWER
