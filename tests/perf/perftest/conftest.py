from typing import NamedTuple

import pytest

from musasim.cli.main import main


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def rows(self):
        """The cells of each line of figures."""
        lines = [line.split() for line in self.stdout.splitlines()]
        return [[float(cell) for cell in cells] for cells in lines if cells and cells[0].isdigit()]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `musasim LINE` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLX5_SCATTER_TO_CQE", "1")

    def run(line, *more):
        status = main([*line.split(), *more])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def simulated(command):
    """The same on the simulator, where it must succeed."""

    def run(line, *more):
        outcome = command(f"{line} --sim s5000", *more)
        assert outcome.status == 0, outcome.stderr
        return outcome

    return run
