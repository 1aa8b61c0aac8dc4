"""Two products in a row, on a CPU."""
