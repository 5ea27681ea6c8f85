"""Benchmarks and their analysis, written once against the interface."""
