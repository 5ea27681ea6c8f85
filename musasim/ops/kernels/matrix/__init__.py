"""Kernels that multiply matrices: products, convolutions and attention."""

from musasim.ops.kernels.matrix.epilogue import Epilogue
from musasim.ops.kernels.matrix.functions import convolution, matmul

__all__ = ["Epilogue", "convolution", "matmul"]
