"""Prefix sums and segment totals: their plan, their loop, and three ways to scan a line."""
