"""Whole streams and ping-pongs."""

from dataclasses import replace

import numpy as np
import pytest

import musasim
from musasim import Lane, Op, PathConfig, PingPongPattern, Status, StreamPattern, Transport
from musasim.interface.verbs import ATOMICS, FETCHES, GRH_BYTES, RECEIVED
from tests.contract.rdma import TIMEOUT, End, connected, facing

pytestmark = pytest.mark.filterwarnings("ignore::musasim.LeakWarning")


def one_sided_lane(op, ours, theirs):
    if op in FETCHES:
        return Lane(ours.qp, ours.inbox, theirs.out.remote)
    return Lane(ours.qp, ours.out, theirs.inbox.remote)


def memory(*ends):
    return [region.buffer.array().copy() for end in ends for region in (end.out, end.inbox)]


@pytest.mark.parametrize("op", [Op.WRITE, Op.READ, Op.FETCH_ADD, Op.COMPARE_SWAP])
@pytest.mark.parametrize(
    "shape",
    [
        {"iterations": 37, "depth": 16, "signal_every": 10, "slots": 5, "stride": 192},
        {
            "iterations": 24,
            "depth": 10,
            "signal_every": 2,
            "post_list": 4,
            "slots": 40,
            "stride": 128,
        },
        {"iterations": 5, "depth": 1},
    ],
    ids=["moderated", "lists", "one by one"],
)
def test_a_stream_leaves_what_single_requests_leave(nic_rank, op, shape):
    size = 8 if op in ATOMICS else 100
    streamed, looped = connected(nic_rank), connected(nic_rank)
    pattern = StreamPattern(op=op, size=size, lanes=[one_sided_lane(op, *streamed)], **shape)
    result = streamed[0].nic.stream(pattern)

    lane = one_sided_lane(op, *looped)
    for k in range(pattern.iterations):
        offset = k % pattern.slots * pattern.stride
        lane.qp.post_send(op, lane.local[offset:][:size], lane.remote[offset:], add=1)
        looped[0].sent()

    assert (result.sent, result.received, result.post_times) == (pattern.iterations, 0, None)
    assert result.send_seconds > 0
    assert streamed[0].send_cq.poll() == []
    for got, expected in zip(memory(*streamed), memory(*looped), strict=True):
        assert np.array_equal(got, expected)


@pytest.mark.parametrize("post_list", [1, 4])
def test_stamps_cover_every_post_and_signalled_completion(nic_rank, post_list):
    first = connected(nic_rank)
    second = connected(nic_rank, like=first[0], theirs={"like": None})
    lanes = [one_sided_lane(Op.WRITE, *pair) for pair in (first, second)]
    pattern = StreamPattern(
        op=Op.WRITE, size=64, lanes=lanes, iterations=20, depth=8, signal_every=4, stamps=True
    )
    start = nic_rank.now()
    result = first[0].nic.stream(replace(pattern, post_list=post_list))
    assert result.sent == len(result.post_times) == 40
    assert result.completion_counts.tolist() == list(range(4, 41, 4))
    assert result.post_times[0] >= 0
    assert (np.diff(result.post_times) >= 0).all()
    assert (np.diff(result.completion_times) >= 0).all()
    assert len(set(result.post_times)) == 40 // post_list
    assert (result.completion_times > result.post_times[result.completion_counts - 1]).all()
    assert result.completion_times[-1] <= result.send_seconds * (1 + 1e-9)
    assert result.send_seconds <= nic_rank.now() - start


TWO_SIDED = {
    "send": (Op.SEND, {}),
    "send with immediate, by events": (Op.SEND_IMM, {"events": True}),
    "write with immediate": (Op.WRITE_IMM, {"receive_depth": 4}),
    "inline": (Op.SEND, {"max_inline": 64}),
    "UC": (Op.SEND, {"transport": Transport.UC}),
    "UD": (Op.SEND, {"transport": Transport.UD}),
    "shared receives": (Op.SEND, {"srq": 16}),
}


@pytest.mark.parametrize("case", TWO_SIDED)
@pytest.mark.parametrize("both_ways", [False, True], ids=["one way", "both ways"])
def test_two_sided_streams_deliver_and_leave_no_receive_over(nic, case, both_ways):
    op, options = TWO_SIDED[case]
    header = GRH_BYTES if case == "UD" else 0
    # A shared queue hands its buffers to whichever lane is first, so give both the same bytes.
    seeds = (0, 0) if "srq" in options else (0, 1)

    def program(rank):
        own = options | ({"srq": rank.nics[0].shared_receive_queue(16)} if "srq" in options else {})
        first = facing(rank, seeds[0], **own)
        ends = [first, facing(rank, seeds[1], like=first, **own)]
        pattern = StreamPattern(
            op=op,
            size=60,
            lanes=[end.lane(end.their_inbox) for end in ends],
            iterations=25,
            sends=both_ways or rank.index == 0,
            receives=both_ways or rank.index == 1,
            depth=8,
            signal_every=3,
            slots=1 if "srq" in options else 3,
            stride=128,
            inline=case == "inline",
            timeout=TIMEOUT,
        )
        # A receive left over from the first run would take a message of the second.
        first.nic.stream(replace(pattern, size=10, slots=1), ready=rank.barrier)
        result = first.nic.stream(pattern, ready=rank.barrier)
        rank.barrier()
        for end in ends if pattern.receives else ():
            for start in range(0, 128 * pattern.slots, 128):
                got = end.arrived[start + header :][:61]
                assert got.tolist() == [*end.their_content[start:][:60], 0]
        return result.sent, result.received, result.receive_seconds > 0

    expected = [(50, 50, True)] * 2 if both_ways else [(50, 0, False), (0, 50, True)]
    assert musasim.run(program, 2, **nic) == expected


def test_a_timed_stream_counts_the_window_between_its_margins(nic_rank):
    ours, theirs = connected(nic_rank)
    lane = Lane(ours.qp, ours.inbox, theirs.inbox.remote)
    pattern = StreamPattern(
        op=Op.FETCH_ADD, size=8, lanes=[lane], duration=0.8, margin=0.2, depth=8, signal_every=3
    )
    start = nic_rank.now()
    result = ours.nic.stream(pattern)
    assert nic_rank.now() - start >= 0.8
    assert result.send_seconds == pytest.approx(0.4, abs=0.19)
    assert 0 < result.sent < theirs.arrived[:8].view(np.uint64)[0]
    assert ours.nic.stream(replace(pattern, duration=None, margin=0, iterations=9)).sent == 9


def test_a_tick_sees_growing_totals_and_ends_the_stream(nic_rank):
    ours, theirs = connected(nic_rank)
    lane = Lane(ours.qp, ours.inbox, theirs.inbox.remote)
    pattern = StreamPattern(op=Op.FETCH_ADD, size=8, lanes=[lane], signal_every=7, tick=0.05)
    ticks = []

    def on_tick(totals):
        ticks.append(totals)
        return len(ticks) >= 3 and totals.sent > ticks[0].sent

    result = ours.nic.stream(pattern, on_tick=on_tick)
    assert ticks[0].send_seconds < ticks[1].send_seconds < ticks[2].send_seconds
    assert result.send_seconds >= 0.1
    assert ticks[-1].sent <= result.sent == theirs.arrived[:8].view(np.uint64)[0]


def test_timed_sends_end_at_both_ends(nic):
    def program(rank):
        end = facing(rank, receive_depth=16)
        pattern = StreamPattern(
            op=Op.SEND, size=64, lanes=[end.lane()], duration=0.4, margin=0.05, depth=8
        )
        pattern = replace(pattern, sends=rank.index == 0, receives=rank.index == 1)
        result = end.nic.stream(pattern, ready=rank.barrier)
        rank.barrier()
        return result.sent > 0, result.received > 0

    assert musasim.run(program, 2, **nic) == [(True, False), (False, True)]


def test_a_failed_stream_says_how_far_it_got(nic_rank):
    ours, theirs = connected(nic_rank)
    short = theirs.nic.register(theirs.inbox.buffer[:640])
    lane = Lane(ours.qp, ours.out, replace(short.remote, nbytes=6400))
    pattern = StreamPattern(op=Op.WRITE, size=64, lanes=[lane], iterations=50, slots=50, stride=64)
    with pytest.raises(musasim.CompletionError) as caught:
        ours.nic.stream(replace(pattern, depth=1))
    error = caught.value
    assert (error.completion.status, error.completion.wr_id) == (Status.REM_ACCESS_ERR, 10)
    assert (error.posted, error.completed) == (11, 10)


def test_a_stream_to_nobody_runs_out_of_retries(nic_rank):
    ours, theirs = End(nic_rank), End(nic_rank)
    ours.qp.connect(theirs.qp.address, PathConfig(ack_timeout=10, retries=1))
    lanes = [ours.lane(theirs.inbox.remote)]
    with pytest.raises(musasim.CompletionError, match="retries exhausted") as caught:
        ours.nic.stream(StreamPattern(op=Op.WRITE, size=8, lanes=lanes, iterations=1000, depth=16))
    assert (caught.value.posted, caught.value.completed) == (16, 0)


@pytest.mark.parametrize("kind", ["stream", "timed stream", "send", "write"])
def test_a_silent_peer_ends_a_pattern_at_its_deadline(nic_rank, kind):
    ours, theirs = connected(nic_rank)
    lane, common = ours.lane(theirs.inbox.remote), {"size": 8, "timeout": 0.05}
    common |= {"duration": 1000} if kind == "timed stream" else {"iterations": 5}
    with pytest.raises(musasim.DeadlineError):
        if "stream" in kind:
            ours.nic.stream(
                StreamPattern(op=Op.SEND, lanes=[lane], sends=False, receives=True, **common)
            )
        else:
            op = Op[kind.upper()]
            ours.nic.ping_pong(PingPongPattern(op=op, lane=lane, starts=False, **common))


@pytest.mark.parametrize("op", [Op.READ, Op.FETCH_ADD, Op.COMPARE_SWAP])
def test_a_ping_pong_of_fetches_runs_at_one_end(nic_rank, op):
    ours, theirs = connected(nic_rank)
    pattern = PingPongPattern(op=op, size=8, lane=one_sided_lane(op, ours, theirs), iterations=20)
    result = ours.nic.ping_pong(pattern)
    gaps = np.repeat(result.gaps, result.counts)
    assert (result.round_trips, len(gaps)) == (20, 19)
    assert gaps.min() > 0
    assert gaps.sum() < result.seconds
    added = ours.arrived[:8].view(np.uint64)[0] - theirs.content[:8].view(np.uint64)[0]
    assert added == (19 if op is Op.FETCH_ADD else 0)


PING_PONGS = {
    "write": (Op.WRITE, {}),
    "inline write": (Op.WRITE, {"max_inline": 64}),
    "write with immediate": (Op.WRITE_IMM, {}),
    "send": (Op.SEND, {"send_depth": 1, "receive_depth": 1}),
    "send, by events": (Op.SEND, {"events": True}),
    "UD": (Op.SEND, {"transport": Transport.UD}),
}


@pytest.mark.parametrize("case", PING_PONGS)
def test_ping_pongs_carry_bytes_both_ways(nic, case):
    op, options = PING_PONGS[case]
    iterations = 257 if case == "write" else 12

    def program(rank):
        end = facing(rank, **options)
        pattern = PingPongPattern(
            op=op,
            size=50,
            lane=end.lane(end.their_inbox),
            iterations=iterations,
            starts=rank.index == 0,
            inline="inline" in case,
            timeout=TIMEOUT,
        )
        results = [end.nic.ping_pong(pattern, ready=rank.barrier) for _ in range(2)]
        rank.barrier()
        expected = [*end.their_content[:50], 0]
        if op not in RECEIVED:
            expected[49] = iterations % 256
        assert end.arrived[GRH_BYTES if case == "UD" else 0 :][:51].tolist() == expected
        return [(result.round_trips, int(result.counts.sum())) for result in results]

    assert musasim.run(program, 2, **nic) == [[(iterations, iterations - 1)] * 2] * 2


@pytest.mark.parametrize("op", [Op.WRITE, Op.SEND])
def test_a_timed_ping_pong_ends_at_both_ends(nic, op):
    def program(rank):
        end = facing(rank)
        lane, starts = end.lane(end.their_inbox), rank.index == 1
        pattern = PingPongPattern(op=op, size=2, lane=lane, starts=starts, duration=0.6, margin=0.1)
        result = end.nic.ping_pong(pattern, ready=rank.barrier)
        rank.barrier()
        return len(result.gaps), result.round_trips > 0, result.seconds

    for gaps, moved, seconds in musasim.run(program, 2, **nic):
        assert (gaps, moved) == (0, True)
        assert seconds == pytest.approx(0.4, abs=0.19)
