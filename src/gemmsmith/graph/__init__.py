"""What a fused function computes: dtypes, the tracer, its graph and NumPy evaluation."""
