"""Races gemmsmith against its peers. Run `python -m benchmarks --help`."""

import os

# These override OpenBLAS's own choice of kernels, and it reads them when NumPy loads.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
