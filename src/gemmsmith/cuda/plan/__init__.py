"""Decides how each kernel runs on a GPU. Planning is pure, and needs no device."""
