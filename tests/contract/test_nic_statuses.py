"""What goes wrong, and how it shows. The simulator and Soft-RoCE must give the same answers."""

import errno
from dataclasses import replace

import pytest

import musasim
from musasim import Access, Op, PathConfig, QpConfig, Status, Transport
from tests.contract.rdma import SIZE, End, connected, statuses

ONE_SIDED = [Op.WRITE, Op.READ, Op.FETCH_ADD]
IMPATIENT = PathConfig(ack_timeout=10, retries=1, rnr_retries=1, rnr_timer=1)


@pytest.mark.parametrize("op", ONE_SIDED)
@pytest.mark.parametrize("fault", ["wrong rkey", "no right", "out of range", "deregistered"])
def test_a_remote_access_error_flushes_what_follows(nic_rank, op, fault):
    right = {Op.WRITE: Access.REMOTE_WRITE, Op.READ: Access.REMOTE_READ}.get(
        op, Access.REMOTE_ATOMIC
    )
    access = Access.ALL & ~right if fault == "no right" else Access.ALL
    ours, theirs = connected(nic_rank, theirs={"access": access})
    remote = theirs.inbox.remote
    if fault == "wrong rkey":
        remote = replace(remote, rkey=remote.rkey ^ 0x400000)
    elif fault == "out of range":
        remote = replace(remote, address=remote.address + SIZE)
    elif fault == "deregistered":
        theirs.inbox.close()
    ours.qp.post_send(op, ours.out[:8], remote, wr_id=1, signaled=False)
    ours.qp.post_send(Op.SEND, ours.out[8:16], wr_id=2)
    expected = [(1, Status.REM_ACCESS_ERR), (2, Status.WR_FLUSH_ERR)]
    assert statuses(nic_rank, ours.send_cq, 2) == expected
    assert not theirs.arrived.any()


def test_a_stopped_queue_pair_flushes_its_receives_and_later_requests(nic_rank):
    ours, theirs = connected(nic_rank, theirs={"access": Access.NONE})
    ours.qp.post_recv(ours.inbox, wr_id=7)
    ours.qp.post_send(Op.WRITE, ours.out, theirs.inbox.remote, wr_id=1)
    with pytest.raises(musasim.CompletionError, match="remote access error") as caught:
        ours.sent()
    assert caught.value.completion.qp_number == ours.qp.address.number
    assert statuses(nic_rank, ours.receive_cq, 1) == [(7, Status.WR_FLUSH_ERR)]


def test_a_read_into_memory_that_the_nic_may_not_write(nic_rank):
    ours, theirs = connected(nic_rank)
    readonly = ours.nic.register(nic_rank.alloc_host(64), Access.NONE)
    ours.qp.post_send(Op.READ, readonly, theirs.out.remote, wr_id=1)
    assert statuses(nic_rank, ours.send_cq, 1) == [(1, Status.LOC_PROT_ERR)]
    assert not readonly.buffer.array().any()


def test_a_send_too_long_for_its_receive_fails_at_both_ends(nic_rank):
    ours, theirs = connected(nic_rank)
    theirs.qp.post_recv(theirs.inbox[:10], wr_id=5)
    theirs.qp.post_recv(theirs.inbox[100:], wr_id=6)
    ours.qp.post_send(Op.SEND, ours.out[:11], wr_id=1)
    ((_, sent),) = statuses(nic_rank, ours.send_cq, 1)
    (_, received), flushed = statuses(nic_rank, theirs.receive_cq, 2)
    # InfiniBand's answer is the first. Soft-RoCE in Linux 6.1 blames the receive instead.
    answers = [(Status.REM_INV_REQ_ERR, Status.LOC_LEN_ERR)]
    if ours.nic.name.startswith("rxe"):
        answers.append((Status.REM_OP_ERR, Status.LOC_QP_OP_ERR))
    assert (sent, received) in answers
    assert flushed == (6, Status.WR_FLUSH_ERR)
    assert not theirs.arrived[10:].any()


def test_a_misaligned_atomic_is_an_invalid_request(nic_rank):
    ours, theirs = connected(nic_rank)
    try:
        ours.qp.post_send(Op.FETCH_ADD, ours.inbox[:8], theirs.inbox.remote[4:], wr_id=1, add=1)
    except musasim.NicError as error:
        # Soft-RoCE does not even send it.
        assert ours.nic.name.startswith("rxe") and "aligned" in str(error)
    else:
        assert statuses(nic_rank, ours.send_cq, 1) == [(1, Status.REM_INV_REQ_ERR)]
    assert not theirs.arrived.any()


@pytest.mark.parametrize("op", [Op.SEND, Op.WRITE_IMM])
def test_a_receiver_that_is_never_ready(nic_rank, op):
    ours, theirs = connected(nic_rank, replace(IMPATIENT, ack_timeout=18))
    for wr_id in (1, 2):
        ours.qp.post_send(op, ours.out[:8], theirs.inbox.remote, wr_id=wr_id)
    expected = [(1, Status.RNR_RETRY_EXC_ERR), (2, Status.WR_FLUSH_ERR)]
    assert statuses(nic_rank, ours.send_cq, 2) == expected


def test_by_default_a_send_waits_for_a_late_receiver(nic_rank):
    ours, theirs = connected(nic_rank)
    ours.qp.post_send(Op.SEND, ours.out[:8], wr_id=1)
    nic_rank.sleep(0.03)
    assert ours.send_cq.poll() == []
    theirs.qp.post_recv(theirs.inbox)
    assert statuses(nic_rank, ours.send_cq, 1) == [(1, Status.SUCCESS)]
    assert theirs.received()[0].nbytes == 8


@pytest.mark.parametrize("peer", ["closed", "unconnected"])
def test_retries_run_out_when_nobody_answers(nic_rank, peer):
    ours, theirs = End(nic_rank), End(nic_rank)
    ours.qp.connect(theirs.qp.address, IMPATIENT)
    if peer == "closed":
        theirs.qp.close()
    for wr_id in (1, 2):
        ours.qp.post_send(Op.WRITE, ours.out[:8], theirs.inbox.remote, wr_id=wr_id)
    expected = [(1, Status.RETRY_EXC_ERR), (2, Status.WR_FLUSH_ERR)]
    assert statuses(nic_rank, ours.send_cq, 2) == expected


@pytest.mark.parametrize("transport", [Transport.UC, Transport.UD])
def test_unreliable_sends_succeed_though_nobody_receives_them(nic_rank, transport):
    ours, theirs = connected(nic_rank, transport=transport)
    ours.qp.post_send(Op.SEND, ours.out[:8], wr_id=1)
    assert statuses(nic_rank, ours.send_cq, 1) == [(1, Status.SUCCESS)]
    nic_rank.sleep(0.02)
    theirs.qp.post_recv(theirs.inbox)
    nic_rank.sleep(0.02)
    assert theirs.receive_cq.poll() == []


def posts_until_refused(post):
    with pytest.raises(musasim.NicError, match="ENOMEM") as caught:
        for count in range(200):  # noqa: B007
            post()
    assert caught.value.errno == errno.ENOMEM
    return count


def test_full_queues_refuse_more(nic_rank):
    # Providers round a depth up, so only the least is promised.
    ours, theirs = connected(nic_rank, send_depth=7, receive_depth=7)
    assert posts_until_refused(lambda: ours.qp.post_recv(ours.inbox)) >= 7
    assert posts_until_refused(lambda: ours.qp.post_send(Op.SEND, ours.out[:8])) >= 7
    srq = ours.nic.shared_receive_queue(7)
    assert posts_until_refused(lambda: srq.post_recv(theirs.inbox)) >= 7


def test_an_overflowing_completion_queue_is_reported(nic_rank):
    theirs = End(nic_rank)
    cq = theirs.nic.completion_queue(3)
    qp = theirs.nic.queue_pair(cq, config=QpConfig())
    qp.connect(theirs.qp.address)
    theirs.qp.connect(qp.address)
    for _ in range(40):
        qp.post_send(Op.WRITE, theirs.out[:8], theirs.inbox.remote)
    nic_rank.sleep(0.1)
    with pytest.raises(musasim.NicError, match=r"overflow|overran"):
        cq.wait(40, timeout=0.1)
