"""What the tests of reading share."""

import ctypes

import dask
import h5py
import numpy as np
import pytest
from dask.array.core import slices_from_chunks

import dtopk
from tests import oracle


def read(path, key=None, device="cpu", **options):
    """The chunks, one by one, joined on the host."""
    lazy = dtopk.read_array(path, key, device=device, **options)
    whole, missing = np.empty(lazy.shape, lazy.dtype), np.zeros(lazy.shape, bool)
    chunks = dask.compute(*lazy.to_delayed().ravel())
    for box, chunk in zip(slices_from_chunks(lazy.chunks), chunks, strict=True):
        declares_mask = np.ma.isMaskedArray(lazy._meta)  # which a chunk without gaps does without
        assert isinstance(chunk, np.ndarray) if declares_mask else type(chunk) is type(lazy._meta)
        assert (chunk.dtype, isinstance(chunk, np.ndarray)) == (lazy.dtype, device == "cpu")
        if np.ma.isMaskedArray(chunk):
            missing[box], chunk = chunk.mask, chunk.data
        whole[box] = oracle.to_host(chunk.view(f"u{chunk.itemsize}")).view(lazy.dtype)
    return np.ma.masked_array(whole, missing) if missing.any() else whole


def refusal(path, key=None, **options):
    """The message with which reading fails."""
    with pytest.raises((OSError, ValueError)) as caught:
        read(path, key, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def assert_identical(found, expected):
    np.testing.assert_array_equal(np.ma.getmaskarray(found), np.ma.getmaskarray(expected))
    np.testing.assert_array_equal(np.ma.filled(found, 0), np.ma.filled(expected, 0), strict=True)


def skip_filters_at_the_edges(settings):
    """Sets H5D_CHUNK_DONT_FILTER_PARTIAL_CHUNKS, for which h5py has no call."""
    library = ctypes.CDLL(h5py.h5p.__file__)  # which finds the symbols of h5py's own HDF5
    assert library.H5Pset_chunk_opts(ctypes.c_int64(settings.id), 2) >= 0
