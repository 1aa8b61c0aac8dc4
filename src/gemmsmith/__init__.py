"""gemmsmith."""
