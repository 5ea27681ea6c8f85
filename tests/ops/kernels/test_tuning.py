"""The tuner, on a simulated GPU that is told that its times are real."""

import itertools
import json
from dataclasses import dataclass

import numpy as np
import pytest

import musasim
from musasim import CompileError, Cost, In, Kernel, Out, UnsupportedError, ops
from musasim.ops.context import EagerContext
from musasim.ops.kernels.layout import View
from musasim.ops.kernels.tuning import tuner
from musasim.ops.kernels.tuning.history import Outline, Tuned, nearest
from musasim.ops.kernels.tuning.tuner import Candidate, choose
from tests.ops.onnx_builder import Builder


@dataclass(frozen=True)
class Doubling:
    x: View
    out: View
    operations: int = 10**9


def doubled(x, out):
    out[:] = 2 * x


def one_short(x, out):
    out[:-1] = 2 * x[:-1]


def one_nan(x, out):
    doubled(x, out)
    out[7] = np.nan


def candidate(name, megabytes, twin=doubled, plain=False, launches=1):
    kernel = Kernel(name, [In("f4"), Out("f4")], "", twin, Cost(bytes=megabytes << 20))

    def queue(ctx, problem):
        for _ in range(launches):
            ctx.launch(kernel, problem.x.tensor, problem.out.tensor, grid=1, block=1)

    return Candidate(name, queue, plain)


SLOW, FAST = candidate("slow", 90, plain=True), candidate("fast", 30)


@pytest.fixture
def ctx(simulated, tmp_path, monkeypatch):
    monkeypatch.setenv("MUSASIM_CACHE", str(tmp_path))
    device = simulated.device()
    device.times_are_real = True
    with EagerContext(device) as context:
        yield context


def doubling(ctx, size=1000, **fields):
    return Doubling(*(View.of(ctx.constant(np.ones(size, "f4"))) for _ in range(2)), **fields)


def choices_file(folder):
    (path,) = (folder / "tuning").iterdir()
    return path


def refuse_to_compile(device, name, monkeypatch):
    def load(*kernels):
        if any(kernel.name == name for kernel in kernels):
            raise CompileError("no such fragment")

    monkeypatch.setattr(device, "load", load)


def test_the_fastest_wins_and_the_callers_tensors_are_left_alone(ctx):
    problem = doubling(ctx)
    assert choose(ctx, problem, [SLOW, candidate("middling", 60), FAST]) is FAST
    assert (problem.out.tensor.numpy() == 1).all()


@pytest.mark.parametrize("twin", [one_short, one_nan, lambda x, out: doubled(x[::-1], out)])
def test_a_wrong_answer_loses_however_fast(ctx, twin):
    assert choose(ctx, doubling(ctx), [candidate("wrong", 1, twin), SLOW, FAST]) is FAST


@pytest.mark.parametrize("timed", [True, False])
def test_a_candidate_that_does_not_compile_is_dropped(ctx, monkeypatch, timed):
    ctx.device.times_are_real = timed
    refuse_to_compile(ctx.device, "broken", monkeypatch)
    assert choose(ctx, doubling(ctx), [candidate("broken", 1), FAST, SLOW]) is FAST


def test_a_slow_host_does_not_count_against_a_way_of_several_launches(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSASIM_CACHE", str(tmp_path))
    host = {"gpu.launch_time": "40 us", "gpu.graph_launch_time": "40 us"}
    whole, parts = candidate("whole", 40, plain=True), candidate("parts", 1, launches=4)
    with musasim.open(sim="s5000", overrides=host) as rank, EagerContext(rank.device()) as ctx:
        ctx.device.times_are_real = True
        measured = tuner.measure(ctx.device, doubling(ctx), [whole, parts])
        each = [ctx.device.estimate(Cost(bytes=size << 20)).seconds for size in (40, 1)]
    assert measured == pytest.approx({"whole": each[0], "parts": 4 * each[1]}, rel=0.02)


@pytest.mark.parametrize("busy", [range(2), range(1, 4), range(2, 6)])
def test_a_spell_of_other_work_on_the_card_does_not_decide(ctx, monkeypatch, busy):
    turns, time = itertools.count(), tuner.Trials.time

    def disturbed(trials, run, best):
        return time(trials, run, best) + (next(turns) in busy and run.kernels[0].name == "fast")

    monkeypatch.setattr(tuner.Trials, "time", disturbed)
    assert choose(ctx, doubling(ctx), [SLOW, FAST]) is FAST


def test_timing_does_without_graphs(ctx, monkeypatch):
    def capture(self, work):
        raise UnsupportedError("no graphs")

    monkeypatch.setattr(type(ctx.stream), "capture", capture)
    assert choose(ctx, doubling(ctx), [SLOW, FAST]) is FAST


def test_a_later_process_reads_the_choice_for_that_shape_alone(ctx):
    choose(ctx, doubling(ctx), [SLOW, FAST])
    tuner._choices.cache_clear()
    swapped = [candidate("slow", 1, plain=True), FAST]
    assert choose(ctx, doubling(ctx), swapped).name == "fast"
    assert choose(ctx, doubling(ctx, 999), swapped).name == "slow"


def test_a_choice_that_is_no_longer_offered_is_made_again(ctx):
    choose(ctx, doubling(ctx), [SLOW, FAST])
    assert choose(ctx, doubling(ctx), [SLOW, candidate("other", 60)]).name == "other"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda content: "",
        lambda content: "[" * 100_000,
        lambda content: json.dumps([content]),
        lambda content: json.dumps({**content, "choices": 7}),
        lambda content: json.dumps({**content, "format": 2}),
        lambda content: json.dumps({**content, "kernels": "of another release"}),
    ],
)
def test_a_damaged_or_stale_file_is_replaced(ctx, tmp_path, spoil):
    choose(ctx, doubling(ctx), [SLOW, FAST])
    path = choices_file(tmp_path)
    path.write_text(spoil(json.loads(path.read_text())))
    tuner._choices.cache_clear()
    assert choose(ctx, doubling(ctx), [candidate("slow", 1, plain=True), FAST]).name == "slow"
    assert list(json.loads(path.read_text())["choices"].values()) == ["slow"]


def test_a_cache_that_cannot_be_written_costs_only_time(ctx, tmp_path):
    (tmp_path / "tuning").write_text("in the way")
    assert choose(ctx, doubling(ctx), [SLOW, FAST]) is FAST


def test_with_no_room_for_a_copy_the_plain_one_serves(ctx, tmp_path):
    problem = doubling(ctx, 1 << 20)
    with ctx.device.alloc(ctx.device.free_memory() - (1 << 20)):
        assert choose(ctx, problem, [FAST, SLOW]) is SLOW
    assert not (tmp_path / "tuning").exists()


def test_a_tiny_problem_is_tuned_if_it_is_deep(ctx):
    assert choose(ctx, doubling(ctx, 64, operations=64 * 2048), [FAST, SLOW]) is FAST


def test_nothing_is_timed_if_it_is_tiny_or_tuning_is_off(ctx, tmp_path, monkeypatch):
    assert choose(ctx, doubling(ctx, operations=100), [FAST, SLOW]) is SLOW
    monkeypatch.setenv("MUSASIM_TUNE", "0")
    assert choose(ctx, doubling(ctx), [candidate("first", 99), FAST, SLOW]).name == "first"
    assert not (tmp_path / "tuning").exists()


def test_tuning_gives_its_memory_back(ctx):
    problem = doubling(ctx, 1 << 20)
    before = ctx.device.free_memory()
    choose(ctx, problem, [SLOW, FAST])
    assert ctx.device.free_memory() == before


def test_a_layer_at_a_far_batch_does_not_take_over_from_another_layer():
    own, other = (Tuned(Outline("", (n,), rows), "", frozenset()) for n, rows in [(8, 9), (4, 99)])
    assert nearest([other], Outline("", (8,), 200)) is other
    assert nearest([own, other], Outline("", (8,), 200)) is None


def test_a_model_takes_its_tuning_and_its_kernels_over_to_nearby_shapes(
    ctx, simulated, monkeypatch
):
    timed, sources = [], []

    def measure(device, problem, candidates):
        """The third is the fastest, so that it differs from the choice that order would give."""
        timed.append(type(problem).__name__)
        return {c.name: abs(n - 2) if n < 3 else np.inf for n, c in enumerate(candidates)}

    def load(*kernels):
        tuned = ("tensor_core_gemm", "fused_attention")
        sources.append({kernel.text() for kernel in kernels if kernel.name in tuned})

    monkeypatch.setattr(tuner, "measure", measure)
    monkeypatch.setattr(ctx.device, "load", load)
    g = Builder()
    x = g.MatMul(g.input("x", "f2", [2, "length", 64]), np.eye(64, dtype="f2"))
    scores = g.Add(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), g.input("mask", "f2", ["length"]))
    proto = g.model(g.MatMul(g.Softmax(scores), x))

    def plan(model, length):
        model.plan({"x": np.ones((2, length, 64), "f2"), "mask": np.ones(length, "f2")})

    with ops.Model(simulated, proto) as model:
        for length in 128, 129, 77, 250:
            plan(model, length)
        assert timed == ["GemmProblem", "Attention"]
        assert len(sources[0]) == 2
        assert sources == [sources[0]] * 4
        plan(model, 900)
        assert len(timed) == 2
        plan(model, 1100)
        assert len(timed) == 4
    # What was taken over was never timed, so it is not kept for other models.
    with ops.Model(simulated, proto) as model:
        plan(model, 129)
    assert len(timed) == 6
