"""Races gemmsmith against its peers on a GPU. Run `python -m benchmarks.gpu --help`."""
