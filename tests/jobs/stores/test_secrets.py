"""No secret of a URL gets into a store, a message or the summary."""

import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

import dtopk
from dtopk.io.storage.redaction import redacted
from tests import oracle
from tests.commands import RUN, X, contents, fail, read_store, succeed

pytestmark = pytest.mark.usefixtures("small_job")


class Files(BaseHTTPRequestHandler):
    """Serves the working directory with no time and no ETag. `?file=` overrides the path."""

    def do_HEAD(self):
        url = urlsplit(self.path)
        file = Path(parse_qs(url.query).get("file", [url.path[1:]])[0].partition("/")[0])
        data = file.read_bytes() if file.is_file() else b""
        self.send_response_only(200 if data else 403)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def host():
    pytest.importorskip("aiohttp")
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://h/a.npy?X-Amz-Signature=SECRET&b=2", "https://h/a.npy"),
        ("cannot read http://h:80/a?SECRET: gone", "cannot read http://h:80/a: gone"),
        ("403, url='http://h/a?s=SECRET&t=SECRET'", "403, url='http://h/a'"),
        ("http://h/a?s=SECRET and http://h/b?s=1&t=SECRET", "http://h/a and http://h/b"),
        ("http://h/my file.npy?as=a b&s=SECRET: gone", "http://h/my file.npy: gone"),
        ("http://[::1]:80/a?to=a@b&s=SECRET", "http://[::1]:80/a"),
        ("ftp://me:SEC/R@ET@h/a@b.npy", "ftp://h/a@b.npy"),
        ("https://SECRET@h/a", "https://h/a"),
        ("zip://a.npy::https://me:SECRET@h/a.zip?s=SECRET", "zip://a.npy::https://h/a.zip"),
        ("az://c/a.npy?sig=SECRET", "az://c/a.npy"),
        ("s3://b/part-?.npy", None),
        ("abfs://container@account/a.npy", None),
        ("http://h:8000/a@b.npy", None),
        ("/data/what?x=1.npy", None),
    ],
)
def test_what_is_taken_out(text, shown):
    assert redacted(text) == (shown or text)


def test_a_fresh_signature_resumes(host, interrupt):
    def job(number):
        url = f"http://me:SECRET{number}@{host}/x.npy?X-Amz-Signature=SECRET{number}"
        return "run", url, "-k", 5, "-o", "o.zarr", "--json"

    interrupt(job(1), 1)
    assert b"SECRET" not in b"".join(contents("o.zarr").values())
    _, out, err = succeed(*job(2))
    assert "resuming: 1 of" in err
    assert "SECRET" not in out + err + str(contents("o.zarr"))
    oracle.assert_same(read_store("o.zarr"), oracle.topk(X, 5))

    # As the earlier releases recorded it.
    root = json.loads(Path("o.zarr/zarr.json").read_text())
    (recorded,) = root["attributes"]["dtopk"]["job"]["inputs"]
    recorded["path"] = job(1)[1]
    del recorded["identity"]
    Path("o.zarr/zarr.json").write_text(json.dumps(root))
    assert "nothing was left to do" in succeed(*job(3)).err


def test_a_query_that_chooses_another_file_is_another_input(host):
    np.save("y.npy", -X)
    succeed("run", f"http://{host}/get.npy?file=x.npy", "-k", 5, "-o", "o.zarr")
    line = fail("run", f"http://{host}/get.npy?file=y.npy", "-k", 5, "-o", "o.zarr")
    assert "its input was different" in line


def test_errors_name_the_url_without_its_secrets(host):
    good, bad = (f"http://me:SECRET@{host}/{name}?sig=SECRET" for name in ("x.npy", "no.npy"))
    for words in [bad], [good, "--axis", 7], ["x.npy", "-o", good]:
        line = fail("run", *words, "-k", 5)
        assert host in line
        assert "SECRET" not in line
    with pytest.raises(OSError, match=host) as caught:
        dtopk.read_array(bad)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_the_summary_names_the_output_without_its_password():
    _, out, err = succeed(*RUN, "-o", "memory://me:SECRET@here/o.zarr", "--overwrite", "--json")
    assert json.loads(out)["output"] == "memory://here/o.zarr"
    assert "SECRET" not in err
