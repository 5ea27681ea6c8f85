"""The verbs stand-ins, on machines that lack something."""

import shutil
import subprocess
from pathlib import Path

import pytest

from musasim.emu.mcc.tools import Toolkit
from musasim.emu.verbs import build
from tests.support import require_the_stand_ins_compiler, unavailable


def test_the_systems_library_is_found_with_no_tool_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", "")
    libm = build._system_library("libm.so.6")
    assert str(libm) in Path("/proc/self/maps").read_text()
    assert build._system_library("libabsent.so.1") is None


@pytest.mark.slow
def test_a_verbs_program_is_told_what_to_install(tmp_path, monkeypatch):
    require_the_stand_ins_compiler()
    devinfo = shutil.which("ibv_devinfo") or unavailable("this needs ibverbs-utils")
    monkeypatch.setattr(build, "_HEADERS", ["absent.h"])
    folder = build.ensure_simulated_verbs(Toolkit(tmp_path, "g++", {}))
    done = subprocess.run([devinfo], env={"LD_LIBRARY_PATH": folder}, capture_output=True)
    assert done.returncode
    assert b"install libibverbs-dev and librdmacm-dev" in done.stderr
