"""Reads the quantised layers of published checkpoints. Each method has a file of its own."""
