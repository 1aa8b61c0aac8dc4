"""The CUDA back end. It is assembled by ptxas and run on a simulator, and has not run on a GPU."""
