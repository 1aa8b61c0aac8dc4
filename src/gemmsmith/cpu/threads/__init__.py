"""The thread pool and the entry point from Python, which are generated code like the kernels."""
