"""Two products in a row, whose middle matrix is never stored whole."""
