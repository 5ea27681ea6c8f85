"""RDMA to and from GPU memory, by both routes."""

import numpy as np
import pytest

import musasim
from musasim import Lane, Op, PingPongPattern, StreamPattern
from tests.contract.rdma import connected, noise

pytestmark = pytest.mark.filterwarnings("ignore::musasim.LeakWarning")


@pytest.fixture
def rank(gpu_and_nic):
    with musasim.open(**gpu_and_nic) as rank:
        yield rank


@pytest.fixture(params=["peer memory", "dma-buf"])
def register(request):
    def by_dmabuf(nic, buffer):
        with buffer.export_dmabuf() as dmabuf:
            return nic.register(dmabuf)

    return by_dmabuf if request.param == "dma-buf" else lambda nic, buffer: nic.register(buffer)


def test_every_operation_reaches_a_view_of_gpu_memory(rank, register):
    ours, theirs = connected(rank)
    expected = np.zeros(20000, np.uint8)
    whole = rank.device(0).upload(expected)
    region = register(theirs.nic, whole[5000:15000])
    theirs.qp.post_recv(region[8000:])
    ours.qp.post_send(Op.WRITE, ours.out[:7408], region.remote[8:])
    ours.qp.post_send(Op.SEND, ours.out[:30])
    ours.qp.post_send(Op.FETCH_ADD, ours.inbox[:8], region.remote, add=5)
    ours.qp.post_send(Op.READ, ours.inbox[8:108], region.remote[8:])
    ours.sent(4)
    theirs.received()
    expected[5000] = 5
    expected[5008:12416] = ours.content[:7408]
    expected[13000:13030] = ours.content[:30]
    assert np.array_equal(whole.read(), expected)
    assert np.array_equal(ours.arrived[8:108], ours.content[:100])


def test_a_stream_goes_from_one_gpu_to_another(rank, register):
    ours, theirs = connected(rank)
    content = noise(8192, 3)
    source = register(ours.nic, rank.devices[0].upload(content))
    target = register(theirs.nic, rank.devices[-1].alloc(8192))
    lanes = [Lane(ours.qp, source, target.remote)]
    ours.nic.stream(
        StreamPattern(op=Op.WRITE, size=1024, lanes=lanes, iterations=20, slots=8, stride=1024)
    )
    assert np.array_equal(target.buffer.read(), content)
    target.buffer.close()
    assert target.closed


def test_the_cpu_is_kept_off_gpu_memory(rank, register):
    ours, theirs = connected(rank, max_inline=64)
    region = register(ours.nic, rank.device(0).upload(noise(64, 4)))
    with pytest.raises(musasim.CheckError, match="inline"):
        ours.qp.post_send(Op.WRITE, region, theirs.inbox.remote, inline=True)
    lane = Lane(ours.qp, region, theirs.inbox.remote, region)
    with pytest.raises(musasim.CheckError, match="WRITE_IMM"):
        ours.nic.ping_pong(PingPongPattern(op=Op.WRITE, size=2, lane=lane, iterations=5))
