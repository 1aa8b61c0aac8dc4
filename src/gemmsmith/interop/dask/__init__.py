"""Dask: fused functions as lazy arrays, whose blocks our kernels compute."""
