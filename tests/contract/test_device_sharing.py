"""Handing device memory to another process, or to a NIC."""

import mmap
from pathlib import Path

import numpy as np
import pytest

import musasim
from tests.contract.device_kernels import churn, churned


def open_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


@pytest.fixture
def exporter(device):
    if not device.properties.dmabuf:
        with pytest.raises(musasim.UnsupportedError, match=r"(?i)dma-buf"):
            device.alloc(65536).export_dmabuf()
        pytest.skip("this GPU's driver has no dma-buf")
    return device


@pytest.mark.parametrize(
    ("size", "start", "stop"),
    [(65536, 0, 65536), (65536, 5000, 12408), (7408, 0, 7408), (100, 8, 16)],
)
def test_a_dma_buf_covers_the_pages_under_a_view(exporter, size, start, stop):
    with exporter.alloc(300):  # So that a driver which packs allocations leaves a page's edge.
        view = exporter.alloc(size)[start:stop]
        with view.export_dmabuf() as dmabuf:
            assert dmabuf.buffer is view
            assert dmabuf.offset == view.address % mmap.PAGESIZE
        assert dmabuf.closed
        assert not view.closed


def test_a_dma_buf_closes_with_its_memory_and_leaks_no_descriptor(exporter):
    exporter.alloc(65536).export_dmabuf().close()
    buffer = exporter.alloc(65536)
    before = open_descriptors()
    dmabufs = [buffer.export_dmabuf() for _ in range(8)]
    buffer.close()
    assert all(dmabuf.closed for dmabuf in dmabufs)
    assert open_descriptors() <= before


def test_pcie_mapping_is_granted_or_clearly_refused(exporter):
    buffer = exporter.alloc(65536)
    try:
        dmabuf = buffer.export_dmabuf(pcie_mapping=True)
    except musasim.UnsupportedError as error:
        assert "PCIe mapping" in str(error)
        dmabuf = buffer.export_dmabuf()
    assert dmabuf.offset == buffer.address % mmap.PAGESIZE


def test_another_rank_reads_and_writes_through_an_ipc_handle(gpu):
    def program(rank):
        device, channel = rank.device(0), rank.channel(1 - rank.index)
        if rank.index == 0:
            with device.alloc(300), device.upload(np.uint32([1, 2, 3, 4])) as buffer:
                channel.send_value(buffer[4:12].ipc_handle())
                rank.barrier()
                return buffer.read(np.uint32).tolist()
        with device.open_ipc(channel.recv_value()) as mapped:
            seen = mapped.read(np.uint32).tolist()
            churn(device.stream, mapped[4:])
        rank.barrier()
        return seen

    assert musasim.run(program, ranks=2, **gpu) == [[1, 2, churned(3), 4], [2, 3]]


def test_an_ipc_handle_reaches_a_rank_on_another_gpu(gpu):
    with musasim.open(**gpu) as rank:
        if len(rank.devices) < 2:
            pytest.skip("this needs two GPUs")

    def program(rank):
        device = rank.device(rank.index)
        with device.upload(np.uint32([rank.index, 0])) as mine:
            with device.open_ipc(rank.exchange(1 - rank.index, mine.ipc_handle())) as theirs:
                device.stream.copy(theirs[4:], mine[:4])
            rank.barrier()
            return mine.read(np.uint32).tolist()

    assert musasim.run(program, ranks=2, **gpu) == [[0, 1], [1, 0]]


def test_a_made_up_ipc_handle_is_refused(device):
    with pytest.raises(musasim.UsageError, match="IPC handle"):
        device.open_ipc(musasim.IpcHandle(b"nonsense", 0, 16))
