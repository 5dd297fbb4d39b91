"""Between positions in a flattened row and coordinates along its axes, on either device."""

from collections.abc import Sequence

from dtopk.arrays import Array


def unravel(flat: Array, shape: Sequence[int]) -> list[Array]:
    """As `unravel_index`, which refuses an empty shape, and on the GPU waits to check bounds."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(flat % (size or 1))
        flat = flat // (size or 1)
    return [flat, *reversed(coordinates)] if shape else []


def ravel(coordinates: Sequence[Array], shape: Sequence[int]) -> Array:
    flat = 0
    for coordinate, size in zip(coordinates, shape, strict=True):
        flat = flat * size + coordinate
    return flat
