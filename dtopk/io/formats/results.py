"""What a reader must know of the Zarr stores that our own jobs write."""

import re
from collections.abc import Mapping
from typing import Any

# A field of the root's metadata until there is a result. Zarr's readers refuse it by this name.
UNFINISHED = "the_dtopk_job_has_not_finished"
NOT_FINISHED = "the job that writes it has not finished"
# The dimension of ranks or quantiles, or any dimension of a result without labels.
_ANSWER_DIM = re.compile(r"nth(_\d+)?|quantile|dim_\d+")


def is_result(group: Any) -> bool:
    """Raises an error for a store of version 1 or 2 that is yet to become one."""
    if not isinstance(record := group.attrs.get("dtopk"), dict):
        return False
    if not record.get("complete"):
        raise ValueError(NOT_FINISHED)
    return True


def holds_winners(name: str, dims: tuple[str, ...], attributes: Mapping[str, Any]) -> bool:
    """Whether a job wrote this array of a result, and so left out none of its chunks."""
    if isinstance(attributes.get("_FillValue"), str):  # xarray wrote this copy, and skips NaN
        return False
    has_answers = any(map(_ANSWER_DIM.fullmatch, dims))
    return name in ("values", "indices") or (has_answers and name not in dims)
