"""Programs and commands that follow a release's manual run unchanged."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, save

import musasim
from tests.bridge.torch.test_stand_in import require_pytorch
from tests.ops.generation.tiny_models import write_folder
from tests.released.support import RELEASES, block, of_releases, output_of

slow = pytest.mark.slow


def python(*words):
    """A process of its own, since an example may register an operator."""
    environment = os.environ | {"MUSASIM_SIM": "s5000"}
    done = subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_block(name, **names):
    exec(block(name), names)
    return names


@pytest.fixture
def _model():
    def value(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", "length"])

    nodes = [helper.make_node("Relu", ["input_ids"], ["y"])]
    graph = helper.make_graph(nodes, "relu", [value("input_ids")], [value("y")])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), "model.onnx")


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        pytest.param("examples/gpudirect.py", "is 2147450880"),
        pytest.param("examples/gpudirect.py --peer-memory", "is 2147450880", marks=slow),
        pytest.param("examples/custom_operator.py", "[[0.0", marks=slow),
        pytest.param("examples/moe_layer.py", "us with overlap", marks=slow),
        pytest.param("examples/moe_layer.py --values", "us with overlap", marks=slow),
        pytest.param("examples/what_if.py plot.svg", "SIMULATED", marks=slow),
        pytest.param("-m pytest examples/ci", "5 passed", marks=slow),
    ],
)
def test_examples(words, shown):
    assert shown in python(*words.split())


@slow
@of_releases("format2")
def test_the_overlap_example():
    serial, overlapped = map(float, re.findall(r"([\d.]+) ms", python("examples/overlap.py")))
    assert overlapped < serial


@slow
@of_releases("format2")
def test_the_pytorch_programs():
    require_pytorch()
    Path("examples/ci/test_guide.py").write_text(block("guides/ci python 1"))
    assert "10 passed" in python("-m", "pytest", "examples/ci")
    Path("train.py").write_text(block("guides/pytorch python 1"))
    emulate = ["-m", "musasim", "emulate", "--sim", "s5000", "--"]
    assert python(*emulate, sys.executable, "train.py", "64").count("tokens/s") == 3


@pytest.mark.parametrize(
    ("release", "name"),
    [
        ("format1", "interface python 1"),
        ("format1", "collectives python 1"),
        ("format2", "interface python 2"),
        ("format2", "collectives python 2"),
    ],
)
def test_blocks_that_check_themselves(name):
    assert "\nassert " in block(name)
    run_block(name)


@of_releases("format2")
def test_the_layers_block():
    printed = []
    run_block("gpu-model python 1", print=printed.append)
    cache_bytes = 32 * 8192 * 8 * 128 * 2
    assert 1 < printed[0] / (cache_bytes / 4.8e12) < 3


@of_releases("format2")
def test_the_plan_blocks():
    assert run_block("plan python 1")["best"].step_time_s > 0
    assert run_block("serving python 1")["best"].tpot_ms > 0


@slow
@of_releases("format2")
def test_the_generate_block(tmp_path):
    reply = run_block("generate python 1", folder=write_folder(tmp_path))["reply"]
    assert reply.tokens and reply.tpot_ms > 0


def test_the_kernel_block():
    def printed(values):
        assert values.tolist() == [[0.5, 2], [0, 3]]

    run_block("kernels python 1", print=printed)


def test_the_operator_block():
    printed = []
    run_block("operators python 1", print=printed.append)
    np.testing.assert_allclose(printed[0], np.full((8, 64), 1 / 64), rtol=1e-3)


@slow
def test_the_custom_operator_block():
    """The block is a part of the example, which has its kernel and its `__main__`."""
    before, _, rest = Path("examples/custom_operator.py").read_text().partition("def infer")
    program = before + block("operators python 2") + rest[rest.index("\nif __name__") :]
    assert python("-c", program).startswith("[[0.0")


@pytest.mark.usefixtures("_model")
def test_the_model_block():
    names = run_block("models python 1", inputs={"input_ids": np.float32([[-1, 2]])})
    assert names["outputs"]["y"].tolist() == [[0, 2]]
    assert names["seconds"] > 0 and names["steps"]


@of_releases(*RELEASES)
def test_the_perftest_block():
    names = run_block("perftest python 1")
    assert 100 < names["row"].gbps < 400 and names["row"].limit


@slow
def test_the_perftest_blocks_program():
    program = run_block("perftest python 1")["program"]
    assert len(musasim.run(program, ranks=2, sim="s5000")[1]) == 23


@slow
def test_the_time_budget_block():
    start = "import numpy as np\nfrom pipeline import scale\nVALUES = np.ones(1 << 18, 'f4')\n"
    Path("examples/ci/test_block.py").write_text(start + block("testing python 1"))
    assert "1 passed" in python("-m", "pytest", "examples/ci/test_block.py")


def test_the_fault_block():
    """Once its first NIC's link is down, the second host takes another NIC."""
    nics = {}

    def program(rank):
        rank.sleep(3e-3)
        nics[rank.index] = str(rank.nic(near=rank.device()))

    run_block("testing python 2", musasim=musasim, program=program)
    assert nics == {0: "mlx5_0", 1: "mlx5_1"}


WHAT_IF = "--set fabric.nodes_per_leaf=16 --set fabric.oversubscription=4"
QUICK = [
    "validate --dataset s5000-pr",
    "doctor --sim s5000",
    "doctor --sim s5000 --quiet",
    "doctor --sim s5000 --json",
    "ib_write_bw --use_musa=0 --use_musa_dmabuf --sim s5000",
    "ib_write_bw --sim s5000 --set 'nic.link_rate=200 Gb/s' --set nic.mtu=4096",
    "infer model.onnx --sim s5000 --shape input_ids=1,128",
    "link bin",
    "parse rows/write_bw.log rows/all_reduce.log --link-rate 400",
    "parse rows/write_bw.log rows/all_reduce.log -o rows.csv",
    "parse rows/write_bw.log --csv",
    "profile",
    "profile s5000",
]
LONG = [
    "collective alltoall --sim s5000 --nodes 64 -b 256M -e 256M --set fabric.oversubscription=4",
    f"collective alltoall --sim s5000 --nodes 32 -b 256M {WHAT_IF} --set fabric.routing=spray",
    "collective all_reduce --sim s5000 --nodes 64 -b 8 -e 1G -f 2",
    "collective all_reduce --sim s5000 -g 8 -b 8 -e 1G -f 2",
    "collective all_reduce --sim s5000 --implementation vendor",
    "ib_write_bw -q 16 -s 8192 --use_musa=0 --use_musa_dmabuf --expect s5000 --sim s5000",
    "bench copy softmax --sim s5000",
    "selftest softmax transpose --sim s5000",
    "sweep examples/sweep_link_rate.toml",
]


@pytest.mark.usefixtures("_model")
@pytest.mark.parametrize("line", [*QUICK, *(pytest.param(line, marks=slow) for line in LONG)])
def test_documented_commands(line, capsys):
    """Where the manual's command needs hardware or a download, the simulator stands in."""
    output_of(line, capsys)


@pytest.mark.parametrize(
    ("line", "finding"),
    [
        ("check --dataset a40-mtu1024", "MTU"),
        ("doctor --sim s5000 --set gpu.peer_memory=false", "peer"),
        pytest.param("matrix --sim s5000 --nodes 4 --set fabric.slow_links=1", "slow", marks=slow),
    ],
)
def test_documented_commands_that_find_something(line, finding, capsys):
    assert finding in output_of(line, capsys, status=int(line.startswith("matrix")))


@slow
def test_the_documented_calibration_runs_again_over_the_releases_profile(capsys):
    os.chdir("profiles")
    output_of("calibrate --dataset h100-cx7-gpu-near -o near.toml", capsys)
    output_of("check --dataset h100-cx7-gpu-far --sim near.toml --plot far.svg", capsys, status=1)
    assert "16384" in output_of("ib_write_bw --sim near.toml -s 16384 -q 2 --use_cuda=0", capsys)


@slow
@pytest.mark.usefixtures("_model")
def test_the_documented_gpu_calibration(capsys):
    Path("bench.json").write_text(output_of("bench launch copy --sim s5000 --json", capsys))
    output_of("calibrate bench.json -o gpu.toml", capsys)
    line = "infer model.onnx --sim gpu.toml --timing-only --shape input_ids=1,128"
    assert "Relu" in output_of(line, capsys)
