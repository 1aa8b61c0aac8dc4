"""Blackwell's tensor cores, for the main loop in `hopper`. This has only run on the simulator."""
