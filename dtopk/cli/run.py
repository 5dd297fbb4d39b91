"""`dtopk run`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from dtopk.cli.options import (
    append_option,
    check_row,
    job_options,
    k_option,
    keep_option,
    refuse_beside,
    row_options,
)
from dtopk.core.order import NAN_RULES

if TYPE_CHECKING:
    from dtopk.jobs.outputs.contents import Contents

_EXAMPLES = """\b
Examples:
  dtopk run scores.npy -k 10
  dtopk run 'part-*.parquet' --key scores -k 100 -o best.zarr
  dtopk run 'tas_*.nc' --dim time --groupby time.year -k 5 -o hot.nc
  dtopk run sales/ --key price -k 3 --groupby shop --keep day,item -o best.parquet
"""


def _only_label(
    context: click.Context, option: click.Parameter, labels: Sequence[str]
) -> str | None:
    """Click would silently drop all but the last."""
    if len(labels) > 1:
        raise click.UsageError("--groupby takes one label; dtopk.top_rows in Python takes several")
    return labels[0] if labels else None


@click.command(epilog=_EXAMPLES)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@k_option("How many entries to keep in each row, or a percentage of it, such as 10%.")
@row_options
@click.option(
    "--groupby",
    metavar="LABEL",
    multiple=True,
    callback=_only_label,
    show_default="whole rows",
    help="Group by this column. With --dim, group by a coordinate or a date part: time.year.",
)
@keep_option("--keep", "Columns or 1-D variables of INPUT to write beside the winners.")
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
@append_option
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
        refuse_beside("by_magnitude", "recall_target")
        options["by_magnitude"] = True
    if logprobs:
        refuse_beside("logprobs", "smallest", "by_magnitude", "nan", "groupby", "recall_target")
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
