"""AnnData's conventions, which are the same in HDF5 and in Zarr."""

from collections.abc import Container, Mapping
from typing import Any

from dtopk.io.sources.decoding import text


def default_key(root_attrs: Mapping[str, Any], root: Container[str]) -> str | None:
    return "X" if _is_anndata(root_attrs) and "X" in root else None


def sparse_layout(attrs: Mapping[str, Any]) -> tuple[str, tuple[int, ...]] | None:
    """The format and shape of a group with these attributes, if it is a sparse matrix."""
    layout = text(attrs, "encoding-type").removesuffix("_matrix")
    layout = layout or text(attrs, "h5sparse_format")  # as AnnData wrote it before 0.7
    if layout not in ("csr", "csc"):
        return None
    return layout, tuple(map(int, attrs.get("shape", attrs.get("h5sparse_shape", ()))))


def frames(key: str, root_attrs: Mapping[str, Any]) -> dict[str, str]:
    """For each dimension of the matrix `key`, the table whose index labels it."""
    if not _is_anndata(root_attrs):
        return {}
    if key == "X" or (key.startswith("layers/") and key.count("/") == 1):
        return {"obs": "obs", "var": "var"}
    return {"obs": "obs", "var": "raw/var"} if key == "raw/X" else {}


def _is_anndata(root_attrs: Mapping[str, Any]) -> bool:
    return text(root_attrs, "encoding-type") == "anndata"
