"""Writes the part of reference.md that comes from the docstrings: python docs/make_reference.py"""

import inspect
import re
import textwrap
from pathlib import Path

import dtopk
import dtopk.xarray
import dtopk.xla

PAGE = Path(__file__).with_name("reference.md")
MARK = "<!-- make_reference.py writes the rest from the docstrings. -->"
CALLS = "topk topk_logprobs approx_topk group_topk merge take_along_axis TopK knn Index SelectK"
OTHERS = "RunningTopK top_rows kth topk_mask quantile read_array connect patch_dask patch_torch"
# The top of the page says these once.
USUAL_ERRORS = ("TypeError", "ValueError")
AS_IN_TOPK = "The other arguments are as in `topk`."


def public():
    """Each name, as a user writes it, and what it stands for."""
    names = f"{CALLS} {OTHERS}".split()
    assert sorted(names) == sorted(dtopk.__all__)
    for name in names:
        yield f"dtopk.{name}", (thing := getattr(dtopk, name))
        if name in ("Index", "SelectK", "RunningTopK"):
            for member in vars(thing):
                if member == "__call__" or not member.startswith("_"):
                    yield f"{name}.{member}", getattr(thing, member)
    yield "DataArray.dtopk.topk", dtopk.xarray.DataArrayAccessor.topk
    yield "Dataset.dtopk.topk", dtopk.xarray.DatasetAccessor.topk
    yield "DataArray.dtopk.quantile", dtopk.xarray.DataArrayAccessor.quantile
    yield "Dataset.dtopk.quantile", dtopk.xarray.DatasetAccessor.quantile
    yield "dtopk.xarray.encode_dates", dtopk.xarray.encode_dates
    for name, thing in vars(dtopk.xla).items():
        if inspect.isfunction(thing) and thing.__module__ == "dtopk.xla" and name[0] != "_":
            yield f"dtopk.xla.{name}", thing


def signature(thing):
    if not callable(thing):
        return ""
    parameters = inspect.signature(thing).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...").replace("'", '"')


def paragraph(text):
    heading, _, body = text.partition(":\n")
    body = textwrap.dedent(body)
    entries = [" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n(?=\S)", body)]
    if heading == "Args":
        return "\n".join(
            f"- `{name.replace(', ', '`, `')}`: {meaning}" for name, meaning in entries
        )
    if heading == "Raises":
        unusual = (entry for entry in entries if entry[0] not in USUAL_ERRORS)
        return "\n\n".join(f"**Raises** `{error}`: {cause}" for error, cause in unusual)
    if heading == "Returns":
        return f"**Returns:** {body}"
    return "" if heading == "Example" else text.removeprefix(AS_IN_TOPK).lstrip()


def page():
    parts = [PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK]
    for name, thing in public():
        parts.append(f"## `{name}`")
        if arguments := signature(thing):
            parts.append(
                f"`{name.removesuffix('.__call__')}{arguments}`".replace("`SelectK(", "`plan(")
            )
        parts += map(paragraph, inspect.getdoc(thing).split("\n\n"))
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
