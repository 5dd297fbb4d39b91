"""The options that `run`, `quantile` and `knn` share, and their checks."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path

import click
from click.core import ParameterSource

from dtopk.cli.common import device_option
from dtopk.io.storage.endings import FORMATS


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


append_option = click.option(
    "--append", is_flag=True, help="Bring the Zarr store OUT up to date, reading only new shards."
)


def key_option(name: str, of: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        name,
        metavar="NAME",
        show_default="the only data variable",
        help=f"Which array or column of {of} to read.",
    )


def k_option(help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option("-k", metavar="K|P%", required=True, callback=_parse_k, help=help)


def keep_option(name: str, help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        name,
        metavar="NAME[,NAME...]",
        multiple=True,
        callback=_parse_names,
        show_default="none",
        help=f"{help} NEW=NAME renames one.",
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
        key_option("--key", "INPUT"),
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
    check_outside(output, inputs)


def refuse_beside(name: str, *others: str) -> None:
    """`name` and `others` are parameters of the running command."""
    context = click.get_current_context()
    flags = {parameter.name: parameter.opts[0] for parameter in context.command.params}
    for other in others:
        if context.get_parameter_source(other) != ParameterSource.DEFAULT:
            raise click.UsageError(f"{flags[name]} cannot be combined with {flags[other]}")


def check_outside(output: str | None, inputs: Sequence[str]) -> None:
    if output is None:
        return
    folder = Path(output).absolute().parent.resolve()
    if folder.is_dir() and any(Path(path).resolve() == folder for path in inputs):
        raise click.UsageError(f"{output} would become a shard of the input; write it elsewhere")
