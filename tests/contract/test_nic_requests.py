"""Verbs, one request at a time."""

import numpy as np
import pytest

import musasim
from musasim import Access, Op, PathConfig, QpConfig, Status, Transport
from musasim.interface.verbs import GRH_BYTES, MTUS
from tests.contract.rdma import SIZE, End, connected


def test_a_nic_describes_itself(nic_rank):
    nic = nic_rank.nic()
    port = nic.port()
    assert nic_rank.nic(nic.name) is nic
    assert nic.properties.ports >= 1
    assert nic.properties.max_reads >= 1
    assert port.state == "ACTIVE"
    assert port.mtu in MTUS
    assert {gid.kind for gid in port.gids} <= {"IB", "RoCE v1", "RoCE v2"}
    if port.link_layer == "Ethernet":
        assert port.best_gid().kind == "RoCE v2"
        assert port.best_gid().address.ipv4_mapped
    with pytest.raises(musasim.UsageError, match=f"Did you mean '{nic.name}'"):
        nic_rank.nic(nic.name + "x")
    with pytest.raises(musasim.UsageError, match="port"):
        nic.port(nic.properties.ports + 1)


@pytest.mark.parametrize("transport", [Transport.RC, Transport.UC])
@pytest.mark.parametrize("size", [0, 1, 7408])
def test_a_write_moves_its_bytes_and_no_others(nic_rank, transport, size):
    ours, theirs = connected(nic_rank, transport=transport)
    ours.qp.post_send(Op.WRITE, ours.out[3 : 3 + size], theirs.inbox.remote[5:], wr_id=2**64 - 1)
    # UC completes before the bytes land, so a send behind it tells when they have.
    theirs.qp.post_recv()
    ours.qp.post_send(Op.SEND, ours.out[:0], signaled=False)
    (done,) = ours.sent()
    theirs.received()
    assert done[:6] == (2**64 - 1, Status.SUCCESS, Op.WRITE, False, 0, None)
    assert done.qp_number == ours.qp.address.number
    expected = np.zeros(SIZE, np.uint8)
    expected[5 : 5 + size] = ours.content[3 : 3 + size]
    assert np.array_equal(theirs.arrived, expected)


def test_a_read_spans_packets(nic_rank):
    ours, theirs = connected(nic_rank, PathConfig(mtu=1024))
    ours.qp.post_send(Op.READ, ours.inbox[:5000], theirs.out.remote[7:], wr_id=4)
    assert ours.sent()[0][:5] == (4, Status.SUCCESS, Op.READ, False, 5000)
    assert np.array_equal(ours.arrived[:5000], theirs.content[7:5007])
    assert not ours.arrived[5000:].any()


@pytest.mark.parametrize("op", [Op.SEND, Op.SEND_IMM, Op.WRITE_IMM])
def test_a_receive_tells_what_came(nic_rank, op):
    ours, theirs = connected(nic_rank)
    theirs.qp.post_recv(None if op is Op.WRITE_IMM else theirs.inbox, wr_id=9)
    ours.qp.post_send(op, ours.out[:100], theirs.inbox.remote, immediate=0x01020304)
    immediate = None if op is Op.SEND else 0x01020304
    number = theirs.qp.address.number
    assert theirs.received()[0][:7] == (9, Status.SUCCESS, op, True, 100, immediate, number)
    assert np.array_equal(theirs.arrived[:100], ours.content[:100])
    # Verbs does not tell the sender whether its request had an immediate.
    assert ours.sent()[0].op is (Op.WRITE if op is Op.WRITE_IMM else Op.SEND)


def test_atomics_return_the_old_value(nic_rank):
    ours, theirs = connected(nic_rank)
    word = theirs.inbox.remote[8:16]
    ours.qp.post_send(Op.FETCH_ADD, ours.inbox[0:8], word, add=2**64 - 2)
    ours.qp.post_send(Op.FETCH_ADD, ours.inbox[8:16], word, add=7)
    ours.qp.post_send(Op.COMPARE_SWAP, ours.inbox[16:24], word, compare=4, swap=99)
    ours.qp.post_send(Op.COMPARE_SWAP, ours.inbox[24:32], word, compare=5, swap=42)
    assert [(done.op, done.nbytes) for done in ours.sent(4)] == (
        [(Op.FETCH_ADD, 8)] * 2 + [(Op.COMPARE_SWAP, 8)] * 2
    )
    assert ours.arrived[:32].view(np.uint64).tolist() == [0, 2**64 - 2, 5, 5]
    assert theirs.arrived[:24].view(np.uint64).tolist() == [0, 42, 0]


def test_inline_data_is_taken_at_the_post(nic_rank):
    ours, theirs = connected(nic_rank, max_inline=64)
    ours.qp.post_send(Op.WRITE, ours.out[:64], theirs.inbox.remote, inline=True)
    ours.out.buffer.array()[:] = 0
    ours.sent()
    assert np.array_equal(theirs.arrived[:64], ours.content[:64])


def test_messages_keep_their_order_and_unsignalled_ones_stay_silent(nic_rank):
    ours, theirs = connected(nic_rank)
    for k in range(20):
        theirs.qp.post_recv(theirs.inbox[8 * k : 8 * k + 8], wr_id=k)
    for k in range(20):
        ours.qp.post_send(Op.SEND, ours.out[8 * k : 8 * k + 8], wr_id=k, signaled=k % 10 == 9)
    assert [done.wr_id for done in ours.sent(2)] == [9, 19]
    assert [done.wr_id for done in theirs.received(20)] == list(range(20))
    assert np.array_equal(theirs.arrived[:160], ours.content[:160])
    assert ours.send_cq.poll() == []


def test_a_datagram_lands_behind_its_routing_header(nic_rank):
    ours, theirs = connected(nic_rank, transport=Transport.UD)
    theirs.qp.post_recv(theirs.inbox)
    ours.qp.post_send(Op.SEND, ours.out[:200])
    assert theirs.received()[0].nbytes == GRH_BYTES + 200
    assert np.array_equal(theirs.arrived[GRH_BYTES:][:200], ours.content[:200])
    assert ours.sent()[0].op is Op.SEND


def test_a_shared_receive_queue_serves_its_queue_pairs_in_order(nic_rank):
    srq = nic_rank.nics[0].shared_receive_queue(8)
    pairs = [connected(nic_rank, theirs={"srq": srq}) for _ in range(2)]
    pool = pairs[0][1].inbox
    for k in range(2):
        srq.post_recv(pool[10 * k : 10 * k + 10], wr_id=k)
    for k, (ours, theirs) in enumerate(reversed(pairs)):
        ours.qp.post_send(Op.SEND, ours.out[k : k + 10])
        (done,) = theirs.received()
        assert (done.wr_id, done.qp_number) == (k, theirs.qp.address.number)
        assert np.array_equal(pool.buffer.array()[10 * k :][:10], ours.content[k : k + 10])
    with pytest.raises(musasim.NicError, match="shared"):
        theirs.qp.post_recv(theirs.inbox)


@pytest.mark.parametrize("events", [False, True])
def test_a_wait_ends_at_its_deadline_and_the_next_one_works(nic_rank, events):
    ours, theirs = connected(nic_rank, events=events)
    for _ in range(2):
        start = nic_rank.now()
        with pytest.raises(musasim.DeadlineError):
            ours.send_cq.wait(timeout=0.02)
        assert nic_rank.now() - start >= 0.019
        ours.qp.post_send(Op.WRITE, ours.out, theirs.inbox.remote)
        assert ours.sent()[0].status is Status.SUCCESS


def test_relaxed_ordering_and_parts_of_buffers_register(nic_rank):
    ours, theirs = connected(nic_rank)
    view = nic_rank.alloc_host(9000)[4099:4199]
    region = theirs.nic.register(view, Access.ALL | Access.RELAXED_ORDERING)
    ours.qp.post_send(Op.WRITE, ours.out[:100], region.remote)
    ours.sent()
    assert np.array_equal(view.array(), ours.content[:100])


def test_remote_rights_need_local_write(nic_rank):
    with pytest.raises(musasim.NicError, match="LOCAL_WRITE"):
        nic_rank.nic().register(nic_rank.alloc_host(64), Access.REMOTE_WRITE)


def test_closing_goes_from_parent_to_child(nic_rank):
    ours, _ = connected(nic_rank)
    ours.out.buffer.close()
    assert ours.out.closed
    with pytest.raises(musasim.CheckError, match="use after free"):
        ours.qp.post_send(Op.SEND, ours.out)
    ours.send_cq.close()
    assert ours.qp.closed
    with pytest.raises(musasim.CheckError, match="use after free"):
        ours.send_cq.poll()


def test_mistakes_are_refused_before_the_nic_sees_them(nic_rank):
    lonely = End(nic_rank)
    with pytest.raises(musasim.UsageError, match="not connected"):
        lonely.qp.post_send(Op.SEND, lonely.out)
    with pytest.raises(musasim.UsageError, match="GIDs"):
        lonely.nic.queue_pair(lonely.send_cq, config=QpConfig(gid_index=63))
    ours, theirs = connected(nic_rank, transport=Transport.UC)
    with pytest.raises(musasim.UsageError, match="UC"):
        ours.qp.post_send(Op.READ, ours.inbox, theirs.out.remote)
    with pytest.raises(musasim.CheckError, match="out of bounds"):
        ours.qp.post_send(Op.WRITE, ours.out, theirs.inbox.remote[1:])
