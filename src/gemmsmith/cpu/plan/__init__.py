"""Decides how each kernel runs on a CPU. Planning is pure."""
