"""What an output may replace, and what a job leaves behind."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

from dtopk.jobs.stores.lock import claimed
from tests.commands import RUN, X, contents, fail, invoke, output_of, succeed

pytestmark = pytest.mark.usefixtures("small_job")


@pytest.mark.parametrize("output", ["theirs.zarr", "file.zarr", "file.npz", "file.csv"])
def test_what_is_not_ours_is_kept_without_overwrite(output):
    zarr.create_array("theirs.zarr", data=X)
    for name in ("file.zarr", "file.npz", "file.csv"):
        Path(name).write_text("precious")
    before = contents(".")
    assert "--overwrite" in fail(*RUN, "-o", output)
    assert contents(".") == before
    succeed(*RUN, "-o", output, "--overwrite")


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("in.npz", "./in.npz"),
        ("in.npz", "soft.npz"),
        ("in.npz", "hard.npz"),
        ("in.zarr", "in.zarr/"),
        ("in.zarr/x", "in.zarr"),
        ("in.zarr", "in.zarr/x/best.zarr"),
        ("file://{}/in.zarr", "in.zarr"),
        ("links.zarr", "in.zarr"),
    ],
)
def test_an_input_is_never_overwritten(tmp_path, source, output):
    np.savez("in.npz", X)
    zarr.create_array("in.zarr", name="x", data=X)
    Path("soft.npz").symlink_to("in.npz")
    Path("hard.npz").hardlink_to("in.npz")
    zarr.create_group("links.zarr")
    Path("links.zarr/x").symlink_to("../in.zarr/x")
    before = contents(".")
    line = fail("run", source.format(tmp_path), "-k", 5, "-o", output, "--overwrite")
    assert "overwrite the input" in line
    assert contents(".") == before


@pytest.mark.parametrize("output", ["folder.zarr", "link.zarr", "mixed.zarr", "linking.zarr"])
def test_overwrite_spares_what_is_not_a_store(output):
    Path("folder.zarr").mkdir()
    Path("link.zarr").symlink_to("folder.zarr")
    for store in "mixed.zarr", "linking.zarr":
        zarr.create_array(store, name="x", data=X)
    for folder in "folder.zarr", "mixed.zarr/x":
        Path(folder, "thesis.tex").write_text("precious")
    Path("linking.zarr/y").symlink_to("../mixed.zarr/x")
    before = contents(".")
    assert "not part of a Zarr store" in fail(*RUN, "-o", output, "--overwrite")
    assert contents(".") == before


@pytest.mark.parametrize("link", ["c", "c/0/0"])
def test_overwrite_spares_what_an_input_links_to(link):
    for store in "in.zarr", "o.zarr":
        zarr.create_array(store, data=X, chunks=X.shape)
    Path("in.zarr", link).rename("aside")
    Path("in.zarr", link).symlink_to(Path("o.zarr", link).absolute())
    before = contents(".")
    assert "overwrite the input" in fail("run", "in.zarr", "-k", 5, "-o", "o.zarr", "--overwrite")
    assert contents(".") == before


def test_a_failed_write_leaves_the_earlier_file():
    Path("o.csv").write_text("earlier")
    script = "import resource, dtopk.cli; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    np.save("x.npy", X[:2, :200])
    command = "; dtopk.cli.main('run x.npy -k 200 -o o.csv --overwrite --device cpu'.split())"
    with pytest.raises(AssertionError, match=r"dtopk: cannot write .*o.csv: File too large"):
        output_of(sys.executable, "-B", "-c", script + command)
    assert {path.name for path in Path().iterdir()} == {"x.npy", "o.csv"}
    assert Path("o.csv").read_text() == "earlier"


@pytest.mark.parametrize("output", ["o.npz", "o.csv", "o.nc", "o.parquet", "o.zarr"])
def test_overwrite_keeps_the_permissions(output):
    def modes():
        paths = Path(output), *filter(Path.is_file, Path(output).glob("**/*"))
        return {(path.is_dir(), path.stat().st_mode & 0o777) for path in paths}

    succeed(*RUN, "-o", output)
    for path in Path(output), *Path(output).glob("**/*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    before = modes()
    succeed(*RUN, "-o", output, "--overwrite")
    assert modes() == before


def test_sigterm_during_a_write_leaves_no_draft(monkeypatch):
    monkeypatch.setattr(
        np.lib.format, "write_array", lambda *_, **__: signal.raise_signal(signal.SIGTERM)
    )
    assert invoke(*RUN, "-o", "O.NPZ").status == 130
    assert [path.name for path in Path().iterdir()] == ["x.npy"]


@pytest.mark.parametrize("output", ["o.zarr", "o.csv"])
def test_overwrite_replaces_an_empty_folder_but_no_pipe(output):
    os.mkfifo(output)
    assert "neither a file nor a folder" in fail(*RUN, "-o", output, "--overwrite")
    Path(output).unlink()
    Path(output).mkdir()
    succeed(*RUN, "-o", output, "--overwrite")
    assert sorted(path.name for path in Path().iterdir()) == [output, "x.npy"]


def test_overwrite_spares_the_external_data_of_an_input():
    import h5py

    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=X, external=[(Path("o.npz").absolute(), 0, X.nbytes)])
    assert "overwrite the input" in fail("run", "in.h5", "-k", 5, "-o", "o.npz", "--overwrite")


def test_what_a_killed_run_left_is_removed_by_the_next():
    Path(".o.zarr.0123abcd.partial/values").mkdir(parents=True)
    for name in ".o.zarr.lock", ".other.zarr.0123abcd.partial":
        Path(name).write_text("process 1 on a host")
    succeed(*RUN, "-o", "o.zarr")
    assert sorted(path.name for path in Path().iterdir()) == [
        ".other.zarr.0123abcd.partial",
        "o.zarr",
        "x.npy",
    ]


def test_a_second_run_names_the_first():
    with claimed(Path("o.zarr").absolute(), "o.zarr"):
        Path(".o.zarr.0123abcd.partial").mkdir()
        assert f"another run (process {os.getpid()} on " in fail(*RUN, "-o", "o.zarr")
        assert Path(".o.zarr.0123abcd.partial").exists()
