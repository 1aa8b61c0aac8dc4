"""Prefix sums and segment totals: their plan, their loop, and three ways to walk a line."""
