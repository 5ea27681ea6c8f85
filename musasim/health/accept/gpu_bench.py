"""One host's GPUs under load together: their rates, their results, and why they slow down."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from musasim.health.accept import kernels
from musasim.health.accept.kernels import MODULUS, THREADS, multiplier
from musasim.health.counters import Readings
from musasim.interface.device import Device
from musasim.interface.errors import MusasimError
from musasim.interface.memory import DeviceBuffer
from musasim.interface.rank import Rank

UNITS = {"arithmetic": "Top/s", "memory": "GB/s", "GEMM": "TFLOP/s", "peer copy": "GB/s"}
_BLOCKS_PER_MULTIPROCESSOR = 8


class Sizes(NamedTuple):
    steps: int = 1 << 16
    memory: int = 1 << 32
    """Bytes, and at most a quarter of the GPU's."""
    side: int = 8192
    copy: int = 1 << 28
    all_reduce: int = 1 << 26
    launches: int = 20


def sizes_for(rank: Rank) -> Sizes:
    """The full loads, less whatever its GPUs would leave to the CPU."""
    with suppress(MusasimError):
        device = rank.device()
        if device.kernels_run_on_cpu:
            return Sizes(
                steps=16, memory=1 << 18, side=64, copy=1 << 16, all_reduce=1 << 18, launches=2
            )
        if device.memory_is_on_host:
            return Sizes(copy=1 << 18, all_reduce=1 << 18, launches=2)
    return Sizes()


class _Work(NamedTuple):
    launch: Callable[[int], int]
    """Queues one launch, given its number, and returns what it adds to the checksum."""
    amount: float
    """For each launch, in its unit times seconds."""
    finish: Callable[[], int] = lambda: 0


@dataclass
class GpuReading:
    name: str
    rates: dict[str, float] = field(default_factory=dict)
    wrong: list[str] = field(default_factory=list)
    throttling: list[str] | None = None
    error: str = ""

    def take_worst(self, other: GpuReading) -> None:
        for name, rate in other.rates.items():
            self.rates[name] = min(rate, self.rates.get(name, rate))
        self.wrong, self.error = sorted({*self.wrong, *other.wrong}), self.error or other.error
        if other.throttling:
            self.throttling = sorted({*(self.throttling or ()), *other.throttling})


def gpu_counters(rank: Rank) -> Readings:
    readings = {}
    for device in rank.devices:
        with suppress(MusasimError):  # A GPU that is lost fails its benchmarks.
            readings[str(device.ordinal)] = device.counters()
    return readings


def bench_gpus(rank: Rank, sizes: Sizes) -> list[GpuReading]:
    """Each load is queued on all the GPUs before any is awaited, so the host draws full power."""
    readings = {device: GpuReading(device.properties.name) for device in rank.devices}
    for name, prepare in (("arithmetic", _arithmetic), ("memory", _memory), ("GEMM", _gemm)):
        with ExitStack() as stack:
            ends = {}
            for device, reading in readings.items():
                with _noting(reading):
                    if not reading.error:
                        ends[device] = _start(device, name, prepare, sizes, stack, reading)
            for device, end in ends.items():
                with _noting(readings[device]):
                    end()
    devices = list(readings)
    for source, target in zip(devices, [*devices[1:], devices[0]], strict=True):
        if source is not target and not (readings[source].error or readings[target].error):
            with _noting(readings[source]):
                _peer_copy(source, target, sizes.copy, readings[source])
    return list(readings.values())


def soak_gpus(rank: Rank, sizes: Sizes, seconds: float, rests: bool) -> list[GpuReading]:
    """The worst of many passes. With `rests` there is one, which is enough for a rehearsal."""
    end = rank.now() + seconds
    worst = bench_gpus(rank, sizes)
    if rests:
        rank.sleep(max(end - rank.now(), 0))
    while not rests and rank.now() < end and not all(reading.error for reading in worst):
        for old, new in zip(worst, bench_gpus(rank, sizes), strict=True):
            old.take_worst(new)
    return worst


@contextmanager
def _noting(reading: GpuReading) -> Iterator[None]:
    try:
        yield
    except MusasimError as error:
        reading.error = reading.error or str(error)


def _start(
    device: Device,
    name: str,
    prepare: Callable[..., _Work | None],
    sizes: Sizes,
    stack: ExitStack,
    reading: GpuReading,
) -> Callable[[], None]:
    """Queue a load, and return the function that waits for it and fills in the reading."""
    stream = device.stream

    def own(resource: Any) -> Any:
        stack.callback(_noting(reading)(resource.close))
        return resource

    sums = own(device.upload(np.zeros(THREADS, np.uint32)))
    work = prepare(device, sizes, sums, lambda nbytes: own(device.alloc(nbytes)))
    if work is None:
        return lambda: None
    expected = work.launch(0)  # It compiles, and raises the clocks.
    start = own(stream.record())
    expected += sum(work.launch(1 + number) for number in range(sizes.launches))
    stop = own(stream.record())
    expected += work.finish()

    def look() -> None:
        if (reasons := device.throttling()) is not None:
            reading.throttling = sorted({*(reading.throttling or ()), *reasons})

    def end() -> None:
        look()
        reading.rates[name] = work.amount * sizes.launches / max(stop.seconds_since(start), 1e-9)
        look()
        if int(sums.read(np.uint32).sum(dtype=np.uint64)) % MODULUS != expected % MODULUS:
            reading.wrong.append(name)

    return end


def _grid(device: Device) -> dict[str, int]:
    return {"grid": device.properties.processors * _BLOCKS_PER_MULTIPROCESSOR, "block": THREADS}


def _arithmetic(device: Device, sizes: Sizes, sums: DeviceBuffer, _: object) -> _Work:
    grid = _grid(device)
    count = grid["grid"] * THREADS

    def launch(number: int) -> int:
        arguments = count, sizes.steps, multiplier(number)
        device.stream.launch(kernels.ARITHMETIC, sums, *arguments, **grid)
        return kernels.arithmetic_sum(*arguments)

    return _Work(launch, 2 * count * sizes.steps / 1e12)


def _memory(
    device: Device, sizes: Sizes, sums: DeviceBuffer, alloc: Callable[[int], DeviceBuffer]
) -> _Work:
    count = min(sizes.memory, device.properties.memory // 4) // 4
    memory = alloc(4 * count)

    def launch(number: int) -> int:
        arguments = count, multiplier(number)
        device.stream.launch(kernels.WRITE_AND_READ, sums, memory, *arguments, **_grid(device))
        return kernels.memory_sum(*arguments)

    return _Work(launch, 2 * memory.nbytes / 1e9)


def _gemm(
    device: Device, sizes: Sizes, sums: DeviceBuffer, alloc: Callable[[int], DeviceBuffer]
) -> _Work | None:
    side, blas, stream = sizes.side, device.blas, device.stream
    if blas is None or not blas.supports(kernels.gemm_of(side)):
        return None
    table, matrix, out = (alloc(2 * count) for count in (kernels.PERIOD, side**2, side**2))
    workspace = alloc(max(blas.workspace, 1))
    table.write(kernels.gemm_table())
    stream.launch(kernels.REPEAT, matrix, table, side**2, **_grid(device))

    def launch(_: int) -> int:
        stream.launch(kernels.square(side), matrix, matrix, out, workspace, grid=1, block=1)
        return 0

    def finish() -> int:
        stream.launch(kernels.ADD_HALVES, sums, out, side, **_grid(device))
        return kernels.gemm_sum(side)

    return _Work(launch, 2 * side**3 / 1e12, finish)


def _peer_copy(source: Device, target: Device, nbytes: int, reading: GpuReading) -> None:
    stream, word = source.stream, np.uint32(multiplier(source.ordinal))
    with source.alloc(nbytes) as here, target.alloc(nbytes) as there, ExitStack() as stack:
        stream.fill(here, word)
        marks = []
        for _ in range(4):
            stream.copy(there, here)
            marks.append(stack.enter_context(stream.record()))
        seconds = min(marks[at + 1].seconds_since(marks[at]) for at in range(3))
        reading.rates["peer copy"] = nbytes / 1e9 / max(seconds, 1e-9)
        if (there.read(np.uint32) != word).any():
            reading.wrong.append("peer copy")
