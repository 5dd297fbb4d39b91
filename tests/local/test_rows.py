import numpy as np
import pytest

from dtopk.local.rows import as_rows

GRID = np.arange(4 * 6 * 8).reshape(4, 6, 8)


@pytest.mark.parametrize(
    ("x", "axis", "shape"),
    [
        (GRID, 0, (1, 48, 4)),
        (GRID, 1, (4, 8, 6)),
        (GRID[:, :3], 0, (1, 24, 4)),
        (GRID[:, :3, :5], 0, (3, 5, 4)),
        (GRID[:, :3, None, :5, None], 0, (3, 5, 4)),
    ],
)
def test_a_tile_of_a_grid_becomes_rows_without_a_copy(x, axis, shape):
    rows, _ = as_rows(x, (axis,))
    assert np.shares_memory(rows, GRID)
    np.testing.assert_array_equal(rows, np.moveaxis(x, axis, -1).reshape(shape), strict=True)
