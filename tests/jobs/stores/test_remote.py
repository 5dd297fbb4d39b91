"""Jobs from S3 to S3."""

import http.client
import random
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import xarray as xr
import zarr

from tests import oracle
from tests.commands import (
    DTOPK,
    Process,
    X,
    cluster_in,
    eventually,
    fail,
    output_of,
    read_store,
    succeed,
)
from tests.s3 import s3, s3_endpoint

__all__ = ["s3", "s3_endpoint"]
pytestmark = pytest.mark.usefixtures("small_job")


@pytest.fixture
def job(s3):
    """Of three blocks. Its last argument is the output."""
    zarr.create_array(s3.url("x.zarr"), data=X, chunks=X[:8].shape)
    return "run", s3.url("x.zarr"), "-k", 5, "-o", s3.url("o.zarr")


def objects(s3, store):
    s3.fs.invalidate_cache()
    found = s3.fs.cat(s3.fs.find(s3.url(store)) or [])
    return {path.removeprefix(f"{s3.name}/{store}"): contents for path, contents in found.items()}


def test_a_store_resumes_and_equals_one_on_disk(s3, job, interrupt):
    interrupt(job, 2)
    assert "wrote 1 of 3 blocks" in succeed(*job).err
    oracle.assert_same(read_store(job[-1]), oracle.topk(X, 5))
    assert "nothing was left to do" in succeed(*job).err
    succeed(*job[:-1], "local.zarr")
    s3.fs.put("local.zarr", s3.url("local.zarr"), recursive=True)
    assert objects(s3, "o.zarr") == objects(s3, "local.zarr")


def test_a_rewritten_input_is_refused_until_the_job_overwrites(s3, job):
    np.save("negated.npy", -X)  # of the same size
    job = "run", s3.url("x.npy"), *job[2:]
    s3.fs.put("x.npy", job[1])
    succeed(*job)
    s3.fs.put("negated.npy", job[1])
    assert "has changed" in fail(*job)
    succeed(*job, "--overwrite")
    oracle.assert_same(read_store(job[-1]), oracle.topk(-X, 5))


def test_a_labelled_store_opens_in_xarray(s3):
    heat = xr.DataArray([3.0, 9.0, 5.0], {"day": [7, 8, 9]}, name="heat")
    heat.to_netcdf("heat.nc")
    s3.fs.put("heat.nc", s3.url("heat.nc"))
    succeed("run", s3.url("heat.nc"), "--dim", "day", "-k", 2, "-o", s3.url("o.zarr"))
    found = xr.open_zarr(s3.url("o.zarr"), chunks=None).heat
    assert (found.values.tolist(), found.day.values.tolist()) == ([9, 5], [8, 9])


def test_nothing_but_a_store_is_replaced(s3, job):
    s3.fs.pipe({s3.url("o.zarr/thesis.tex"): b"precious", s3.url("file.zarr"): b"precious"})
    before = objects(s3, "")
    assert "is not a result of dtopk" in fail(*job)
    assert "holds thesis.tex" in fail(*job, "--overwrite")
    assert "file.zarr" in fail(*job[:-1], s3.url("file.zarr"))
    assert "overwrite the input" in fail(*job[:-1], s3.url("x.zarr/best.zarr"), "--overwrite")
    assert "bucket does not exist" in fail(*job[:-1], f"s3://{s3.name}-not/o.zarr")
    assert objects(s3, "") == before


@pytest.fixture
def hiccups(s3, s3_endpoint, monkeypatch):
    """Counts the requests for each chunk or marker. The server is unavailable for the first."""
    requests = Counter()

    class Proxy(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, reply = 503, [("Content-Length", "0")], b""
            is_chunk = self.path.endswith(("/1/0", "/1.0"))
            requests[self.command, self.path] += is_chunk
            if requests[self.command, self.path] != 1:
                server = http.client.HTTPConnection(s3_endpoint.removeprefix("http://"))
                server.request(self.command, self.path, body, dict(self.headers))
                with server.getresponse() as response:
                    status, headers, reply = response.status, response.getheaders(), response.read()
                server.close()
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # or the client would hide what dtopk does
        s3.fs.clear_instance_cache()
        yield requests
        proxy.shutdown()


def test_passing_errors_are_retried(s3, job, hiccups):
    succeed(*job)
    assert sorted(method for method, _ in +hiccups) == ["GET", "PUT", "PUT", "PUT"]
    s3.fs.get(job[-1], "o.zarr", recursive=True)
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 5))


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_job_on_a_cluster_survives_twenty_kills(s3, tmp_path, monkeypatch):
    """Each run is killed, or one of its two workers is too, at a random moment of its work."""
    x, moments = np.random.default_rng(0).integers(0, 999, (300, 4096)), random.Random(0)
    zarr.create_array(s3.url("x.zarr"), data=x, chunks=(2, 2048))
    monkeypatch.setenv("DASK_DTOPK__CHUNK_SIZE", str(2 * 2048 * x.itemsize))

    def state():
        s3.fs.invalidate_cache()
        return s3.fs.find(s3.url("o.zarr"))

    with cluster_in(tmp_path / "cluster") as cluster:
        job = *DTOPK, "run", s3.url("x.zarr"), "-k", 5, "--cluster", cluster.folder, "-o"
        output_of(*job, s3.url("calm.zarr"), seconds=600)
        for kill in range(20):
            before = state()
            with Process(*job, s3.url("o.zarr")) as run:
                eventually(lambda before=before: state() != before, "the job to write")
                time.sleep(moments.uniform(0, 0.5 if kill > 2 else 0.03))
                assert run.popen.poll() is None, "it should not have finished yet"
                if kill % 5 == 4:
                    max(cluster.join.family(), key=lambda process: process.create_time()).kill()
                run.popen.kill()
        assert "resuming" in output_of(*job, s3.url("o.zarr"), seconds=600)
    assert objects(s3, "o.zarr") == objects(s3, "calm.zarr")
    oracle.assert_same(read_store(s3.url("o.zarr")), oracle.topk(x, 5))
