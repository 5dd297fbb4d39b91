"""`dtopk run` and `dtopk knn`."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

import dtopk
from dtopk import checks
from dtopk.cli.common import ProgressBar, device_option, print_table, say
from dtopk.neighbors import METRICS
from dtopk.order import NAN_RULES

if TYPE_CHECKING:
    from dtopk.io.sources import Source
    from dtopk.jobs.job import Job, Runner, Work

PRINTED_ROWS, PRINTED_ENTRIES = 5, 100


def _job_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--overwrite", is_flag=True, help="Replace the file or Zarr store OUT."),
        click.option("--cluster", metavar="DIR|ADDRESS", help="A cluster that is up."),
        device_option,
        click.option(
            "-o",
            "--output",
            metavar="OUT",
            help="A .zarr, which resumes after a crash, .npz or .csv. Else prints the first rows.",
        ),
    ):
        command = option(command)
    return command


def _parse_axis(context: click.Context, option: click.Parameter, text: str) -> int | None:
    try:
        return None if text == "all" else int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither an integer nor 'all'.") from None


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("-k", type=int, required=True, help="How many entries to keep of each row.")
@click.option("--key", metavar="NAME", help="Which array to read, where a file holds several.")
@click.option(
    "--axis", metavar="N|all", default="-1", callback=_parse_axis, help="By default the last."
)
@click.option("--smallest", is_flag=True, help="Keep the smallest entries.")
@click.option("--nan", type=click.Choice(NAN_RULES), default="last", help="Where NaN ranks.")
@click.option("--recall-target", type=float, metavar="R", help="Approximate, to this mean recall.")
@click.option(
    "--reduction-input-size-override",
    type=int,
    metavar="N",
    help="With --recall-target: the input is one shard of rows of this length.",
)
@click.option("--seed", type=int, metavar="S", help="With --recall-target: seeds the windows.")
@_job_options
def run(
    inputs: Sequence[str],
    k: int,
    key: str | None,
    axis: int | None,
    smallest: bool,
    nan: str,
    recall_target: float | None,
    reduction_input_size_override: int | None,
    seed: int | None,
    **where: Any,
) -> None:
    """Find the K best entries of each row.

    An INPUT is .npy, .npz, Zarr, HDF5 or netCDF-4. Several are row shards of one array.
    """
    from dtopk.io.inputs import lazy_array, open_shards
    from dtopk.jobs.job import Job

    if k < 0:
        raise click.UsageError(f"-k {k} is negative; for the smallest entries pass --smallest")
    shards = open_shards(inputs, key)
    axes = checks.axes(axis, len(shards[0].shape))
    options: dict[str, Any] = {
        "k": k,
        "axis": None if axis is None else axes[0],
        "largest": not smallest,
        "nan": nan,
    }
    override = reduction_input_size_override
    if recall_target is not None:
        options |= {
            "recall_target": recall_target,
            "reduction_input_size_override": -1 if override is None else override,
            "seed": seed or 0,
        }
    elif override is not None or seed is not None:
        raise click.UsageError("--seed and --reduction-input-size-override need --recall-target")

    def build(device: str) -> Job:
        select = dtopk.topk if recall_target is None else dtopk.approx_topk
        result = select(lazy_array(shards, device, axes), **options)
        return Job({"command": "run"} | options, shards, result, axes[0])

    _carry_out(build, shards, **where)


@click.command()
@click.argument("queries")
@click.argument("base")
@click.option("-k", type=click.IntRange(min=0), required=True, help="How many neighbours to find.")
@click.option(
    "--metric",
    type=click.Choice(METRICS),
    default="l2",
    help="Euclidean distance (the default), inner product or cosine similarity.",
)
@click.option("--exclude-self", is_flag=True, help="Leave out base row i for query i.")
@click.option("--queries-key", metavar="NAME", help="Which array of QUERIES to read.")
@click.option("--base-key", metavar="NAME", help="Which array of BASE to read.")
@_job_options
def knn(
    queries: str,
    base: str,
    k: int,
    metric: str,
    exclude_self: bool,
    queries_key: str | None,
    base_key: str | None,
    **where: Any,
) -> None:
    """Find the K nearest rows of BASE for each row of QUERIES."""
    from dtopk.io.formats import open_source
    from dtopk.io.inputs import lazy_array
    from dtopk.jobs.job import Job

    sources = [open_source(queries, queries_key), open_source(base, base_key)]
    options: dict[str, Any] = {"k": k, "metric": metric, "exclude_self": exclude_self}

    def build(device: str) -> Job:
        arrays = [lazy_array([source], device, axes=[1]) for source in sources]
        result = dtopk.knn(arrays[0], arrays[1], **options)
        return Job({"command": "knn"} | options, sources, result, -1)

    _carry_out(build, sources, **where)


def _carry_out(
    build: Callable[[str], "Job"],
    sources: Sequence["Source"],
    output: str | None,
    device: str,
    cluster: str | None,
    overwrite: bool,
) -> None:
    from dask.utils import format_bytes

    from dtopk.launch.runners import runner_for

    if device == "auto" and sources[0].dtype.kind in "mM":
        device = "cpu"
    with _sigterm_as_ctrl_c(), ProgressBar() as bar, runner_for(cluster, device, bar) as runner:
        job, started = build(runner.device), time.perf_counter()
        if output is None:
            work = _print_first_rows(job, runner)
        else:
            work = job.write(runner, output, overwrite, say)
        seconds = time.perf_counter() - started
    if not work.blocks and job.result.values.size:
        say(f"{output} is complete; nothing was left to do")
        return
    size = round(job.input_bytes * work.share)
    say(
        f"{format_bytes(size)} in {seconds:.2f} s, {format_bytes(round(size / seconds))}/s, "
        f"on the {runner.device.upper()}"
        + (f"; wrote {work.blocks} of {work.of_blocks} blocks to {output}" if output else "")
    )


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """A job that is pre-empted then removes the draft of its output, and stops its own cluster."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _print_first_rows(job: "Job", runner: "Runner") -> "Work":
    from dtopk.jobs.outputs import COLUMNS, entries

    rows = max(1, min(job.rows, PRINTED_ROWS))
    corner, work = job.first_rows(runner, rows, PRINTED_ENTRIES // rows)
    print_table(COLUMNS, entries(*corner), justify="right")
    if corner.values.size < job.result.values.size:
        shown = "{} entries of the first {} of {} rows".format(*corner.values.shape[::-1], job.rows)
        say(f"these are the best {shown}; -o writes all")
    return work
