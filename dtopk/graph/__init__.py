"""The only code that builds Dask graphs."""
