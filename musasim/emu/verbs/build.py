"""Builds libraries that stand in front of the system's RDMA libraries.

Each has the system library's name, defines some of its calls, and depends on it for the rest.
"""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from musasim.emu.cache import build_once
from musasim.emu.mcc.tools import CompileFailure, Toolkit, run

_SOURCES = Path(__file__).parent
_VERBS, _CM, _MLX5 = "libibverbs.so.1", "librdmacm.so.1", "libmlx5.so.1"
_HEADERS = ("infiniband/mlx5dv.h", "rdma/rdma_cma.h")
_VERSION_SCRIPT = "forwarded-versions.map"


def ensure_verbs(toolkit: Toolkit) -> Path | None:
    """The folder of a libibverbs that lets a real NIC use emulated device memory.

    None on a machine with no verbs library.
    """
    system = _system_library(_VERBS)
    if system is None:
        return None
    folder = _folder(toolkit, "verbs", [system])
    build_once(folder, lambda: _build(toolkit, folder / _VERBS, system, _SOURCES / "forward.cpp"))
    return folder


def ensure_simulated_verbs(toolkit: Toolkit) -> Path | None:
    """The folder of a libibverbs and a librdmacm whose NICs are the simulator's.

    None on a machine with no verbs library, where no program can need them.
    """
    found = {name: path for name in (_VERBS, _CM, _MLX5) if (path := _system_library(name))}
    if _VERBS not in found:
        return None
    # The packages of headers bring these links too, so installing one makes a new build.
    links = [
        link for name, path in found.items() if (link := path.parent / Path(name).stem).exists()
    ]
    folder = _folder(toolkit, "simulated-verbs", [*found.values(), *links])
    build_once(folder, lambda: _build_simulated(toolkit, folder, found))
    return folder


def _build_simulated(toolkit: Toolkit, folder: Path, system: dict[str, Path]) -> None:
    try:
        includes = (word for header in _HEADERS for word in ("-include", header))
        run(toolkit.compiler, "-E", *includes, "-x", "c++", os.devnull)
    except CompileFailure:
        _build(toolkit, folder / _VERBS, system[_VERBS], _SOURCES / "no_headers.cpp")
        return
    inputs: dict[str, list[str | Path]] = {
        _VERBS: _as_one_unit(_SOURCES / "ibverbs"),
        _CM: [*_as_one_unit(_SOURCES / "rdmacm"), folder / _VERBS],
        _MLX5: [_SOURCES / "mlx5.cpp"],
    }
    for name, path in system.items():
        _build(toolkit, folder / name, path, *inputs[name])


def _as_one_unit(folder: Path) -> list[str | Path]:
    *others, last = sorted(folder.glob("*.cpp"))
    return [*(word for path in others for word in ("-include", str(path))), last]


def _system_library(soname: str) -> Path | None:
    """Asks the loader which file it would give a new program. Ours may have loaded another."""
    # The loader then lists what it finds, and runs neither the program nor the libraries.
    environment = os.environ | {"LD_PRELOAD": soname, "LD_TRACE_LOADED_OBJECTS": "1"}
    listed = subprocess.run(["/bin/sh", "-c", ""], env=environment, capture_output=True).stdout
    paths = re.findall(rf"(/.*/{re.escape(soname)}[.\d]*) \(0x", os.fsdecode(listed))
    found = (Path(path).resolve() for path in paths)
    # Under emulation already, it loads a stand-in too.
    return next((path for path in found if not (path.parent / _VERSION_SCRIPT).exists()), None)


def _folder(toolkit: Toolkit, name: str, system_files: Iterable[Path]) -> Path:
    """Its name changes with our sources and with the system's files."""
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for path in sorted(_SOURCES.rglob("*.[ch]pp")):
        digest.update(path.read_bytes())
    for path in system_files:
        digest.update(f"{path} {path.stat().st_size} {int(path.stat().st_mtime)}".encode())
    return toolkit.home / f"{name}-{digest.hexdigest()[:8]}"


def _build(toolkit: Toolkit, library: Path, system: Path, *inputs: str | Path) -> None:
    # Programs ask for each symbol in a version, and check that the library has all versions.
    versions = defaultdict(list)
    symbols = run("nm", "--dynamic", "--defined-only", "--with-symbol-versions", system)
    for name, version in re.findall(r"(\w+)@@(\S+)", symbols):
        versions[version].append(f"{name};")
    script = library.with_name(_VERSION_SCRIPT)
    script.write_text("".join(f"{v} {{ {' '.join(names)} }};\n" for v, names in versions.items()))
    # The system's library has our own soname, so it must be needed by its path. Linking against
    # an empty library with that path as its soname records just that.
    by_path = library.with_name("by-path.so")
    soname = ("-Xlinker", f"-soname={system}")
    run(toolkit.compiler, "-shared", *soname, "-x", "c++", os.devnull, "-o", by_path)
    run(
        toolkit.compiler,
        *("-std=gnu++17", "-O1", "-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden"),
        *("-pthread", f"-I{toolkit.include}", f'-DSYSTEM_LIBRARY="{system}"'),
        *("-shared", *inputs, "-o", library),
        *("-Xlinker", f"--version-script={script}", f"-Wl,-soname,{library.name}"),
        *("-Wl,--no-as-needed", by_path, "-Wl,--as-needed", "-ldl"),
    )
    by_path.unlink()
    # NCCL, for one, opens the library by this name.
    library.with_suffix("").symlink_to(library.name)
