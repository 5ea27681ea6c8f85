"""Solves a collective's schedule for a whole cluster at once, with NumPy."""
