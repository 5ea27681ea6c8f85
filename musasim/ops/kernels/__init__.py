"""Kernels, and the functions that pick and launch them.

Each function takes a context and outputs that its caller has shaped. All take empty tensors.
"""

from musasim.ops.kernels.group_norm import group_statistics
from musasim.ops.kernels.indexing import gather, gather_elements, gather_nd, tensor_scatter
from musasim.ops.kernels.interpolation import resize
from musasim.ops.kernels.layout import View
from musasim.ops.kernels.movement import copy, fill, pad, raster, trilu
from musasim.ops.kernels.normalization import layer_norm, softmax
from musasim.ops.kernels.pointwise import elementwise
from musasim.ops.kernels.pooling import pool
from musasim.ops.kernels.reduction import arange, cumsum, reduce
from musasim.ops.kernels.sampling import grid_sample
from musasim.ops.kernels.selection import arg_reduce, top_k

__all__ = [
    "View",
    "arange",
    "arg_reduce",
    "copy",
    "cumsum",
    "elementwise",
    "fill",
    "gather",
    "gather_elements",
    "gather_nd",
    "grid_sample",
    "group_statistics",
    "layer_norm",
    "pad",
    "pool",
    "raster",
    "reduce",
    "resize",
    "softmax",
    "tensor_scatter",
    "top_k",
    "trilu",
]
