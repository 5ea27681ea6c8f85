"""A user's small project: scale a vector on the GPU, and hand it to a peer's GPU."""

import numpy as np
from numpy.typing import NDArray

import musasim
from musasim import InOut, Kernel, Op, Scalar

BLOCK = 256
SCALE = Kernel(
    "scale",
    [InOut(np.float32), Scalar(np.float32), Scalar(np.int32)],
    """
    extern "C" __global__ void scale(float* x, float factor, int n) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) x[i] *= factor;
    }
    """,
    twin=lambda x, factor, n: np.multiply(x[:n], factor, out=x[:n]),
)


def scale(buffer: musasim.DeviceBuffer, factor: float) -> None:
    count = buffer.nbytes // 4
    buffer.device.stream.launch(SCALE, buffer, factor, count, grid=-(-count // BLOCK), block=BLOCK)


def register(nic: musasim.Nic, buffer: musasim.DeviceBuffer) -> musasim.Region:
    try:
        with buffer.export_dmabuf() as dmabuf:
            return nic.register(dmabuf)
    except musasim.UnsupportedError:
        return nic.register(buffer)


def hand_over(rank: musasim.Rank, values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Rank 0 doubles `values` and sends them to rank 1. Each returns what its GPU then holds."""
    gpu = rank.device()
    nic = rank.nic(near=gpu)
    with gpu.alloc(values.nbytes) as buffer, nic.completion_queue() as cq:
        region, qp = register(nic, buffer), nic.queue_pair(cq)
        if rank.index == 1:
            qp.post_recv(region)
        rank.connect(qp, 1 - rank.index)
        if rank.index == 0:
            buffer.write(values)
            scale(buffer, 2)
            gpu.stream.synchronize()  # Without this line, the simulator reports a race.
            qp.post_send(Op.SEND, region)
        cq.wait()
        rank.barrier()
        return buffer.read(np.float32)
