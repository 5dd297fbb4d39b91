"""`dtopk quantile`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from dtopk.cli.options import check_row, job_options, row_options
from dtopk.core.quantiles import METHODS, shares

if TYPE_CHECKING:
    from dtopk.jobs.outputs.contents import Contents

_EXAMPLES = """\b
Examples:
  dtopk quantile losses.npy --axis all -q 0.99
  dtopk quantile 'tas_*.nc' --dim time -q 0.5,0.9,0.99 -o thresholds.nc
"""


def _parse_q(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> list[float]:
    try:
        return [float(number) for text in texts for number in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{','.join(texts)!r} is not a list of numbers.") from None


@click.command(epilog=_EXAMPLES)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "-q",
    metavar="Q[,Q...]",
    multiple=True,
    required=True,
    callback=_parse_q,
    help="The quantiles to find, each from 0 to 1.",
)
@row_options
@click.option(
    "--method",
    type=click.Choice(list(METHODS)),
    metavar="NAME",
    default="linear",
    help=f"As in numpy.quantile: {', '.join(METHODS)}.",
)
@click.option(
    "--skipna/--no-skipna", default=True, help="Ignore NaN, or give NaN for a row that has one."
)
@job_options
def quantile(
    inputs: Sequence[str],
    q: list[float],
    key: str | None,
    axis: int | None,
    dims: list[str],
    concat_axis: int | None,
    method: str,
    skipna: bool,
    format: str | None,
    **where: Any,
) -> None:
    """Find exact quantiles of each row.

    An INPUT is a file, a Zarr store or a URL, or a quoted glob or a folder of those. Several are
    joined into one array. The quantiles make the first axis of the result.
    """
    from dtopk.cli.report import carry_out
    from dtopk.io.inputs import open_input
    from dtopk.jobs import quantiles

    request = shares(q, method, skipna)
    check_row(inputs, dims, where["output"])

    def ask() -> "Contents":
        data = open_input(inputs, key, format=format, concat_axis=concat_axis, dims=dims)
        if dims:
            return quantiles.along_dims(data, dims, request)
        return quantiles.along_axis(data, axis, request)

    carry_out(ask, **where)
