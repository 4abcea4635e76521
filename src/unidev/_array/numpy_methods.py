"""The methods and protocols that NumPy's users, xarray and Dask expect of an array."""


class NumPyMethods:
    __slots__ = ()
