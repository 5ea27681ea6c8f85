"""Each check trips on its mistake, at the guilty line, and leaves its corrected twin alone."""

import linecache
import re
import warnings

import numpy as np
import pytest

import musasim
from musasim import In, InOut, Kernel, Op, Out, Scalar

pytestmark = pytest.mark.filterwarnings("ignore::musasim.LeakWarning")
F32 = np.float32
SET = Kernel("set", [Out(F32), Scalar(np.int32)], "", lambda x, n: x.put(np.arange(n), 1))
COPY = Kernel("copy", [Out(F32), In(F32)], "", np.copyto)
ONE = {"grid": 1, "block": 32}


def ones(gpu):
    return gpu.upload(np.ones(16, F32))


def connect(rank, buffer):
    nic, peer = rank.nic(), 1 - rank.index
    region, qp = nic.register(buffer), nic.queue_pair(nic.completion_queue())
    qp.post_recv(region)
    rank.connect(qp, peer)
    return qp, region, rank.exchange(peer, region.remote)


def host_pointer_in_a_kernel(rank, wrong):
    gpu = rank.device()
    gpu.stream.launch(SET, gpu.alloc_pinned(64) if wrong else gpu.alloc(64), 16, **ONE)  # guilty


def twin_that_numpy_refuses(rank, wrong):
    gpu = rank.device()
    kernel = Kernel("half", [InOut(np.int32 if wrong else F32)], "", lambda x: np.divide(x, 2, x))
    gpu.stream.launch(kernel, ones(gpu), **ONE)  # guilty
    gpu.synchronize()


def twin_that_returns_its_result(rank, wrong):
    gpu = rank.device()
    kernel = Kernel("twice", [InOut(F32)], "", lambda x: np.add(x, x, None if wrong else x))
    gpu.stream.launch(kernel, ones(gpu), **ONE)  # guilty
    gpu.synchronize()


def device_pointer_on_the_host(rank, wrong):
    buffer = ones(rank.device())
    np.sum(np.asarray(buffer) if wrong else buffer.read(F32))  # guilty


def memory_of_another_gpu(rank, wrong):
    rank.devices[0].stream.launch(SET, rank.devices[wrong].alloc(64), 16, **ONE)  # guilty


def slice_past_the_end(rank, wrong):
    rank.device().alloc(64)[32 : 64 + wrong]  # guilty


def kernel_past_the_end(rank, wrong):
    gpu = rank.device()
    gpu.stream.launch(SET, gpu.alloc(64), 16 + wrong, **ONE)  # guilty
    gpu.synchronize()


def count_that_numpy_would_cut_short(rank, wrong):
    gpu = rank.device()
    kernel = Kernel("clear", [Out(F32), Scalar(np.int32)], "", lambda x, n: x[:n].fill(0))
    gpu.stream.launch(kernel, gpu.alloc(64), 16 + wrong, **ONE)  # guilty
    gpu.synchronize()


def kernel_writes_its_input(rank, wrong):
    gpu = rank.device()
    kernel = Kernel("clear", [In(F32) if wrong else InOut(F32)], "", lambda x: x.fill(0))
    gpu.stream.launch(kernel, ones(gpu), **ONE)  # guilty
    gpu.synchronize()


def view_of_freed_memory(rank, wrong):
    buffer = ones(rank.device())
    view = buffer[:32]
    if wrong:
        buffer.close()
    view.read()  # guilty


def mapping_of_freed_memory(rank, wrong):
    buffer = ones(rank.devices[0])
    handle = rank.exchange(1 - rank.index, buffer.ipc_handle())
    mapped = rank.devices[0].open_ipc(handle)
    rank.barrier()
    if wrong and rank.index == 0:
        buffer.close()
    rank.barrier()
    if rank.index:
        mapped.read()  # guilty
    rank.barrier()


def mapping_freed_under_a_kernel(rank, wrong):
    gpu = rank.device()
    buffer = gpu.alloc(1 << 20)
    mapped = gpu.open_ipc(rank.exchange(1 - rank.index, buffer.ipc_handle()))
    for _ in range(100 * rank.index):
        gpu.stream.fill(mapped)  # guilty
    if not wrong:
        gpu.synchronize()
    rank.barrier()
    buffer.close()


def half_written_memory(rank, wrong):
    gpu = rank.device()
    buffer = gpu.alloc(64)
    gpu.stream.fill(buffer[:32])
    gpu.stream.fill(buffer[36 if wrong else 32 :])
    gpu.stream.launch(COPY, gpu.alloc(64), buffer, **ONE)  # guilty


def unwritten_memory_carried_by_rdma(rank, wrong):
    gpu = rank.device()
    buffer = gpu.alloc(64) if wrong or rank.index else ones(gpu)
    qp, region, _ = connect(rank, buffer)
    if rank.index == 0:
        qp.post_send(Op.SEND, region)
    qp.send_cq.wait()
    if rank.index:
        buffer.read()  # guilty


def part_written_memory_carried_by_rdma(rank, wrong):
    gpu = rank.device()
    buffer = ones(gpu) if rank.index else gpu.alloc(80)
    if rank.index == 0:
        gpu.stream.fill(buffer[20:48])
        gpu.synchronize()
    qp, region, _ = connect(rank, buffer)
    if rank.index == 0:
        qp.post_send(Op.SEND, region[16:64])
    qp.send_cq.wait()
    if rank.index:
        buffer[48:].read()
        buffer[4 : 32 + wrong].read()  # guilty


def streams_with_no_event(rank, wrong):
    gpu = rank.device()
    first, second, data = gpu.create_stream(), gpu.create_stream(), ones(gpu)
    first.launch(SET, data, 16, **ONE)
    if not wrong:
        second.wait(first.record())
    # Time alone orders nothing.
    rank.sleep(1)
    second.launch(COPY, gpu.alloc(64), data, **ONE)  # guilty


def overwriting_what_a_stream_reads(rank, wrong):
    gpu = rank.device()
    other, data = gpu.create_stream(), ones(gpu)
    other.launch(COPY, gpu.alloc(32), data[:32], **ONE)
    gpu.stream.fill(data[28 if wrong else 32 :])  # guilty


def rdma_before_the_kernel_ends(rank, wrong):
    gpu = rank.device()
    qp, region, remote = connect(rank, ones(gpu))
    if rank.index == 0:
        gpu.stream.launch(SET, region.buffer, 16, **ONE)
        if not wrong:
            gpu.stream.synchronize()
        qp.post_send(Op.WRITE, region, remote)  # guilty
        qp.send_cq.wait()
    rank.barrier()


def kernel_before_the_completion(rank, wrong):
    gpu = rank.device()
    qp, region, remote = connect(rank, ones(gpu))
    if rank.index == 0:
        qp.post_send(Op.WRITE_IMM, region, remote)
    rank.sleep(1e-3)
    if not wrong or rank.index == 0:
        qp.send_cq.wait()
    gpu.stream.launch(COPY, gpu.alloc(64), region.buffer, **ONE)  # guilty


def kernel_during_a_pattern(rank, wrong):
    gpu = rank.device()
    qp, region, remote = connect(rank, ones(gpu))
    if rank.index == 0:
        lanes = [musasim.Lane(qp, region, remote)]
        qp.nic.stream(musasim.StreamPattern(op=Op.WRITE, size=64, lanes=lanes, iterations=10**6))
    rank.sleep(1e-3)
    if not wrong:
        rank.barrier()
    gpu.stream.launch(COPY, gpu.alloc(64), region.buffer, **ONE)  # guilty
    rank.barrier()


def send_buffer_reused_early(rank, wrong, size=64):
    qp, region, remote = connect(rank, rank.alloc_host(size))
    if rank.index == 0:
        qp.post_send(Op.WRITE, region, remote)  # guilty
        if not wrong:
            qp.send_cq.wait()
        region.buffer.array()[-1] = 1
    rank.barrier()


def large_send_buffer_reused_early(rank, wrong):
    send_buffer_reused_early(rank, wrong, 1 << 20)


def both_receive_first(rank, wrong):
    channel = rank.channel(1 - rank.index)
    if not wrong:
        channel.send(b"x")
    channel.recv(1)  # guilty


def polling_for_what_nobody_sends(rank, wrong):
    qp, region, _ = connect(rank, rank.alloc_host(64))
    if not wrong:
        qp.post_send(Op.SEND, region, signaled=False)
    while not qp.send_cq.poll():  # guilty
        pass
    rank.barrier()


MISTAKES = {
    host_pointer_in_a_kernel: "pointer mix-up",
    device_pointer_on_the_host: "pointer mix-up",
    memory_of_another_gpu: "wrong device",
    slice_past_the_end: "out of bounds",
    kernel_past_the_end: "out of bounds",
    count_that_numpy_would_cut_short: "out of bounds",
    kernel_writes_its_input: "undeclared write",
    twin_that_returns_its_result: "kernel failed",
    twin_that_numpy_refuses: "kernel failed",
    view_of_freed_memory: "use after free",
    mapping_of_freed_memory: "use after free",
    mapping_freed_under_a_kernel: "use after free",
    half_written_memory: "unwritten memory",
    unwritten_memory_carried_by_rdma: "unwritten memory",
    part_written_memory_carried_by_rdma: "unwritten memory",
    streams_with_no_event: "race",
    overwriting_what_a_stream_reads: "race",
    rdma_before_the_kernel_ends: "race",
    kernel_before_the_completion: "race",
    kernel_during_a_pattern: "race",
    send_buffer_reused_early: "send buffer changed",
    large_send_buffer_reused_early: "send buffer changed",
    both_receive_first: "deadlock",
    polling_for_what_nobody_sends: "deadlock",
}


def run(program, wrong, **options):
    musasim.run(lambda rank: program(rank, wrong), 2, sim="s5000", ranks_per_host=2, **options)


def blamed(message):
    file, number = re.search(r"(\S+\.py):(\d+)", str(message)).groups()
    return linecache.getline(file, int(number))


@pytest.mark.parametrize("program", MISTAKES)
@pytest.mark.parametrize("seed", [0, 1])
def test_a_mistake_is_blamed_on_its_line(program, seed):
    with pytest.raises(musasim.CheckError) as caught:
        run(program, True, seed=seed)
    assert caught.value.check == MISTAKES[program]
    assert "# guilty" in blamed(caught.value)


@pytest.mark.parametrize("program", MISTAKES)
@pytest.mark.parametrize("seed", [0, 1])
def test_its_mended_twin_passes(program, seed):
    assert run(program, False, seed=seed) is None


@pytest.mark.parametrize("program", [streams_with_no_event, send_buffer_reused_early])
def test_checks_can_be_switched_off(program):
    assert run(program, True, checks=False) is None


def test_unchecked_fresh_memory_is_poison():
    with musasim.open(sim="s5000", checks=False) as rank:
        assert np.isnan(rank.device().alloc(64).read(F32)).all()


def test_a_flag_in_host_memory_orders_the_data_before_it():
    def program(rank):
        gpu = rank.device()
        qp, data, remote = connect(rank, ones(gpu))
        flag = qp.nic.register(rank.alloc_host(1))
        remote_flag = rank.exchange(1 - rank.index, flag.remote)
        if rank.index == 0:
            flag.buffer.array()[0] = 1
            qp.post_send(Op.WRITE, data, remote, signaled=False)
            qp.post_send(Op.WRITE, flag, remote_flag)
            qp.send_cq.wait()
        while not flag.buffer.array()[0]:
            rank.sleep(1e-6)
        return data.buffer.read(F32).sum()

    assert musasim.run(program, 2, sim="s5000") == [16, 16]


def test_a_deadlock_says_what_each_rank_waits_for():
    def program(rank):
        if rank.index == 0:
            rank.nic().completion_queue().wait()
        if rank.index == 1:
            rank.channel(0).recv(4)

    with pytest.raises(musasim.DeadlockError) as caught:
        musasim.run(program, 3, sim="s5000")
    lines = str(caught.value).splitlines()
    assert "rank 0 waits for a completion queue of mlx5_0" in lines[1]
    assert "rank 1 waits for 4 bytes from rank 0" in lines[2]
    assert "recv(4)" in blamed(lines[2])
    assert "rank 2 has ended" in lines[3]


def test_a_deadlock_names_a_send_that_finds_no_receive():
    def program(rank):
        qp, region, _ = connect(rank, rank.alloc_host(64))
        if rank.index == 0:
            qp.post_send(Op.SEND, region)
            qp.post_send(Op.SEND_IMM, region)
            qp.send_cq.wait(2)
        rank.barrier()

    with pytest.raises(musasim.DeadlockError, match="0's SEND_IMM waits for rank 1 to post a rec"):
        musasim.run(program, 2, sim="s5000")


def test_a_race_tells_streams_apart_after_one_has_closed():
    with musasim.open(sim="s5000") as rank:
        gpu = rank.device()
        buffer, first, second = gpu.alloc(64), gpu.create_stream(), gpu.create_stream()
        first.close()
        second.fill(buffer)
        with pytest.raises(musasim.CheckError, match=r"stream 2 .* stream 1 "):
            gpu.create_stream().fill(buffer)


def test_a_leak_names_its_allocation():
    with pytest.warns(musasim.LeakWarning) as caught, musasim.open(sim="s5000") as rank:
        rank.device().alloc(100).close()
        rank.device().alloc(300)  # guilty
    assert len(caught) == 1
    assert "300 bytes" in str(caught[0].message)
    assert "# guilty" in blamed(caught[0].message)


def test_freed_memory_is_no_leak():
    with warnings.catch_warnings(record=True) as caught, musasim.open(sim="s5000") as rank:
        warnings.simplefilter("always")
        with rank.device().alloc(100), rank.device().alloc_pinned(100):
            pass
    assert not caught


def test_a_buffer_shorter_than_a_count_is_an_ordinary_array():
    def twin(total, values, n):
        total += values[:n].sum()
        total[:4] *= 2
        assert np.isscalar(total.max()) and type(total + 1) is np.ndarray

    kernel = Kernel("add", [InOut(F32), In(F32), Scalar(np.int32)], "", twin)
    with musasim.open(sim="s5000") as rank:
        gpu = rank.device()
        total = gpu.upload(np.ones(1, F32))
        gpu.stream.launch(kernel, total, ones(gpu), 16, **ONE)
        assert total.read(F32) == [34]


@pytest.mark.parametrize(
    ("twin", "n"), [(lambda x, n, tile: x[0:tile].fill(1), 9), (lambda x, n, k: x[:k].fill(1), 16)]
)
def test_a_tile_or_a_bound_past_the_end_is_no_overrun(twin, n):
    kernel = Kernel("set", [Out(F32), Scalar(np.int32), Scalar(np.int32)], "", twin)
    with musasim.open(sim="s5000") as rank:
        buffer = rank.device().alloc(64)
        rank.device().stream.launch(kernel, buffer, n, 256, **ONE)
        assert buffer.read(F32).all()
