"""The CUDA back end. Its sm_90 code has run on a GPU, and the rest on a simulator."""
