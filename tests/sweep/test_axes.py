import pytest

from musasim.cli.main import COMMANDS, main
from musasim.sweep.axes import baseline, workloads
from musasim.sweep.reader import load_plan
from tests.sweep.support import write_sweep


def plan_of(folder, body):
    return load_plan(write_sweep(folder, f'sim = "s5000"\n{body}'), [*COMMANDS, "ib_write_bw"])


@pytest.mark.parametrize(
    ("line", "grid", "expected"),
    [
        (
            'command = "ib_{v}_bw -q {q}"',
            'v = ["read"]\nq = [1]\n-s = [8]\n-e = [true]',
            ["v", "s"],
        ),
        ('command = "ib_write_bw {m} -s {n}"', 'm = ["--use_musa=0"]\nn = [8]', ["n"]),
        ('command = "collective {c}"', 'c = ["reduce"]\n-e = ["1G"]\n--nodes = [2]', ["c", "e"]),
        ('command = "infer {net}"', 'net = ["a.onnx"]\n--precision = ["fp16"]', ["net"]),
        ('program = "p.py {tokens} {tile}"', "tokens = [1]\ntile = [2]", ["tokens"]),
        ('program = "p.py {tokens} {n}"\nworkloads = ["n"]', "tokens = [1]\nn = [2]", ["n"]),
        ('command = "ib_write_bw"\nworkloads = []', "--size = [8]", []),
    ],
)
def test_which_axes_are_workloads(line, grid, expected, tmp_path):
    assert workloads(plan_of(tmp_path, f"{line}\n[grid]\n{grid}")) == expected


GRID = """command = "ib_write_bw"
[grid]
--qp = [1, 4]
-s = [8]
nic.link_rate = ["100 Gb/s", "400 Gb/s"]
"""


def test_the_file_names_a_baseline_in_any_unit(tmp_path):
    plan = plan_of(tmp_path, f'{GRID}[baseline]\n--qp = 4\nnic.link_rate = "12.5 GB/s"')
    assert baseline(plan, ["qp", "nic.link_rate"]) == {"qp": "4", "nic.link_rate": "100 Gb/s"}


@pytest.mark.parametrize(
    ("line", "message"),
    [("--qp = 2", "not in the grid"), ("--qps = 1", "Did you mean '--qp'"), ("-s = 8", "workload")],
)
def test_a_baseline_that_is_no_point_is_refused_before_any_runs(line, message, tmp_path, capsys):
    path = write_sweep(tmp_path, f'sim = "s5000"\n{GRID}[baseline]\n{line}')
    assert main(["sweep", str(path), "-o", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
