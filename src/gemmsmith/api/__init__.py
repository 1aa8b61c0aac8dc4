"""The public operations. Each is a small fused function."""
