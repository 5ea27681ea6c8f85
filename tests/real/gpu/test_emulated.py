"""The real backend, in the mu dialect, on the stand-in driver."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, require_the_stand_ins_compiler

MUSASIM = [sys.executable, "-m", "musasim"]


def emulate(*arguments):
    require_the_stand_ins_compiler()
    settings = {"MUSASIM_TEST_HARDWARE": "gpu", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(
        [*MUSASIM, "emulate", *arguments],
        cwd=ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.mark.parametrize("warp_size", ["32", pytest.param("128", marks=pytest.mark.slow)])
def test_the_device_contract_holds(tmp_path, warp_size):
    files = [*ROOT.glob("tests/contract/test_device*.py"), "tests/real/gpu/test_on_a_driver.py"]
    # No MUSA driver is known to describe a kernel's arguments.
    chosen = "not simulated and not where_the_driver_can_tell"
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files]
    report = tmp_path / "report.json"
    done = emulate("--warp-size", warp_size, "--report", report, "--", *tests)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^\d+ passed, \d+ deselected in", done.stdout, re.MULTILINE), done.stdout
    assert json.loads(report.read_text())["launches"] > 100


def test_the_doctor_tries_the_driver_the_compiler_and_each_gpu():
    done = emulate("--devices", "2", "--no-dmabuf", "--", *MUSASIM, "doctor", "--json")
    report = json.loads(done.stdout)
    assert (report["backend"], report["simulated"]) == ("emulated", False)
    found = {(row["check"], row["subject"]): row["status"] for row in report["rows"]}
    host = report["host"]
    assert found["driver", host] == found["compiler", host] == found["gpu memory", "GPU 1"] == "ok"
    assert found["dma-buf attribute", "GPU 1"] != "ok"
    assert found["dma-buf export", "GPU 1"] == "skipped"
