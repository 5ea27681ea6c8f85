"""The matrix kernels' source under emulation, beyond the self-test's own run of their cases."""

import json
from pathlib import Path

import pytest

from tests.ops.test_selftest import emulated
from tests.support import require_reference

# One case of each kernel. Every index is 64-bit, and a grid that may loop is one block.
AS_IF_HUGE = """
import sys
from musasim.cli.main import main
from musasim.ops.kernels import layout
layout.MAX_SHORT_INDEX = 0
sys.exit(main(["selftest", "--json", *sys.argv[1:]]))
"""
# NVIDIA's path, with its matrix instructions made of shuffles.
IN_REGISTERS = """
import sys
from pathlib import Path
from musasim.cli.main import main
from musasim.ops.kernels import source
from musasim.ops.kernels.matrix import attention_tilings
read, shuffled = source._read, Path(sys.argv[1]).read_text()
source._read = lambda file: shuffled if file == "matrix/mma.h" else read(file)
attention_tilings.has_known_layouts = lambda properties: True
sys.exit(main(["selftest", "--json", *sys.argv[2:]]))
"""
CASES = [
    "convolution 1-D, transposed",
    "convolution of bytes, on tensor cores",
    "matmul bfloat16, unaligned",
    "depthwise 3-D, multiplied",
    "winograd float32",
    "non-finite winograd float32",
    "attention float16, on tensor cores",
]


@pytest.mark.slow
def test_long_indices():
    assert json.loads(emulated(32, "-c", AS_IF_HUGE, *CASES))["passed"] == len(CASES)


@pytest.mark.slow
def test_attention_with_its_scores_in_registers():
    header = str(Path(__file__).with_name("shuffled_mma.h"))
    cases = [f"attention float16, {kind}" for kind in ("every tile", "wide")]
    cases.append("cached attention of a prompt, float16")
    assert json.loads(emulated(32, "-c", IN_REGISTERS, header, *cases))["passed"] == len(cases)


@pytest.mark.slow
@pytest.mark.parametrize("warp_size", [32, 128])
def test_planned_models_agree_with_onnxruntime(warp_size):
    require_reference("onnxruntime")
    chosen = "hardware and ((two_launches and pytorch) or (recoded and None-uint8))"
    tests = "tests/ops/passes/test_attention_and_layout.py"
    assert "2 passed" in emulated(warp_size, "-m", "pytest", "-q", tests, "-k", chosen)
