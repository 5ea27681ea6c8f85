"""Sweeps over musasim's own commands."""

from tests.perf.sweep.support import sweep, write_sweep


def run(folder, command, grid):
    body = f'command = "{command}"\nsim = "s5000"\n[grid]\n{grid}'
    return sweep(write_sweep(folder, body), "-j", "1")


def test_an_unhealthy_matrix_is_a_result(tmp_path, capsys):
    status, saved = run(tmp_path, "matrix --nodes 2", '"fabric.slow_links" = [0, 1]')
    assert status == 0
    assert sum(row.get("result.status") == "slow" for row in saved["rows"]) == 2
    assert "it moves gbps by" in capsys.readouterr().out


def test_a_measurement_is_called_by_its_metric(tmp_path, capsys):
    run(tmp_path, "bench softmax", '"gpu.memory_bandwidth" = ["800 GB/s", "900 GB/s"]')
    printed = capsys.readouterr().out
    assert "time (us)" in printed and "it moves time by" in printed


def test_extrapolations_and_points_without_the_metric_are_named(tmp_path, capsys):
    run(tmp_path, "ib_read_{test} --use_musa=0", 'test = ["lat", "bw"]')
    printed = capsys.readouterr()
    assert "1 of the points give no bandwidth" in printed.err
    for text in (printed.out, (tmp_path / "out" / "report.html").read_text()):
        assert "1 of 2 results are extrapolations" in text
