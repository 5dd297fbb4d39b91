"""`dtopk knn`."""

from typing import TYPE_CHECKING, Any

import click

from dtopk.cli.options import (
    append_option,
    check_outside,
    job_options,
    k_option,
    keep_option,
    key_option,
)

if TYPE_CHECKING:
    from dtopk.jobs.outputs.contents import Contents

_EXAMPLES = """\b
Example:
  dtopk knn queries.npy shards/ -k 10 --metric cosine -o nearest.parquet
"""


@click.command(epilog=_EXAMPLES)
@click.argument("queries")
@click.argument("base")
@k_option("How many neighbours to find, or a percentage of BASE, such as 1%.")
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
@keep_option("--keep", "Columns or 1-D variables of BASE to write beside the neighbours.")
@keep_option("--queries-keep", "Columns or 1-D variables of QUERIES to write for each query.")
@key_option("--queries-key", "QUERIES")
@key_option("--base-key", "BASE")
@key_option("--exclude-key", "FILE")
@job_options
@append_option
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
    check_outside(where["output"], [queries, base, *filter(None, [exclude])])

    def ask() -> "Contents":
        named = (queries, queries_key), (base, base_key)
        first, second = (open_input([path], key, format=format, ndim=2) for path, key in named)
        seen = None if exclude is None else open_input([exclude], exclude_key)
        return keeping_ids(Bare(KnnSpec(first, second, seen, options)), keep, queries_keep)

    carry_out(ask, **where)
