"""Devices, their memory and streams, and launching a call's kernels on them."""
