"""What tests of every folder share."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def unavailable(reason):
    """Skip a test that this machine cannot run. CI must be able to run it, so there it fails."""
    if os.environ.get("MUSASIM_TEST_NO_SKIPS"):
        pytest.fail(f"CI must not skip this test: {reason}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require_reference(package):
    if find_spec(package) is None:
        unavailable(f"this compares with {package}, which has wheels up to Python 3.14")


def require_the_stand_ins_compiler():
    if not shutil.which(os.environ.get("MUSASIM_CXX") or "g++"):
        unavailable("the stand-ins need g++")
