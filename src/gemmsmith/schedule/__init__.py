"""Passes from a graph to a list of kernels, under a back end's fusion policy."""
