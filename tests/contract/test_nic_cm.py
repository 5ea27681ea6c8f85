"""Connections by address, through rdma_cm."""

import numpy as np
import pytest

import musasim
from musasim import Op, Transport
from musasim.interface.verbs import GRH_BYTES
from tests.contract.rdma import SIZE, TIMEOUT, End, noise

pytestmark = pytest.mark.filterwarnings("ignore::musasim.LeakWarning")
PORT = 18599


def rdma_address(rank):
    gid = rank.nics[0].port().best_gid()
    return str(gid.address.ipv4_mapped) if gid else rank.host


def meet(rank, transport=Transport.RC, count=1):
    """Rank 0 listens and rank 1 calls. The listener is closed before the ends are used."""
    if rank.index == 0:
        listener = rank.cm_listen(PORT, transport=transport)
    host = rank.all_gather(rdma_address(rank))[0]
    ends = []
    for _ in range(count):
        if rank.index == 0:
            via = listener.request(timeout=TIMEOUT)
        else:
            via = rank.cm_resolve(host, PORT, tos=32, transport=transport, timeout=TIMEOUT)
        end = End(rank, rank.index, via=via, transport=transport)
        end.qp.post_recv(end.inbox)
        via.establish(timeout=TIMEOUT)
        ends.append(end)
    if rank.index == 0:
        listener.close()
    rank.barrier()
    return ends


def test_connections_carry_every_kind_of_request_and_the_port_can_be_used_again(nic):
    def program(rank):
        peer = 1 - rank.index
        for end in meet(rank) + meet(rank, count=2):
            number, remote = rank.exchange(peer, (end.qp.address.number, end.out.remote))
            assert end.qp.peer.number == number
            end.qp.post_send(Op.SEND, end.out[:100])
            end.received()
            end.qp.post_send(Op.READ, end.inbox[100:], remote[100:])
            end.sent(2)
            assert np.array_equal(end.arrived, noise(SIZE, peer))
        rank.barrier()

    musasim.run(program, 2, **nic)


def test_datagrams_reach_the_listener_which_can_answer_once_it_knows_the_caller(nic):
    def program(rank):
        (end,) = meet(rank, Transport.UD)
        address = rank.exchange(1 - rank.index, end.qp.address)
        if end.qp.peer is None:
            end.qp.connect(address)
        end.qp.post_send(Op.SEND, end.out[:64])
        end.received()
        rank.barrier()
        return end.arrived[GRH_BYTES:][:64].tolist()

    assert musasim.run(program, 2, **nic) == [noise(SIZE, peer)[:64].tolist() for peer in (1, 0)]


def test_calling_a_port_where_nobody_listens(nic_rank):
    via = nic_rank.cm_resolve(rdma_address(nic_rank), PORT, timeout=TIMEOUT)
    with pytest.raises(musasim.UsageError, match="via"):
        via.establish()
    End(nic_rank, via=via)
    with pytest.raises(musasim.ChannelError, match=r"(?i)nobody listens"):
        via.establish(timeout=TIMEOUT)


def test_a_listener_holds_its_port_and_has_a_deadline(nic_rank):
    with nic_rank.cm_listen(PORT) as listener:
        with pytest.raises(musasim.ChannelError, match=str(PORT)):
            nic_rank.cm_listen(PORT)
        with pytest.raises(musasim.DeadlineError):
            listener.request(timeout=0.02)
    nic_rank.cm_listen(PORT).close()
