"""Starting and finding clusters. The scheduler, workers, security and retries are all Dask's."""
