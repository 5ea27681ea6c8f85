from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from musasim import Op
from musasim.perf.perftest.api import parse, shape


def shape_of(line):
    tool, *argv = line.split()
    return shape(parse(tool, argv))


def test_upstream_spaces_buffers_by_the_unrounded_size():
    layout = shape_of("ib_write_bw -s 7408 -q 4").layout
    assert layout.nbytes == 59392
    assert layout.local == (0, 7408, 14816, 22224)
    assert layout.target == (29632, 37040, 44448, 51856)
    assert layout.misaligned == 3
    assert shape_of("ib_send_bw -s 7408 -q 4").layout.target == (29696, 37120, 44544, 51968)


def test_align_starts_each_buffer_on_a_page():
    layout = shape_of("ib_write_bw -s 7408 -q 4 --align").layout
    assert (layout.local, layout.misaligned) == ((0, 8192, 16384, 24576), 0)


def test_small_messages_walk_through_a_page():
    found = shape_of("ib_write_bw -s 100")
    assert (found.op, found.stride, found.slots, found.signal_every) == (Op.WRITE, 128, 32, 100)
    assert shape_of("ib_write_bw -s 100 -l 100").slots == 25
    assert shape_of("ib_write_bw -s 2049").slots == shape_of("ib_write_lat").slots == 1


def test_inline_is_for_small_latency_messages_in_host_memory():
    assert shape_of("ib_send_lat -s 236").inline
    assert shape_of("ib_write_bw -s 64 -I 64").inline
    for line in (
        "ib_send_lat -s 237",
        "ib_send_lat --use_musa=0",
        "ib_read_lat",
        "ib_send_bw -s 2",
    ):
        assert not shape_of(line).inline


@given(
    st.sampled_from(["ib_write_bw", "ib_send_bw", "ib_send_bw -c UD"]),
    st.integers(1, 9000),
    st.integers(1, 5),
    st.sampled_from(["", "--align"]),
)
def test_buffers_neither_overlap_nor_leave_the_region(tool, size, qps, align):
    found = shape_of(f"{tool} -s {size} -q {qps} {align}")
    layout = found.layout
    assert (found.slots - 1) * found.stride + size <= layout.reach
    spans = [(start, start + layout.reach) for start in layout.local]
    spans += [(start - layout.header, start + layout.reach) for start in layout.target]
    for (_, end), (start, _) in pairwise([*spans, (layout.nbytes, None)]):
        assert end <= start
