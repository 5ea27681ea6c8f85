"""An argument of the wrong kind is a UsageError on every backend, and NumPy's numbers will do."""

import math

import numpy as np
import pytest

import musasim
from musasim import Kernel, Lane, Op, PathConfig, PingPongPattern, QpConfig, StreamPattern
from tests.contract.rdma import TIMEOUT, connected


def assert_refused(*calls):
    for call in calls:
        with pytest.raises(musasim.UsageError):
            call()


def stream_of(end, lane, **changes):
    fields = {"op": Op.WRITE, "size": 8, "lanes": [lane], "iterations": 4}
    return end.nic.stream(StreamPattern(**(fields | changes)))


def test_a_ranks_calls(any_backend):
    with musasim.open(**any_backend) as rank, rank.listen(0, address="127.0.0.1") as listener:
        channel, buffer, circle = rank.dial("127.0.0.1", listener.port), rank.alloc_host(8), []
        circle.append(circle)
        assert_refused(
            lambda: rank.sleep("1"),
            lambda: rank.sleep(math.nan),
            lambda: rank.device([0]),
            lambda: rank.connect(1, None),
            lambda: buffer[1.5:],
            lambda: buffer.array("nonsense"),
            lambda: buffer.array(object),
            lambda: channel.send(5),
            lambda: channel.send("text"),
            lambda: channel.send_value(circle),
            lambda: channel.recv(-1),
            lambda: channel.recv(1, timeout=-1),
            lambda: channel.recv(1, timeout=math.nan),
            lambda: channel.recv(1, timeout="1"),
        )
        rank.sleep(np.float32(1e-3))
        assert type(rank.now()) is float


def test_a_deadline_in_the_middle_of_a_value_loses_nothing(any_backend):
    with musasim.open(**any_backend) as rank, rank.listen(0, address="127.0.0.1") as listener:
        ours, theirs = rank.dial("127.0.0.1", listener.port), listener.accept(timeout=TIMEOUT)
        theirs.send((2).to_bytes(4) + b"4")
        with pytest.raises(musasim.DeadlineError):
            ours.recv_value(timeout=0.05)
        theirs.send(b"2")
        assert ours.recv_value(timeout=TIMEOUT) == 42


def test_a_devices_calls(device):
    stream, buffer = device.stream, device.alloc(8)
    assert_refused(
        lambda: device.upload(None),
        lambda: device.upload([[1], [1, 2]]),
        lambda: device.open_ipc(b"token"),
        lambda: device.open_ipc(buffer.ipc_handle()),
        lambda: device.load([Kernel("k", [], "", print)]),
        lambda: buffer.read("U"),
        lambda: stream.launch("name", buffer, grid=1, block=1),
        lambda: stream.launch(Kernel("k", [np.float32], "", print), buffer, grid=1, block=1),
        lambda: stream.wait(None),
        lambda: stream.record().seconds_since(0.0),
    )


def test_a_graph_cannot_be_captured_again(device):
    stream, buffer = device.stream, device.alloc(8)
    graph = stream.capture(lambda: stream.fill(buffer, 1))
    assert_refused(lambda: stream.capture(graph.launch))


def test_closing_the_default_stream_leaves_the_device_usable(device):
    buffer = device.alloc(2)
    with device.stream as stream:
        stream.fill(buffer, 7)
    assert buffer.read(np.uint8).tolist() == [7, 7]


def test_events_of_two_gpus_share_no_clock(device, other_device):
    with pytest.raises(musasim.CheckError, match="different clocks"):
        device.stream.record().seconds_since(other_device.stream.record())


def test_a_nics_calls(nic_rank):
    ours, theirs = connected(nic_rank)
    nic, cq, qp, local, remote = ours.nic, ours.send_cq, ours.qp, ours.out[:8], theirs.inbox.remote
    assert_refused(
        lambda: nic_rank.nic(0),
        lambda: nic_rank.nic(near=0),
        lambda: nic.register(ours.out.buffer, "all"),
        lambda: nic.queue_pair(None),
        lambda: nic.queue_pair(cq, QpConfig()),
        lambda: nic.queue_pair(cq, srq=cq),
        lambda: nic.queue_pair(cq, config=PathConfig()),
        lambda: nic.queue_pair(cq, config=QpConfig(transport="RC")),
        lambda: nic.queue_pair(cq).connect(qp),
        lambda: nic.queue_pair(cq).connect(qp.address, QpConfig()),
        lambda: qp.post_send(int(Op.FETCH_ADD), local, remote, add=1),
        lambda: qp.post_send(Op.WRITE, local, theirs.inbox),
        lambda: qp.post_send(Op.FETCH_ADD, local, remote, add=1.0),
        lambda: qp.post_recv(local, wr_id=-1),
        lambda: cq.poll(0),
        lambda: cq.wait(0.5),
    )


def test_patterns(nic_rank):
    ours, theirs = connected(nic_rank)
    lane = ours.lane(theirs.inbox.remote)
    assert_refused(
        lambda: stream_of(ours, lane, op=0),
        lambda: stream_of(ours, lane, lanes=lane),
        lambda: stream_of(ours, ours.qp),
        lambda: stream_of(ours, Lane(ours.qp, ours.out, theirs.inbox)),
        lambda: stream_of(ours, lane, iterations=None, duration=math.inf),
        lambda: stream_of(ours, lane, timeout=-1),
        lambda: stream_of(ours, lane, tick=None),
        lambda: ours.nic.stream(PingPongPattern(op=Op.READ, size=8, lane=lane, iterations=1)),
        lambda: ours.nic.ping_pong(PingPongPattern(op=Op.READ, size=8, lane=[lane], iterations=1)),
    )


def test_numpys_integers_serve_as_operands_and_sizes(nic_rank):
    ours, theirs = connected(nic_rank)
    remote = theirs.inbox.remote
    ours.qp.post_send(Op.FETCH_ADD, ours.out[:8], remote, add=np.uint64(5), wr_id=np.int64(7))
    assert ours.sent()[0].wr_id == 7
    assert theirs.inbox.buffer.array(np.uint64)[0] == 5
    assert stream_of(ours, ours.lane(remote), size=np.int32(8)).sent == 4
