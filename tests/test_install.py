"""An installed copy, far from the checkout, runs the main job."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, unavailable

pytestmark = pytest.mark.slow
HAS_THE_NATIVE_LOOP = (
    "import pathlib, musasim.real as real;"
    "assert 'site-packages' in real.__file__;"
    "assert list(pathlib.Path(real.__file__).parent.rglob('*.so'))"
)


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works(source, environment, tmp_path):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        unavailable("this is not a git checkout")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
        run(sys.executable, "-m", "build", "clone", "--outdir", "dist", cwd=tmp_path)
        (requirement,) = tmp_path.glob("dist/*.whl")
    run(environment / "pip", "uninstall", "--yes", "musasim", cwd=tmp_path)
    run(environment / "pip", "install", requirement, cwd=tmp_path)

    musasim = environment / "musasim"
    output = run(musasim, "validate", "--dataset", "s5000-pr", "--json", cwd=tmp_path)
    rows = json.loads(output)["rows"]
    assert len(rows) == 15
    assert all(row["predicted"] == pytest.approx(row["value"], rel=0.03) for row in rows)
    run(environment / "python", "-c", HAS_THE_NATIVE_LOOP, cwd=tmp_path)

    packaged = run(environment / "pip", "show", "--files", "musasim", cwd=tmp_path).split()
    assert set(run("git", "ls-files", "musasim", cwd=ROOT).split()) <= set(packaged)
