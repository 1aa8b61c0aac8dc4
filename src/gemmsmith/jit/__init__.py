"""Turns generated modules into callable machine code, and keeps that code on disk."""
