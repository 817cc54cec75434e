"""Running one job on many scenes, in local processes or on a Dask cluster."""
