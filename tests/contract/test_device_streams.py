"""Kernels, streams, events and graphs."""

import math

import numpy as np
import pytest

import musasim
from tests.contract.device_kernels import (
    AXPY,
    BLOCK,
    CHURN,
    COORDINATES,
    ECHO,
    GRID,
    NOTHING,
    RECORD,
    REVERSE,
    ROUNDS,
    churn,
    churned,
)


def test_a_kernel_computes_on_views(device):
    x, y = np.arange(1000, dtype=np.float32), np.ones(1004, np.float32)
    on_x, on_y = device.upload(x), device.upload(y)
    device.stream.launch(AXPY, 2.0, on_x, on_y[8:4008], 1000, grid=4, block=256)
    y[2:1002] += 2 * x
    np.testing.assert_array_equal(on_y.read(np.float32), y)


@pytest.mark.parametrize("pointee", [None, 77])
def test_arguments_of_every_width_arrive(device, pointee):
    record = np.array((-3, 0.125, (1, 2, -300)), RECORD)
    maybe = None if pointee is None else device.upload(np.int32(pointee))
    out = device.alloc(9 * 8)
    arguments = -128, 1e300, 65535, record, -(2**53), maybe, 0.5, out
    device.stream.launch(ECHO, *arguments, grid=1, block=1)
    expected = [-128, 1e300, 65535, -3, 0.125, -300, -(2**53), pointee or -1, 0.5]
    assert out.read(np.float64).tolist() == expected


def test_each_queued_launch_keeps_its_own_arguments(device):
    ones, total = device.upload(np.float32(1)), device.upload(np.float32(0))
    churn(device.stream, device.upload(np.uint32(1)))
    for factor in range(100):
        device.stream.launch(AXPY, factor, ones, total, 1, grid=1, block=1)
    assert total.read(np.float32) == sum(range(100))


def test_grids_and_blocks_have_three_dimensions(device):
    out = device.alloc(24 * math.prod(GRID) * math.prod(BLOCK))
    device.stream.launch(COORDINATES, out, grid=GRID, block=BLOCK)
    expected = np.ravel(list(np.ndindex(*GRID[::-1], *BLOCK[::-1])))
    np.testing.assert_array_equal(out.read(np.int32), expected)


def test_a_block_may_use_all_the_shared_memory(device):
    for shared_bytes in (1024, device.properties.shared_memory, 2048):
        values = np.arange(shared_bytes // 4, dtype=np.int32)
        buffer = device.upload(values)
        device.stream.launch(
            REVERSE, buffer, len(values), grid=1, block=128, shared_bytes=shared_bytes
        )
        np.testing.assert_array_equal(buffer.read(np.int32), values[::-1])


def test_launches_beyond_the_limits_are_refused_and_harm_nothing(device):
    limits = device.properties
    for shape in (
        {"grid": 0, "block": 1},
        {"grid": (1, limits.max_grid[1] + 1), "block": 1},
        {"grid": 1, "block": (limits.threads_per_block, 2)},
        {"grid": 1, "block": 1, "shared_bytes": limits.shared_memory + 1},
    ):
        with pytest.raises(musasim.UsageError, match="must be a whole number"):
            device.stream.launch(NOTHING, **shape)
    device.stream.launch(NOTHING, grid=1, block=limits.threads_per_block)
    device.synchronize()


def test_a_kernel_is_never_given_host_memory(device):
    for host in (np.zeros(1, np.uint32), device.alloc_pinned(4)):
        with pytest.raises(musasim.CheckError, match="pointer mix-up"):
            churn(device.stream, host)


def test_a_kernel_is_never_given_another_gpus_memory(device, other_device):
    with pytest.raises(musasim.CheckError, match="wrong device"):
        churn(device.stream, other_device.upload(np.uint32(1)))


def test_work_on_two_gpus_interleaves(device, other_device):
    first, second = device.upload(np.uint32(1)), other_device.upload(np.uint32(2))
    for _ in range(2):
        churn(device.stream, first, 5)
        churn(other_device.stream, second, 7)
    assert first.read(np.uint32) == churned(1, 10)
    assert second.read(np.uint32) == churned(2, 14)


def test_an_event_orders_two_streams(device):
    producer, value = device.create_stream(), device.upload(np.uint32(4))
    churn(producer, value)
    with producer.record() as produced:
        device.stream.wait(produced)
    assert value.read(np.uint32) == churned(4)


def test_an_event_orders_two_gpus(device, other_device):
    value, copy = device.upload(np.uint32(4)), other_device.alloc(4)
    churn(device.stream, value)
    other_device.stream.wait(device.stream.record())
    other_device.stream.copy(copy, value)
    assert copy.read(np.uint32) == churned(4)


@pytest.mark.parametrize("how", ["event", "polling", "stream", "device", "closing the stream"])
def test_each_way_to_wait_makes_results_visible(device, how):
    stream = device.create_stream()
    value, result = device.upload(np.uint32(6)), device.alloc_pinned(4)
    churn(stream, value)
    stream.copy(result, value)
    event = stream.record()

    def poll():
        while not event.done():
            pass

    waits = {
        "event": event.synchronize,
        "polling": poll,
        "stream": stream.synchronize,
        "device": device.synchronize,
        "closing the stream": stream.close,
    }
    waits[how]()
    assert result.array(np.uint32) == churned(6)
    assert event.done()


def test_events_time_the_work_between_them_in_seconds(gpu_rank, device):
    value = device.upload(np.uint32(1))
    device.load(CHURN)
    began = gpu_rank.now()
    start = device.stream.record()
    churn(device.stream, value, 10 * ROUNDS)
    seconds = device.stream.record().seconds_since(start)
    assert 1e-4 < seconds <= 1.01 * (gpu_rank.now() - began)


def test_a_graph_runs_only_when_launched_and_as_often(device):
    stream, value, scratch = device.stream, device.upload(np.uint32(1)), device.alloc(4)
    given, result = device.alloc_pinned(4), device.alloc_pinned(8)
    device.load(CHURN)

    def work():
        churn(stream, value, 3)
        stream.copy(scratch, given)
        stream.copy(result[:4], scratch)
        stream.fill(scratch, np.uint32(9))
        stream.copy(result[4:], scratch)

    with stream.capture(work) as graph:
        assert value.read(np.uint32) == 1
        for launches in (1, 2):
            given.array(np.uint32)[:] = 10 * launches
            graph.launch()
            assert value.read(np.uint32) == churned(1, 3 * launches)
            assert result.array(np.uint32).tolist() == [10 * launches, 9]


@pytest.mark.parametrize("mistake", ["read", "synchronize", "raise"])
def test_a_capture_that_fails_runs_nothing_and_leaves_the_stream_usable(device, mistake):
    stream, value = device.stream, device.upload(np.uint32(1))
    device.load(CHURN)
    mistakes = {"read": value.read, "synchronize": stream.synchronize, "raise": lambda: 1 / 0}

    def work():
        churn(stream, value, 3)
        mistakes[mistake]()

    with pytest.raises(ZeroDivisionError if mistake == "raise" else musasim.UsageError):
        stream.capture(work)
    churn(stream, value, 5)
    assert value.read(np.uint32) == churned(1, 5)


def test_a_graph_never_runs_on_freed_memory(device):
    value = device.upload(np.uint32(1))
    device.load(CHURN)
    graph = device.stream.capture(lambda: churn(device.stream, value, 3))
    value.close()
    with pytest.raises(musasim.CheckError, match="use after free"):
        graph.launch()
