"""Scans: one pass over tiles in shared memory, with a look-back between blocks."""
