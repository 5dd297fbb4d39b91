"""`dtopk run` and `dtopk knn`."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from dtopk.cli.common import device_option
from dtopk.core.order import NAN_RULES
from dtopk.io.storage.endings import FORMATS

if TYPE_CHECKING:
    from dtopk.jobs.outputs.contents import Contents

_RUN_EXAMPLES = """\b
Examples:
  dtopk run scores.npy -k 10
  dtopk run 'part-*.parquet' --key scores -k 100 -o best.zarr
  dtopk run 'tas_*.nc' --dim time --groupby time.year -k 5 -o hot.nc
  dtopk run sales/ --key price -k 3 --groupby shop --keep day,item -o best.parquet
"""
_KNN_EXAMPLES = """\b
Example:
  dtopk knn queries.npy shards/ -k 10 --metric cosine -o nearest.parquet
"""


def job_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option(
            "--format",
            type=click.Choice(FORMATS),
            metavar="NAME",
            show_default="detected",
            help=f"The format of the inputs: {', '.join(FORMATS)}.",
        ),
        click.option(
            "-o",
            "--output",
            metavar="OUT",
            show_default="print the first rows",
            help="A .npz, .nc, .parquet, .csv or .zarr. Only a .zarr can resume or be a URL.",
        ),
        click.option("--overwrite", is_flag=True, help="Replace the file or Zarr store OUT."),
        device_option,
        click.option(
            "--cluster",
            metavar="DIR|ADDRESS",
            show_default="this machine",
            help="Run on this cluster, which must already be running.",
        ),
        click.option("--quiet", is_flag=True, help="Hide the progress and the summary line."),
        click.option(
            "--json", "as_json", is_flag=True, help="Print a JSON summary as the last line."
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


_append_option = click.option(
    "--append", is_flag=True, help="Bring the Zarr store OUT up to date, reading only new shards."
)


def _key_option(name: str, of: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        name,
        metavar="NAME",
        show_default="the only data variable",
        help=f"Which array or column of {of} to read.",
    )


def _k_option(help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option("-k", metavar="K|P%", required=True, callback=_parse_k, help=help)


def _keep_option(name: str, help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        name,
        metavar="NAME[,NAME...]",
        multiple=True,
        callback=_parse_names,
        show_default="none",
        help=help,
    )


def _parse_k(context: click.Context, option: click.Parameter, text: str) -> int | str:
    """A share stays text, in one spelling, until the row's length is known."""
    if re.fullmatch(r"(\d+\.?\d*|\.\d+)%", text) and (share := Decimal(text[:-1])) <= 100:
        return f"{share.normalize():f}%"
    try:
        k = int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither an integer nor 0% to 100%.") from None
    if k < 0:
        remedy = "; for the smallest entries pass --smallest" * (context.command.name == "run")
        raise click.UsageError(f"-k {k} is negative{remedy}")
    return k


def _parse_axis(context: click.Context, option: click.Parameter, text: str) -> int | None:
    try:
        return None if text == "all" else int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither an integer nor 'all'.") from None


def _parse_names(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",")]


def row_options(command: Callable[..., None]) -> Callable[..., None]:
    """Those that say which array to read, and what its rows are. `check_row` goes with them."""
    options = (
        _key_option("--key", "INPUT"),
        click.option(
            "--axis",
            metavar="N|all",
            default="-1",
            callback=_parse_axis,
            help="The axis to rank along, or all for the whole array.",
        ),
        click.option(
            "--dim",
            "dims",
            metavar="NAME[,NAME...]",
            multiple=True,
            callback=_parse_names,
            show_default="no labels",
            help="Rank along named dimensions instead of --axis, and keep the coordinates.",
        ),
        click.option(
            "--concat-axis",
            type=int,
            metavar="N",
            show_default="0, or with --dim the one whose coordinates differ",
            help="The axis along which shards are joined.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def check_row(inputs: Sequence[str], dims: Sequence[str], output: str | None) -> None:
    if dims and click.get_current_context().get_parameter_source("axis") != ParameterSource.DEFAULT:
        raise click.UsageError("--axis and --dim both say what to select along; pass one")
    _check_outside(output, inputs)


@click.command(epilog=_RUN_EXAMPLES)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@_k_option("How many entries to keep in each row, or a percentage of it, such as 10%.")
@row_options
@click.option(
    "--groupby",
    metavar="LABEL",
    show_default="whole rows",
    help="Group by this column. With --dim, group by a coordinate or a date part: time.year.",
)
@_keep_option("--keep", "Columns or 1-D variables of INPUT to write beside the winners.")
@click.option("--smallest", is_flag=True, help="Keep the smallest entries, not the largest.")
@click.option("--by-magnitude", is_flag=True, help="Rank by absolute value, and keep the signs.")
@click.option(
    "--logprobs", is_flag=True, help="Treat the input as logits, and write log-probabilities."
)
@click.option("--nan", type=click.Choice(NAN_RULES), default="last", help="Where NaN ranks.")
@click.option(
    "--recall-target",
    type=float,
    metavar="R",
    show_default="exact",
    help="Use approximate top-k with this mean recall, in (0, 1].",
)
@click.option(
    "--reduction-input-size-override",
    "override",
    type=int,
    metavar="N",
    show_default="whole rows",
    help="With --recall-target, treat the input as one shard of rows of this length.",
)
@click.option(
    "--seed",
    type=int,
    metavar="S",
    show_default="0",
    help="With --recall-target, the seed that assigns entries to buckets.",
)
@job_options
@_append_option
def run(
    inputs: Sequence[str],
    k: int | str,
    key: str | None,
    axis: int | None,
    dims: list[str],
    groupby: str | None,
    keep: list[str],
    concat_axis: int | None,
    smallest: bool,
    by_magnitude: bool,
    logprobs: bool,
    nan: str,
    recall_target: float | None,
    override: int | None,
    seed: int | None,
    format: str | None,
    **where: Any,
) -> None:
    """Find the K best entries of each row.

    An INPUT is a file, a Zarr store or a URL, or a quoted glob or a folder of those. Several are
    joined into one array.
    """
    from dtopk.cli.report import carry_out
    from dtopk.io.inputs import open_input
    from dtopk.jobs import commands, kept_columns

    options: dict[str, Any] = {"k": k, "largest": not smallest, "nan": nan}
    if keep:
        options["keep"] = keep
    if by_magnitude:  # a store records only the flags that are set, so that older ones resume
        _refuse_beside("by_magnitude", "recall_target")
        options["by_magnitude"] = True
    if logprobs:
        _refuse_beside("logprobs", "smallest", "by_magnitude", "nan", "groupby", "recall_target")
        options["logprobs"] = True
    if recall_target is not None:
        options |= {
            "recall_target": recall_target,
            "reduction_input_size_override": -1 if override is None else override,
            "seed": seed or 0,
        }
    elif override is not None or seed is not None:
        raise click.UsageError("--seed and --reduction-input-size-override need --recall-target")

    check_row(inputs, dims, where["output"])

    def ask() -> "Contents":
        data = open_input(inputs, key, format=format, concat_axis=concat_axis, dims=dims)
        if dims:
            contents = commands.along_dims(data, dims, groupby, options)
        elif groupby is not None:
            contents = commands.by_column(data, axis, groupby, options)
        else:
            contents = commands.along_axis(data, axis, options)
        return kept_columns.keeping(contents, data, keep)

    carry_out(ask, **where)


@click.command(epilog=_KNN_EXAMPLES)
@click.argument("queries")
@click.argument("base")
@_k_option("How many neighbours to find, or a percentage of BASE, such as 1%.")
@click.option(
    "--metric",
    type=click.Choice(("l2", "ip", "cosine")),
    default="l2",
    help="Euclidean distance, inner product or cosine similarity.",
)
@click.option("--exclude-self", is_flag=True, help="Leave out base row i for query i.")
@click.option(
    "--exclude",
    metavar="FILE",
    show_default="none",
    help="Base rows to leave out for each query: a sparse matrix, or integers padded with -1.",
)
@_keep_option("--keep", "Columns or 1-D variables of BASE to write beside the neighbours.")
@_keep_option("--queries-keep", "Columns or 1-D variables of QUERIES to write for each query.")
@_key_option("--queries-key", "QUERIES")
@_key_option("--base-key", "BASE")
@_key_option("--exclude-key", "FILE")
@job_options
@_append_option
def knn(
    queries: str,
    base: str,
    k: int | str,
    metric: str,
    exclude_self: bool,
    exclude: str | None,
    keep: list[str],
    queries_keep: list[str],
    queries_key: str | None,
    base_key: str | None,
    exclude_key: str | None,
    format: str | None,
    **where: Any,
) -> None:
    """Find the K nearest rows of BASE for each row of QUERIES.

    Each is a file, a Zarr store or a URL, or a quoted glob or a folder whose files are joined.
    """
    from dtopk.cli.report import carry_out
    from dtopk.io.inputs import open_input
    from dtopk.jobs.kept_columns import keeping_ids
    from dtopk.jobs.knn import KnnSpec
    from dtopk.jobs.outputs.contents import Bare

    if exclude_key is not None and exclude is None:
        raise click.UsageError("--exclude-key needs --exclude")
    options: dict[str, Any] = {"k": k, "metric": metric, "exclude_self": exclude_self}
    options |= {name: v for name, v in [("keep", keep), ("queries_keep", queries_keep)] if v}
    _check_outside(where["output"], [queries, base])

    def ask() -> "Contents":
        named = (queries, queries_key), (base, base_key)
        first, second = (open_input([path], key, format=format, ndim=2) for path, key in named)
        seen = None if exclude is None else open_input([exclude], exclude_key)
        return keeping_ids(Bare(KnnSpec(first, second, seen, options)), keep, queries_keep)

    carry_out(ask, **where)


def _refuse_beside(name: str, *others: str) -> None:
    """`name` and `others` are parameters of the running command."""
    context = click.get_current_context()
    flags = {parameter.name: parameter.opts[0] for parameter in context.command.params}
    for other in others:
        if context.get_parameter_source(other) != ParameterSource.DEFAULT:
            raise click.UsageError(f"{flags[name]} cannot be combined with {flags[other]}")


def _check_outside(output: str | None, inputs: Sequence[str]) -> None:
    if output is None:
        return
    folder = Path(output).absolute().parent.resolve()
    if folder.is_dir() and any(Path(path).resolve() == folder for path in inputs):
        raise click.UsageError(f"{output} would become a shard of the input; write it elsewhere")
