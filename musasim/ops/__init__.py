"""Tensors, operators and models."""
