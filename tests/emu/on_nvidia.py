"""Builds our test programs as CUDA programs, to hold the stand-in to a real driver.

    python -m tests.emu.on_nvidia FOLDER      # needs nvcc, but no GPU
    FOLDER/run.sh                             # on a Hopper card; writes FOLDER/*.txt

tests/emu/nvidia/ keeps the output that the tests compare with.
"""

import re
import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"
NAMES = ("misuse", "intrinsics", "language", "matrices")
RESPELLINGS = (
    (r"\bmtmusa\b", "nvcuda"),
    (r"\b__mt_", "__nv_"),
    (r"\bmusa", "cuda"),
    (r"__MUSA_", "__CUDA_"),
    (r"\bmu(?=[A-Z])", "cu"),
    (r"\bMU(?=[a-z_])", "CU"),
)
RUN = """#!/bin/sh
cd "$(dirname "$0")"
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
./language && ./matrices && echo "language and matrices pass"
./intrinsics > intrinsics.txt
./misuse misuse.cubin > misuse.txt
"""


def build(folder):
    folder.mkdir(parents=True, exist_ok=True)
    nvcc = ["nvcc", "-std=c++17", "-arch=sm_90", "--extended-lambda", "-w"]
    for name in NAMES:
        text = (PROGRAMS / f"{name}.mu").read_text()
        for pattern, replacement in RESPELLINGS:
            text = re.sub(pattern, replacement, text)
        (folder / f"{name}.cu").write_text(text)
        subprocess.run([*nvcc, f"{name}.cu", "-o", name, "-lcuda"], cwd=folder, check=True)
    subprocess.run([*nvcc, "-cubin", "misuse.cu"], cwd=folder, check=True)
    (folder / "run.sh").write_text(RUN)
    (folder / "run.sh").chmod(0o755)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
