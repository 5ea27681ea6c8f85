"""Kernels, and the functions that pick and launch them."""
