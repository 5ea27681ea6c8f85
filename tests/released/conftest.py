import shutil
from pathlib import Path

import pytest

from tests.released.support import RELEASES

collect_ignore = RELEASES


@pytest.fixture
def release():
    """A test of a later release overrides this, with `of_releases`."""
    return "format1"


@pytest.fixture(autouse=True)
def _users_folder(release, tmp_path, monkeypatch):
    """Each test works in a copy of what a user of its release has."""
    folder = shutil.copytree(Path(__file__).with_name(release), tmp_path / "user")
    monkeypatch.chdir(folder)
