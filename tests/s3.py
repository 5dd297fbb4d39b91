"""A real S3 server process on loopback, with dummy credentials. Import the fixtures to use it."""

import os
import socket
import sys
import uuid
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import pytest

from tests import commands

# Whatever this machine has for AWS, no test may use it or look for more.
ISOLATION = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "BOTO_CONFIG": "/dev/null",
    "AWS_DEFAULT_REGION": "us-east-1",
    "NO_PROXY": "127.0.0.1",
}


class Bucket(NamedTuple):
    name: str
    options: dict  # for `storage_options`
    env: dict  # the same for a command; this process has them too
    fs: Any

    def url(self, path=""):
        return f"s3://{self.name}/{path}"


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def server():
    """Yields its endpoint."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port
    with commands.Process(*command, quiet=True, **ISOLATION):
        commands.eventually(lambda: _answers(port), "the S3 server")
        yield f"http://127.0.0.1:{port}"


@contextmanager
def new_bucket(endpoint):
    import s3fs

    env = ISOLATION | {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_ENDPOINT_URL": endpoint,
    }
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    with mock.patch.dict(os.environ, others | env, clear=True):
        options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
        s3fs.S3FileSystem.clear_instance_cache()  # of clients that another endpoint was set for
        bucket = Bucket(uuid.uuid4().hex, options, env, s3fs.S3FileSystem(**options))
        bucket.fs.mkdir(bucket.name)
        yield bucket


@pytest.fixture(scope="session")
def s3_endpoint():
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    with server() as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint):
    with new_bucket(s3_endpoint) as bucket:
        yield bucket
