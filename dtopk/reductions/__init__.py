"""The operations, each as one value that runs in memory, on a Dask array and as a job."""
