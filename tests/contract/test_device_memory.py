"""Listing GPUs, their memory, and copies."""

import gc
import mmap
from itertools import pairwise

import numpy as np
import pytest

import musasim
from tests.contract.device_kernels import churn, churned, random_bytes

MIB = 1 << 20


def test_properties_describe_a_gpu(gpu_rank):
    devices = gpu_rank.devices
    assert [device.ordinal for device in devices] == list(range(len(devices)))
    assert len({device.properties.pci.bus_id for device in devices}) == len(devices)
    limits = devices[0].properties
    assert limits.name
    assert limits.arch.startswith({"mu": "mp_", "cu": "sm_"}[limits.dialect])
    assert limits.warp_size in (32, 128)
    assert limits.processors > 0
    assert limits.warp_size <= limits.threads_per_block <= limits.threads_per_processor
    assert 16 << 10 <= limits.shared_memory < limits.cache < limits.memory
    assert min(*limits.max_block, *limits.max_grid) > 1


def test_a_gpu_is_found_by_ordinal_address_or_dialect(gpu_rank):
    last = gpu_rank.devices[-1]
    assert gpu_rank.device(last.ordinal) is last
    assert gpu_rank.device(last.properties.pci.bus_id.upper()) is last
    assert gpu_rank.device(last.ordinal, dialect=last.properties.dialect) is last
    with pytest.raises(musasim.UsageError, match=f"Did you mean {last.ordinal}"):
        gpu_rank.device(last.ordinal + 1)


def test_free_memory_follows_allocations(device):
    device.stream.synchronize()
    before = device.free_memory()
    assert 0 < before <= device.properties.memory
    with device.alloc(256 * MIB):
        assert before - device.free_memory() == pytest.approx(256 * MIB, rel=0.05)
    assert device.free_memory() == pytest.approx(before, abs=8 * MIB)


def test_the_emptiest_gpu_is_never_one_that_was_just_filled(gpu_rank, other_device):
    first = gpu_rank.emptiest_device()
    with first.alloc(first.free_memory() // 2):
        assert gpu_rank.emptiest_device() is not first


@pytest.mark.parametrize("excess", [1 << 30, 1 << 60])
def test_an_allocation_that_does_not_fit_gives_its_size_and_harms_nothing(device, excess):
    size = device.properties.memory + excess
    with pytest.raises(musasim.OutOfMemoryError, match=str(size)):
        device.alloc(size)
    assert device.upload(np.int32(7)).read(np.int32) == 7


def test_allocations_are_aligned_and_apart(device):
    buffers = sorted(map(device.alloc, (1, 255, 257, 7408, MIB + 1)), key=lambda b: b.address)
    assert all(buffer.address % 256 == 0 for buffer in buffers)
    for lower, upper in pairwise(buffers):
        assert lower.address + lower.nbytes <= upper.address


@pytest.mark.parametrize("size", [0, 1, 7408, 3 * MIB + 1])
def test_bytes_go_up_and_come_back(device, size):
    data = random_bytes(size)
    np.testing.assert_array_equal(device.upload(data).read(), data)


def test_a_strided_array_is_uploaded_in_logical_order(device):
    values = np.arange(24, dtype=np.float32).reshape(4, 6).T[::2]
    np.testing.assert_array_equal(device.upload(values).read(np.float32), values.ravel())


def test_a_copy_between_views_touches_nothing_else(device):
    first, second = random_bytes(1000, 1), random_bytes(1000, 2)
    source, destination = device.upload(first), device.upload(second)
    device.stream.copy(destination[3:500], source[101:598])
    second[3:500] = first[101:598]
    np.testing.assert_array_equal(destination.read(), second)


@pytest.mark.parametrize("size", [1, 5000])
def test_pinned_memory_starts_as_page_aligned_zeros(device, size):
    with device.alloc_pinned(size) as used:
        used.array()[:] = 255
    pinned = device.alloc_pinned(size)
    assert pinned.pinned
    assert pinned.address % mmap.PAGESIZE == 0
    np.testing.assert_array_equal(pinned.array(), np.zeros(size))


def test_pinned_copies_are_queued_in_order(device):
    up, down, value = device.alloc_pinned(64), device.alloc_pinned(64), device.alloc(4)
    up.array(np.uint32)[2] = 5
    device.stream.copy(value, up[8:12])
    churn(device.stream, value)
    device.stream.copy(down[4:8], value)
    device.stream.synchronize()
    assert down.array(np.uint32).tolist() == [0, churned(5)] + [0] * 14


def test_a_pinned_array_outlives_its_buffer_and_its_rank(gpu):
    with musasim.open(**gpu) as rank, rank.device().alloc_pinned(4 * MIB) as pinned:
        tail = pinned.array(np.uint32)[-4:]
        tail[:] = 9
    del rank, pinned
    gc.collect()
    tail += 1
    assert tail.tolist() == [10] * 4


@pytest.fixture(params=["array", "host buffer"])
def pageable(request, gpu_rank):
    """One end of a copy, and its bytes."""
    if request.param == "array":
        array = np.zeros(MIB, np.uint8)
        return array, array
    buffer = gpu_rank.alloc_host(MIB)
    return buffer, buffer.array()


def test_a_pageable_source_may_change_as_soon_as_the_call_returns(device, pageable):
    source, its_bytes = pageable
    its_bytes[:] = data = random_bytes(MIB)
    buffer = device.alloc(MIB)
    churn(device.stream, device.upload(np.uint32(1)))
    device.stream.copy(buffer, source)
    its_bytes[:] = 0
    np.testing.assert_array_equal(buffer.read(), data)


def test_a_pageable_destination_is_filled_when_the_call_returns(device, pageable):
    destination, its_bytes = pageable
    buffer = device.upload(np.full(MIB // 4, 3, np.uint32))
    churn(device.stream, buffer)
    device.stream.copy(destination, buffer)
    assert its_bytes.view(np.uint32)[[0, -1]].tolist() == [churned(3), 3]


@pytest.mark.parametrize("value", [0xA5, np.int8(-2), np.float16(1.5), np.float32(-2.25)])
def test_fill_repeats_a_value_within_its_view(device, value):
    expected = random_bytes(1024)
    buffer = device.upload(expected)
    device.stream.fill(buffer[12:1000], value)
    expected[12:1000].view(getattr(value, "dtype", np.uint8))[:] = value
    np.testing.assert_array_equal(buffer.read(), expected)


def test_closing_a_buffer_waits_for_the_work_that_uses_it(device):
    stream = device.create_stream()
    value, result = device.upload(np.uint32(2)), device.alloc_pinned(4)
    churn(stream, value)
    stream.copy(result, value)
    value.close()
    assert result.array(np.uint32) == churned(2)


def test_closing_a_pinned_source_waits_for_its_copy(device):
    source, buffer = device.alloc_pinned(MIB), device.alloc(MIB)
    source.array()[:] = data = random_bytes(MIB)
    churn(device.stream, device.upload(np.uint32(1)))
    device.stream.copy(buffer, source)
    source.close()
    np.testing.assert_array_equal(buffer.read(), data)


@pytest.mark.parametrize("queued_by", ["source", "destination"])
def test_peer_copy(device, other_device, queued_by):
    data = random_bytes(MIB)
    source, destination = device.upload(data), other_device.alloc(MIB)
    stream = (device if queued_by == "source" else other_device).stream
    stream.copy(destination, source)
    stream.synchronize()
    np.testing.assert_array_equal(destination.read(), data)


def test_closing_a_buffer_waits_for_a_peer_that_reads_it(device, other_device):
    data = random_bytes(4096)
    source, destination = device.upload(data), other_device.alloc(4096)
    churn(other_device.stream, other_device.upload(np.uint32(1)))
    other_device.stream.copy(destination, source)
    source.close()
    np.testing.assert_array_equal(destination.read(), data)


def test_pinned_memory_serves_every_gpu(device, other_device):
    pinned, buffer = device.alloc_pinned(64), other_device.alloc(64)
    pinned.array()[:] = data = random_bytes(64)
    other_device.stream.copy(buffer, pinned)
    np.testing.assert_array_equal(buffer.read(), data)


def test_device_memory_is_never_host_memory(device):
    with pytest.raises(musasim.CheckError, match="pointer mix-up"):
        np.asarray(device.alloc(16))


def test_bad_copies_are_refused(device):
    buffer = device.upload(np.zeros(16, np.uint8))
    with pytest.raises(musasim.CheckError, match="out of bounds"):
        device.stream.copy(buffer, np.zeros(17, np.uint8))
    view = buffer[:8]
    buffer.close()
    buffer.close()
    with pytest.raises(musasim.CheckError, match="use after free"):
        view.read()


def test_closing_the_rank_closes_what_it_opened(gpu_rank, device):
    held = [device.alloc(16), device.alloc_pinned(16), device.stream, device.stream.record()]
    gpu_rank.close()
    assert all(resource.closed for resource in held)
    with pytest.raises(musasim.CheckError, match="use after free"):
        device.alloc(16)
