"""Builds the stub verbs library. It needs a C compiler and libibverbs' headers."""

import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def build(folder, source="verbs.c", name="libibverbs.so.1"):
    library = Path(folder) / name
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", HERE / source, "-o", library], check=True)
    return library
