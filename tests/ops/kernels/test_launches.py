"""What kernel functions ask of a GPU, at sizes that no test could fill with values."""

import dataclasses
import math

import numpy as np
import pytest

import musasim
from musasim.ops import kernels
from musasim.ops.context import EagerContext
from musasim.ops.kernels import View
from musasim.ops.kernels.expr import operand
from musasim.ops.kernels.lines import assign_teams


class Counting(EagerContext):
    def __init__(self, device):
        super().__init__(device)
        self.launches = []

    def launch(self, kernel, *args, **shape):
        super().launch(kernel, *args, **shape)
        plain = [getattr(arg, "buffer", arg) for arg in args]
        self.launches.append((kernel, kernel.cost_of(plain), shape))


@pytest.fixture
def ctx():
    with musasim.open(sim="s5000", timing_only=True) as rank, Counting(rank.device()) as ctx:
        yield ctx


def works(ctx, rows, columns):
    """Each operator's call, with how many times it must move the matrix."""
    x, y = (ctx.empty((rows, columns), "f2") for _ in range(2))
    row, column = ctx.empty([columns], "f2"), ctx.empty([rows], "f2")
    indices = ctx.empty([rows], "i8")
    for each in (x, row, indices):
        kernels.fill(ctx, each, 0)
    return [
        (2, kernels.elementwise, y, operand(0, "f2") + operand(1, "f2"), [x, row]),
        (2, kernels.copy, y.reshape((columns, rows)), View.of(x).permute((1, 0))),
        (1, kernels.reduce, column, x, [1], "sum"),
        (1, kernels.reduce, row, x, [0], "sum"),
        (2, kernels.softmax, y, x, 1),
        (2, kernels.layer_norm, y, x, row, row, 1, 1e-5),
        (2, kernels.gather, y, x, indices, 0),
        (2, kernels.cumsum, y, x, 1),
    ]


def test_costs_count_each_pass_over_memory(ctx):
    for passes, function, *args in works(ctx, 16384, 4096):
        ctx.launches.clear()
        function(ctx, *args)
        moved = sum(cost.bytes for _, cost, _ in ctx.launches)
        assert 1 <= moved / (passes * 2**27) < 1.02, function


def test_a_row_too_long_for_registers_is_charged_for_every_pass(ctx):
    x = ctx.constant(np.zeros((4, 100_000), "f4"))
    kernels.softmax(ctx, x, x, 1)
    assert ctx.launches[0][1].bytes == 3 * x.nbytes


def test_a_row_that_shared_memory_holds_is_read_once(ctx):
    x = ctx.constant(np.zeros((4, 50_257), "f2"))
    kernels.softmax(ctx, x, x, 1)
    ((_, cost, shape),) = ctx.launches
    assert cost.bytes == 2 * x.nbytes
    assert x.nbytes / 4 <= shape["shared_bytes"] <= ctx.properties.shared_memory


@pytest.mark.parametrize("shape", [(1, 784, 240), (32, 784, 240)])
def test_a_global_pool_takes_one_launch(ctx, shape):
    x = ctx.constant(np.zeros(shape, "f2"))
    kernels.reduce(ctx, ctx.empty(shape[::2], "f2"), x, [1], "mean")
    assert len(ctx.launches) == 1


def test_a_column_is_charged_for_whole_sectors(ctx):
    x = ctx.constant(np.zeros((1000, 64), "f4"))
    kernels.copy(ctx, ctx.empty((1000, 1), "f4"), View.of(x).slice(1, 5, 1))
    assert ctx.launches[0][1].bytes == 1000 * (4 + 32)


@pytest.mark.parametrize("shape", [(65537, 32768), (2**30 + 1, 2), (2, 2**30 + 1)])
def test_huge_tensors_get_long_indices_and_a_grid_within_limits(ctx, shape):
    ctx.properties = dataclasses.replace(ctx.properties, max_grid=(65535, 1, 1))
    for _, function, *args in works(ctx, *shape):
        ctx.launches.clear()
        function(ctx, *args)
        kernel, _, launch = max(ctx.launches, key=lambda each: each[1].bytes)
        assert "typedef i64 Index;" in kernel.text(), function
        assert launch["grid"] <= 65535
        assert math.prod(np.atleast_1d(launch["block"])) % ctx.properties.warp_size == 0


def test_small_launches_share_their_kernels(ctx):
    for shape in ((3, 4), (1, 1), (17, 9), (2, 128)):
        for _, function, *args in works(ctx, *shape):
            function(ctx, *args)
    assert len({kernel for kernel, _, _ in ctx.launches}) <= 10


@pytest.mark.parametrize("count", [1024, 2048, 4096])
def test_short_rows_take_no_more_than_the_spare_lanes(count):
    with musasim.open(sim="h200") as rank:
        chip = rank.device().properties
    lanes = assign_teams(chip, (count, 1024, 1), pack=8).lanes
    spare = chip.processors * chip.threads_per_processor // 2
    assert spare / 2 < count * lanes <= spare
