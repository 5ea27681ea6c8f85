import json
from functools import partial

import pytest

from musasim import launch
from musasim.cli.main import main
from musasim.collectives.task import ALGORITHMS, MOE, REDUCING, ROOTED
from musasim.measurements import read
from musasim.perf.collective import kernels
from musasim.sim.verbs.queue_pair import SimQueuePair
from tests.perf.collective.support import rows

SIM = "--sim s5000 --nodes 2 --gpus-per-node 2"


def run(line):
    return main(["collective", *line.split()])


@pytest.mark.parametrize("form", ["", "--json"])
@pytest.mark.parametrize("operation", ALGORITHMS)
def test_parse_reads_the_output(operation, form, capsys, tmp_path):
    line = f"{operation} {SIM} -b 1K -e 1M -f 32"
    expected = rows(capsys, line)
    assert run(f"{line} {form}") == 0
    (tmp_path / "log").write_text(capsys.readouterr().out)
    reading = read([tmp_path / "log"])
    assert not reading.problems and reading.simulated
    found = [(row.operation, row.nodes, row.ranks, row.bytes) for row in reading.rows]
    assert found == [(operation, 2, 4, size) for size in (2**10, 2**15, 2**20)]
    times = [row["time_us"] for row in expected]
    assert [row.value for row in reading.rows] == pytest.approx(times, rel=1e-3)


@pytest.mark.parametrize(
    ("operation", "size", "count", "factor"),
    [("AllReduce", 1000, 250, 1.5), ("all_gather_perf", 960, 60, 0.75), ("reduce", 1000, 250, 1)],
)
def test_sizes_and_bandwidths_are_nccl_tests(operation, size, count, factor, capsys):
    (row,) = rows(capsys, f"{operation} {SIM} -b 1002 -e 1002")
    assert (row["bytes"], row["count"], row["ranks"]) == (size, count, 4)
    assert row["algbw_gb_s"] == pytest.approx(size / row["time_us"] / 1e3)
    assert row["busbw_gb_s"] == pytest.approx(factor * row["algbw_gb_s"])


@pytest.mark.parametrize("operation", ALGORITHMS)
def test_rank_by_rank_checks_the_values(operation, capsys):
    own = "--tokens 4" if operation in MOE else "-d half"
    own += " -o prod" * (operation in REDUCING) + " -r 3" * (operation in ROOTED)
    line = f"{operation} {SIM} -b 3000 -e 3000 {own} --rank-by-rank"
    assert [row["wrong"] for row in rows(capsys, line)] == [0]


def test_a_line_from_an_nccl_tests_script_is_taken(capsys):
    (row,) = rows(capsys, f"all_gather {SIM} -g 1 -o sum -r 0 -d float -b 1K -b 2K -n 20 -w 5")
    assert row["bytes"] == 2048


def test_gpus_per_node_must_be_the_launchers(monkeypatch, capsys):
    simulate = partial(launch.run, ranks=2, sim="s5000")
    monkeypatch.setattr(launch, "is_launched", lambda: True)
    monkeypatch.setattr(launch, "run", lambda program, ranks: simulate(program))
    assert run("all_reduce -g 8 -b 1K") == 1
    assert "2 ranks on 2 nodes" in capsys.readouterr().err


def test_the_network_options_reach_our_queue_pairs(monkeypatch):
    seen, connect = set(), SimQueuePair.connect

    def spy(qp, peer, path):
        seen.add((qp.nic.name, qp.config.gid_index, path.traffic_class))
        connect(qp, peer, path)

    with launch.open(sim="s5000") as rank:
        name = rank.nic(near=rank.device(5)).name
    simulate = partial(launch.run, ranks=2, sim="s5000")
    monkeypatch.setattr(launch, "run", lambda program, ranks: simulate(program))
    monkeypatch.setattr(SimQueuePair, "connect", spy)
    assert run(f"all_reduce -b 1K -n 1 --nics {name} --gid-index 0 --tclass 106") == 0
    assert seen == {(name, 0, 106)}


def test_wrong_values_fail_the_run(capsys, monkeypatch):
    monkeypatch.setattr(kernels, "run_kernel", lambda *arguments: None)
    assert run(f"all_reduce {SIM} -b 1K -e 1K --rank-by-rank") == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["", "--implementation musasim", "--rank-by-rank"])
@pytest.mark.parametrize("operation", ["all_reduce", "alltoall"])
def test_nothing_to_send_and_nobody_to_send_it_to(operation, mode, capsys):
    empty, copied = rows(capsys, f"{operation} --sim s5000 --gpus-per-node 1 -b 0 -e 1M {mode}")
    assert empty["algbw_gb_s"] == copied["busbw_gb_s"] == 0 < copied["algbw_gb_s"]


def test_the_trace_of_a_bulk_run_covers_its_time(capsys, tmp_path):
    found = rows(capsys, f"all_reduce {SIM} -b 1M -e 1G -f 32 --trace {tmp_path / 't.json'}")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tracks = {each["args"]["name"]: each["tid"] for each in events if each["name"] == "thread_name"}
    phases = [each for each in events if each["ph"] == "X" and each["tid"] == tracks["phase"]]
    assert sum(each["dur"] for each in phases) == pytest.approx(
        sum(row["time_us"] for row in found), rel=1e-4
    )
    assert found[-1]["bottleneck"] in tracks


def test_faults_in_a_profile(capsys, tmp_path):
    def profile(fault):
        (tmp_path / "p.toml").write_text(f'format = 1\nextends = "s5000"\n[[faults]]\n{fault}')
        return f"alltoall --sim {tmp_path / 'p.toml'} --nodes 2"

    (row,) = rows(capsys, profile('kind = "link_degraded"\nhost = 1\nnic = 3\nfactor = 0.1'))
    assert "node1 NIC 3" in row["bottleneck"] and "degraded" in row["bottleneck"]
    assert run(profile('kind = "link_down"')) == 1
    assert "--rank-by-rank" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ("--nodes 4 --set fabric.oversubscription=4", "lower fabric.nodes_per_leaf"),
        ("--set fabric.slow_links=1", "raise --nodes"),
        ("-b 100G", "would not fit"),
        ("--nodes 4 --set fabric.oversubscription=4 --set fabric.nodes_per_leaf=2", ""),
    ],
)
def test_a_setting_that_the_job_does_not_meet_gets_a_note(options, fix, capsys):
    assert run(f"all_reduce --sim s5000 {options}") == 0
    note = capsys.readouterr().err
    assert fix in note if fix else not note


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("all_redcue --sim s5000", "Did you mean 'all_reduce'"),
        ("all_reduce --sim s5000 --nodes 100000", "1 to 32,768 GPUs"),
        ("all_reduce --sim s5000 --nodes 0", "--nodes"),
        ("all_reduce --sim s5000 --gpus-per-node 9", "from 1 to 8"),
        ("all_reduce --sim s5000 --nodes 64 --rank-by-rank", "1 to 256"),
        ("alltoall --sim s5000 --nodes 4096 --implementation musasim", "limit is 16,777,216"),
        ("all_reduce --sim a100 --algorithm nvls", "a switch that reduces"),
        ("all_gather --sim h100 --algorithm pat --implementation musasim", "only a vendor"),
        ("dispatch --sim s5000 --nodes 4096", "1 to 12288"),
        ("dispatch --sim s5000 --skew -1", "--skew"),
        ("dispatch --sim s5000 --experts 4", "--top-k"),
        ("alltoall --sim s5000 --algorithm tree", "no 'tree' algorithm"),
        ("reduce --sim s5000 -r 8", "the root"),
        ("all_reduce --sim s5000 -b 2M -e 1M", "larger than the last"),
        ("all_reduce --sim s5000 -b 8 -e 64G", "add -f 2"),
        ("all_reduce --sim s5000 -f nan", "-f is 1 or more"),
        ("all_reduce --sim s5000 -d flaot", "Did you mean 'float'"),
        ("all_reduce --sim s5000 --implementation vendor --rank-by-rank --algorithm ring", "own"),
        ("all_reduce --nodes 2", "mpirun"),
        ("all_reduce --sim s5000 -g 4 --gpus-per-node 2", "contradicts"),
        ("all_reduce --sim s5000 --top-k 8", "--top-k has no effect"),
        ("all_reduce --sim s5000 -r 1", "--root has no effect"),
        ("all_gather --sim s5000 -o max", "--op has no effect"),
        ("dispatch --sim s5000 -d half", "--datatype has no effect"),
        ("all_reduce --sim s5000 -i 1M -f 2", "--stepbytes has no effect"),
        ("all_reduce --sim s5000 -m -2", "--agg_iters"),
        ("all_reduce --sim s5000 --set nic.mtu=1024 --set nic.mtu=2048", "set twice"),
        ("all_reduce --sim s5000 --tclass 106", "--tclass has no effect"),
        ("all_reduce --sim s5000 --nics a,b", "--nics has no effect"),
        ("all_reduce --gid-index 256", "from 0 to 255"),
        ("all_reduce --seed 1", "--seed has no effect"),
        ("all_reduce --rank-by-rank", "--sim s5000"),
    ],
)
def test_refusals(line, complaint, capsys):
    assert run(line) == 1
    printed = capsys.readouterr()
    assert complaint in printed.err and not printed.out


@pytest.mark.parametrize("operation", ["all_reduce -d fp8", "alltoall", "broadcast"])
def test_the_vendors_library_runs_rank_by_rank_in_its_bulk_time(operation, capsys):
    line = f"{operation} --sim h100 --nodes 2 -g 2 -b 4M --implementation vendor"
    (bulk,), (ranks,) = rows(capsys, line), rows(capsys, f"{line} --rank-by-rank")
    assert ranks["wrong"] == 0 and ranks["time_us"] == pytest.approx(bulk["time_us"], rel=0.05)


def test_fp8_counts_a_byte_a_value(capsys):
    (row,) = rows(capsys, "all_reduce --sim h100 -b 1M -d fp8")
    assert row["count"] == 1 << 20
    (row,) = rows(capsys, "all_gather --sim s5000 -g 2 -b 1K -d f8e5m2 --rank-by-rank")
    assert row["wrong"] == 0
