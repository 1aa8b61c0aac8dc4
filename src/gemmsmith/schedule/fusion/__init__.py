"""The pass that fuses the nodes of a graph into kernels. Start at `kernels.py`."""
