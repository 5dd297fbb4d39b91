"""Top-k along named dimensions, for xarray's accessors and for jobs alike."""
