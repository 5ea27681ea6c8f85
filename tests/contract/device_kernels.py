"""The kernels of the device tests. They share a source, so that one compilation serves them all."""

import numpy as np

from musasim import Cost, In, InOut, Kernel, Out, Scalar

SOURCE = """
extern "C" __global__ void axpy(float a, const float* x, float* y, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] += a * x[i];
}

extern "C" __global__ void churn(unsigned* value, int rounds) {
    unsigned x = *value;
    for (int i = 0; i < rounds; ++i) x = x * 1664525u + 1u;
    *value = x;
}

struct Record { char tag; double weight; short counts[3]; };

extern "C" __global__ void echo(signed char a, double b, unsigned short c, Record record,
                                long long d, const int* maybe, float e, double* out) {
    out[0] = a; out[1] = b; out[2] = c; out[3] = record.tag; out[4] = record.weight;
    out[5] = record.counts[2]; out[6] = d; out[7] = maybe ? *maybe : -1; out[8] = e;
}

extern "C" __global__ void coordinates(int* out) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    int* mine = out + 6 * (block * blockDim.x * blockDim.y * blockDim.z + thread);
    mine[0] = blockIdx.z; mine[1] = blockIdx.y; mine[2] = blockIdx.x;
    mine[3] = threadIdx.z; mine[4] = threadIdx.y; mine[5] = threadIdx.x;
}

extern "C" __global__ void reverse(int* values, int count) {
    extern __shared__ int staged[];
    for (int i = threadIdx.x; i < count; i += blockDim.x) staged[i] = values[i];
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) values[i] = staged[count - 1 - i];
}

extern "C" __global__ void nothing() {}
"""
RECORD = np.dtype([("tag", "i1"), ("weight", "f8"), ("counts", "i2", 3)], align=True)
GRID, BLOCK = (2, 3, 4), (5, 2, 3)
ROUNDS = 2_000_000


def churned(value, rounds=ROUNDS):
    """The closed form of `churn`'s loop."""
    factor = 1664525
    power = pow(factor, int(rounds), (factor - 1) << 32)
    return (power * int(value) + (power - 1) // (factor - 1)) % 2**32


def _axpy(a, x, y, count):
    y[:count] += a * x[:count]


def _churn(value, rounds):
    value[0] = churned(value[0], rounds)


def _echo(a, b, c, record, d, maybe, e, out):
    pointee = -1 if maybe is None else maybe[0]
    out[:] = a, b, c, record["tag"], record["weight"], record["counts"][2], d, pointee, e


def _coordinates(out):
    out[:] = np.ravel(list(np.ndindex(*GRID[::-1], *BLOCK[::-1])))


def _reverse(values, count):
    values[:count] = values[:count][::-1]


AXPY = Kernel("axpy", [Scalar("f4"), In("f4"), InOut("f4"), Scalar("i4")], SOURCE, _axpy)
CHURN = Kernel(
    "churn",
    [InOut("u4"), Scalar("i4")],
    SOURCE,
    _churn,
    lambda value, rounds: Cost(bytes=8, operations=50_000 * int(rounds)),
)
"""Takes milliseconds, so that work which should wait for it has time to overtake it."""
ECHO = Kernel(
    "echo",
    [*map(Scalar, ("i1", "f8", "u2", RECORD, "i8")), In("i4"), Scalar("f4"), Out("f8")],
    SOURCE,
    _echo,
)
COORDINATES = Kernel("coordinates", [Out("i4")], SOURCE, _coordinates)
REVERSE = Kernel("reverse", [InOut("i4"), Scalar("i4")], SOURCE, _reverse)
NOTHING = Kernel("nothing", [], SOURCE, lambda: None)


def churn(stream, value, rounds=ROUNDS):
    stream.launch(CHURN, value, rounds, grid=1, block=1)


def random_bytes(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count, np.uint8)
