"""The GPU time model, alone and with streams that share a GPU."""

from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

import musasim
from musasim import Cost, Kernel
from musasim.hardware.loader import load_profile
from musasim.model.cache import Access, Cache
from musasim.model.kernel import kernel_work

S5000 = load_profile("s5000")
GIB = 1 << 30


def seconds(profile=S5000, **cost):
    work = kernel_work(profile, Cost(**cost))
    return work.latency + work.seconds


def elapsed(*jobs, together):
    """Each job queues work, given a stream and a way to get a device and a pinned buffer."""
    with musasim.open(sim="s5000", timing_only=True, checks=False) as rank, ExitStack() as stack:
        gpu = rank.device()

        def buffers():
            return stack.enter_context(gpu.alloc(GIB)), stack.enter_context(gpu.alloc_pinned(GIB))

        for job in jobs:
            job(gpu.create_stream() if together else gpu.stream, buffers)
        gpu.synchronize()
        return rank.now()


def kernel(**cost):
    work = Kernel("work", [], "", lambda: None, Cost(**cost))
    return lambda stream, _: stream.launch(work, grid=1, block=1)


def upload(stream, buffers):
    stream.copy(*buffers())


def download(stream, buffers):
    stream.copy(*buffers()[::-1])


@given(
    st.floats(0, 1e10),
    st.floats(0, 1e13),
    st.integers(0, 5000),
    st.sampled_from(list(S5000.implementation)),
    st.floats(1, 4),
)
def test_no_kernel_beats_the_peaks_and_more_work_is_never_faster(size, work, tiles, code, more):
    cost = {"tiles": tiles, "implementation": code, "matrix": True, "precision": "float16"}
    time = seconds(bytes=size, operations=work, **cost)
    assert time >= max(work / S5000.gpu.fp16_rate, size / S5000.gpu.cache_bandwidth)
    assert size < 1e9 or time >= size / S5000.gpu.memory_bandwidth
    assert seconds(bytes=size * more, operations=work * more, **cost) >= time


def test_one_tile_more_than_a_wave_takes_another_wave():
    def time(tiles):
        return seconds(bytes=0, operations=tiles * 1e10, tiles=tiles)

    assert time(1) == pytest.approx(time(60))
    assert time(61) == pytest.approx(2 * time(60), rel=1e-3)


def test_code_with_smaller_tiles_loses_only_a_share_of_the_last_wave():
    adaptive = load_profile("s5000", {"implementation.musasim.tail_loss": 0.25})

    def time(profile, tiles):
        return kernel_work(profile, Cost(bytes=0, operations=tiles * 1e10, tiles=tiles)).seconds

    assert time(adaptive, 60) == pytest.approx(time(S5000, 60))
    assert time(adaptive, 90) == pytest.approx((1.5 + 0.25 * 0.5) * time(S5000, 60))


def test_finishing_the_sums_adds_to_the_arithmetic():
    profile = load_profile("s5000", {"implementation.musasim.finish_rate": "10 TFLOPS"})
    cost = {"bytes": 0, "operations": 1e10}
    extra = seconds(profile, finishing=1e9, **cost) - seconds(profile, **cost)
    assert extra == pytest.approx(100e-6)
    assert seconds(finishing=1e9, **cost) == seconds(**cost)


@pytest.mark.parametrize(("overlap", "seconds"), [(True, 1e-6), (False, 0.5e-6)])
def test_a_kernel_waits_for_memory_if_one_input_of_two_misses(overlap, seconds):
    profile = load_profile("s5000", {"gpu.miss_latency": "1 us", "gpu.misses_overlap": overlap})
    cache = Cache(profile.gpu)
    image, bias, result = Access(0, 1 << 20, True), Access(GIB, GIB + 64, True), 2 * GIB
    cache.run(1 << 20, [image._replace(reads=False)])
    misses = cache.run(2 << 20, [image, bias, Access(result, result + (1 << 20), False)])
    assert misses.of_bytes < 1e-3

    def wait(cost, misses=None):
        return (
            kernel_work(profile, cost, 0, misses).seconds
            - kernel_work(S5000, cost, 0, misses).seconds
        )

    assert wait(Cost(bytes=2 << 20), misses) == pytest.approx(seconds)
    assert wait(Cost(bytes=2 << 20)) == pytest.approx(0, abs=1e-12)
    assert wait(Cost(bytes=8, cached=False)) == pytest.approx(1e-6)


def test_a_slower_memory_slows_only_what_it_bounds():
    halved = load_profile("s5000", {"gpu.memory_bandwidth": "800 GB/s"})
    assert seconds(halved, bytes=GIB) == pytest.approx(2 * seconds(bytes=GIB), rel=0.01)
    assert seconds(halved, bytes=1 << 20) == pytest.approx(seconds(bytes=1 << 20))
    costs = Cost(bytes=8), Cost(bytes=32 << 20), Cost(bytes=GIB), Cost(bytes=8, operations=1e12)
    bounds = [kernel_work(S5000, cost).bound for cost in costs]
    assert bounds == ["launch", "cache", "memory", "compute"]


def test_an_unknown_implementation_is_like_its_nearest_relative():
    cost = {"bytes": 1e6, "operations": 1e10, "tiles": 99, "depth": 512}
    assert seconds(implementation="tilelang-2", **cost) == seconds(
        implementation="tilelang", **cost
    )
    assert seconds(implementation="mine", **cost) == seconds(**cost)


@pytest.mark.parametrize(
    ("job", "gain"),
    [(kernel(bytes=0, operations=1e10, tiles=8), 3.83), (kernel(bytes=8 * GIB), 1)],
    ids=["narrow, as published", "bound by memory"],
)
def test_four_streams_overlap_as_far_as_the_gpu_has_room(job, gain):
    ratio = elapsed(*[job] * 4, together=False) / elapsed(*[job] * 4, together=True)
    assert ratio == pytest.approx(gain, rel=0.05)


def test_a_copy_hides_behind_a_kernel():
    jobs = upload, kernel(bytes=22 * GIB)
    published = 8.973 / 4.760
    ratio = elapsed(*jobs, together=False) / elapsed(*jobs, together=True)
    assert ratio == pytest.approx(published, rel=0.05)


def test_copies_both_ways_share_the_published_total():
    assert 2 * GIB / elapsed(upload, download, together=True) == pytest.approx(68.1e9, rel=0.01)


def test_a_part_of_a_buffer_is_as_old_as_the_last_use_that_touched_it():
    def missed(*earlier):
        cache = Cache(S5000.gpu)
        for start, stop in earlier:
            cache.run(stop - start, [Access(start, stop, False)])
        return cache.run(64, [Access(64, 128, True)]).of_bytes

    flood, sliding = (GIB, 9 * GIB), [(start, start + 256) for start in range(100, 2000)]
    assert missed((0, 100)) < 1e-3
    assert missed((0, 64), (128, 256)) == 1
    assert missed((0, 256), flood) > 0.99
    assert missed((0, 256), flood, (100, 300)) < 1e-3
    # A range that is used again and again takes its room once.
    assert missed((0, 256), *[(GIB, GIB + (1 << 20))] * 1000) < 0.01
    assert missed(*sliding[::-1]) < 1e-3
