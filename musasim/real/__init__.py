"""The hardware backend."""
