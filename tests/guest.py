"""Running commands and tests in a guest that has Soft-RoCE devices, for tests marked guest.

A boot costs 10 s or more, and Python is some twenty times slower there, so put many cases in one
call. The guest has rxe0 (192.0.2.1) and rxe1 (192.0.2.2), and no way out. It sees this machine's
files, but only what it writes under `cwd` comes back.
"""

import compileall
import os
import re
import shutil
import subprocess
import sys

from tests.support import ROOT, unavailable

_TIMED_OUT, _TOOL_FAILED = 124, 125
_MARKER = "MUSASIM_TEST_IN_GUEST"


def inside():
    """Whether this process is in the guest."""
    return _MARKER in os.environ


def run(*command, cwd=ROOT, env=None, timeout=600):
    """The finished command, with its output as text. Skips where the guest cannot start."""
    if not shutil.which("dpkg"):
        unavailable("the Soft-RoCE guest needs Debian on amd64")
    # Python compiles so slowly there that it must find its bytecode ready.
    compileall.compile_dir(ROOT / "musasim", quiet=1)
    settings = {_MARKER: "1", "RXE_VM_TIMEOUT": str(timeout)}
    done = subprocess.run(
        [ROOT / "scripts" / "rxe-vm", "--", *map(str, command)],
        cwd=cwd,
        env={**os.environ, **settings, **(env or {})},
        capture_output=True,
        text=True,
        errors="replace",
    )
    complaint = "".join(re.findall(r"^rxe-vm: (.*)", done.stderr, re.MULTILINE)[-1:])
    if done.returncode in (_TIMED_OUT, _TOOL_FAILED) and complaint:
        crashed = done.returncode == _TIMED_OUT or "the guest stopped" in complaint
        assert not crashed, done.stdout + done.stderr
        unavailable(f"the Soft-RoCE guest cannot run here: {complaint}")
    return done


def run_pytest(*arguments, under=(), hardware="nic", env=None, timeout=600):
    """Run pytest there, behind the command `under` if given, and return how many tests passed.

    `hardware` is what tests/contract must find. A skip counts as a failure.
    """
    settings = {
        "MUSASIM_TEST_HARDWARE": hardware,
        "MUSASIM_TEST_NO_SKIPS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        **(env or {}),
    }
    command = [*under, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    done = run(*command, env=settings, timeout=timeout)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    summary = re.search(r"^(\d+) passed.* in \d.*$", done.stdout, re.MULTILINE)
    assert summary and "skipped" not in summary[0], output
    return int(summary[1])
