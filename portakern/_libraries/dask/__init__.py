"""Every operation as a Dask graph whose tasks run the kernels on NumPy chunks."""
