"""The `gemmsmith` command, and the ways of measuring that it shares with the benchmarks."""
