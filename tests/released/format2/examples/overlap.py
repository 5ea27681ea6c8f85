"""How much of an all-reduce hides behind GEMMs, as in a data-parallel backward pass.

    MUSASIM_SIM=s5000 python examples/overlap.py

Each layer's gradients are reduced on a second stream while the next layer computes.
"""

import numpy as np

import musasim
from musasim import Cost, Kernel, Out

LAYERS, TOKENS, WIDTH = 8, 2048, 8192
# It stands for the GEMM that makes a layer's gradients. Only its cost matters here.
BACKWARD = Kernel(
    "backward",
    [Out(np.float16)],
    source="",
    twin=lambda gradients: gradients.fill(1),
    cost=Cost(
        bytes=2 * WIDTH * (2 * TOKENS + WIDTH),
        operations=2 * TOKENS * WIDTH**2,
        precision="float16",
        matrix=True,
    ),
)


def program(rank: musasim.Rank) -> dict[str, float]:
    device, nbytes, seconds = rank.device(), 2 * WIDTH**2, {}
    with rank.communicator(device) as comm, device.alloc(LAYERS * nbytes) as weights:
        compute = device.stream
        for name, stream in (("one stream", compute), ("two streams", device.create_stream())):
            rank.barrier()
            start = rank.now()
            for layer in range(LAYERS):
                gradients = weights[layer * nbytes : (layer + 1) * nbytes]
                compute.launch(BACKWARD, gradients, grid=1, block=1)
                stream.wait(compute.record())
                comm.all_reduce(gradients, gradients, np.float16, "avg", stream=stream)
            device.synchronize()
            seconds[name] = rank.now() - start
    return seconds


if __name__ == "__main__":
    times = musasim.run(program, ranks=16, ranks_per_host=8, timing_only=True)[0]
    for name, seconds in times.items():
        print(f"{name}: {seconds * 1e3:.1f} ms (simulated)")
