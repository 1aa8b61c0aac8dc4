"""The CPU back end: targets, planning, packing, the main loop and the thread pool."""
