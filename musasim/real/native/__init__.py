"""The traffic patterns, run by a small C library."""
