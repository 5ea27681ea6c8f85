"""One end of an RDMA connection, with memory to send from and to receive into."""

import numpy as np

from musasim import Access, Lane, QpConfig

SIZE = 16384
TIMEOUT = 30


def noise(nbytes, seed):
    return np.random.default_rng(seed).integers(1, 256, nbytes, dtype=np.uint8)


class End:
    """`out` holds noise, and `inbox` zeros."""

    def __init__(
        self,
        rank,
        seed=0,
        *,
        like=None,
        access=Access.ALL,
        events=False,
        srq=None,
        via=None,
        **config,
    ):
        self.nic = nic = via.nic if via else rank.nic(rank.nics[0].name)
        self.send_cq = like.send_cq if like else nic.completion_queue(events=events)
        self.receive_cq = like.receive_cq if like else nic.completion_queue(4096, events=events)
        self.qp = nic.queue_pair(
            self.send_cq, self.receive_cq, QpConfig(**config), srq=srq, via=via
        )
        self.content = noise(SIZE, seed)
        self.out = nic.register(rank.alloc_host(SIZE), access)
        self.out.buffer.array()[:] = self.content
        self.inbox = nic.register(rank.alloc_host(SIZE), access)

    @property
    def arrived(self):
        return self.inbox.buffer.array()

    def lane(self, remote=None):
        return Lane(self.qp, self.out, remote, self.inbox)

    def sent(self, count=1):
        return self.send_cq.wait(count, timeout=TIMEOUT)

    def received(self, count=1):
        return self.receive_cq.wait(count, timeout=TIMEOUT)


def connected(rank, path=None, *, theirs=None, **options):
    """Two ends in one rank. `theirs` holds options for the second alone."""
    ours, other = End(rank, 1, **options), End(rank, 2, **(options | (theirs or {})))
    ours.qp.connect(other.qp.address, path)
    other.qp.connect(ours.qp.address, path)
    return ours, other


def facing(rank, seed=0, path=None, **options):
    """This rank's end of a connection between two, with the peer's `inbox`."""
    end = End(rank, 100 * rank.index + seed, **options)
    peer = 1 - rank.index
    rank.connect(end.qp, peer, path)
    end.their_inbox = rank.exchange(peer, end.inbox.remote)
    end.their_content = noise(SIZE, 100 * peer + seed)
    return end


def statuses(rank, cq, count):
    """The next completions' ids and statuses, failed ones too."""
    found, end = [], rank.now() + TIMEOUT
    while len(found) < count and rank.now() < end:
        found += cq.poll()
        rank.sleep(1e-3)
    return [(completion.wr_id, completion.status) for completion in found]
