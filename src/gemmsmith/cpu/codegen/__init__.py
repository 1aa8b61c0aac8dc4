"""Generates the CPU's kernels: the main loop, packing, tiles and their epilogues."""
