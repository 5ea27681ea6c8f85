"""PyTorch on the `musa` device. These need `pip install 'musasim[torch]'`."""

import copy

import pytest

torch = pytest.importorskip("torch")


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))


def train(model, device):
    model, batch = model.to(device), torch.linspace(-1, 1, 128).view(8, 16).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def test_the_port_gives_the_cpus_loss(musa):
    model = network()
    # A card's float32 GEMMs round to TF32.
    assert train(copy.deepcopy(model), musa) == pytest.approx(train(model, "cpu"), rel=1e-2)


def test_a_step_stays_small(musa):
    torch.musa.reset_peak_memory_stats()
    train(network(), musa)
    assert 0 < torch.musa.max_memory_allocated() < 128 * 2**20


def test_a_batch_left_on_the_host_is_caught(musa):
    with pytest.raises(RuntimeError, match="same device"):
        network().to(musa)(torch.ones(16))
