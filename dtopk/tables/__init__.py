"""The best rows of tables: pandas and Dask DataFrames, and Arrow tables."""
