"""Works on Dask data frames, a partition at a time. Dask is imported only where one is given."""
