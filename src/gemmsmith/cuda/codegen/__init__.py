"""Generates the code of each kind of kernel from its config."""
