"""What a sweep refuses, what it will not resume from or overwrite, and what it leaves running."""

import signal

import pytest

from musasim.cli.main import COMMANDS, main
from musasim.sweep import fingerprint
from musasim.sweep.jobs import jobs_of
from musasim.sweep.reader import load_plan
from tests.sweep.support import (
    is_running,
    squares,
    start_sweep,
    starts,
    sweep,
    wait_until,
    write_sweep,
)

pytestmark = pytest.mark.usefixtures("no_plots")
WRITE = 'command = "ib_write_bw"\nsim = "s5000"\n'
GRID = "[grid]\n-q = [1]\n"
PROFILE = 'format = 1\nextends = "{}"\n'


def refusal(folder, capsys, body, *options):
    assert main(["sweep", str(write_sweep(folder, body)), "-o", str(folder / "out"), *options]) == 1
    assert not list(folder.glob("out/points/*.json"))
    return capsys.readouterr().err


def jobs(folder, body):
    return jobs_of(load_plan(write_sweep(folder, body), COMMANDS))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (WRITE + "[grid]\n--sise = [8]", "--size"),
        (WRITE.replace("bw", "bw --qp 2") + GRID, "--qp twice"),
        ('command = "collective reduce --nodse 2"\n[grid]\n-b = [8]', "'--nodes'"),
        ('command = "collective reduce"\n[grid]\n--algorithm = ["ring", "tere"]', "'tree'"),
        ('command = "ib_{verb}_bw"\n[grid]\nverb = ["read", "wirte"]', "'ib_write_bw'"),
        ('program = "x.py {n} {tokns}"\n[grid]\nn = [1]\ntokens = [1]', "Did you mean 'tokens'"),
        (WRITE + 'metric = "bandwith"\n' + GRID, "Did you mean 'bandwidth'"),
        (WRITE + "[grid]\n-q = {from = 1, to = 4, facter = 2}", "Did you mean 'factor'"),
        (WRITE + '[grid]\nnic.link_rate = ["8 Gb/s", "fast"]', "'fast' is not"),
        (WRITE + "set.nic.mtu = 256\n[grid]\nnic.mtu = [512]", "keep one"),
        (WRITE.replace("bw", "bw --set nic.mtu=256") + "[grid]\nnic.mtu = [512]", "set twice"),
        (WRITE.replace("bw", "bw --sim h100") + GRID, "h100 and s5000"),
        (WRITE + '[grid]\nsim = ["h100"]', "keep one"),
        (WRITE + "[grid]\n" + "".join(f"--a{n} = [1]\n" for n in range(99)), "limit"),
        (WRITE + "[grid]\n-q = {from = 1, to = inf, factor = 2}", "limit"),
    ],
)
def test_a_mistake_is_refused_before_any_point_runs(tmp_path, capsys, body, cause):
    said = refusal(tmp_path, capsys, body)
    assert cause in said and "sweep.toml" in said


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"sweep"}))
def test_every_commands_options_are_checked(tmp_path, capsys, command):
    assert "--jsno" in refusal(tmp_path, capsys, f'command = "{command}"\n[grid]\n--jsno = [true]')


def test_a_misspelt_metric_stops_a_program_at_its_first_point(tmp_path, capsys):
    assert sweep(squares(tmp_path, 9, 'metric = "sqare"'), "-j", "1")[0] == 1
    assert "Did you mean 'square'" in capsys.readouterr().err
    assert len(starts(tmp_path)) <= 2


def test_a_setting_may_have_no_effect_at_some_points(tmp_path):
    grid = '[grid]\nfabric.kind = ["switch", "rail"]\nfabric.oversubscription = [4]'
    found = jobs(tmp_path, 'command = "matrix"\nsim = "s5000"\n' + grid)
    assert [len(job.overrides) for job in found] == [2, 2]


def test_the_grids_profile_goes_before_the_environments(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSASIM_SIM", "s4000")
    (job,) = jobs(tmp_path, 'command = "bench --sim {card}"\n[grid]\ncard = ["h100"]')
    assert (job.sim, job.words) == ("h100", ("bench",))


def test_a_program_may_be_given_braces(tmp_path):
    (job,) = jobs(tmp_path, """program = "x {{rank}}-{n} 'f({x})' ${HOME}"\n[grid]\nn = [1]""")
    assert job.words == ("x", "{rank}-1", "f({x})", "${HOME}")


FILES = {
    "run.sh": "#!/bin/sh\npython step.py $BATCH",
    "step.py": "import helper",
    "helper.py": "from package.inner import x",
    "package/inner.py": "x = 1",
    "data=1.csv": "1",
    "logs/a.log": "1",
    "bin/tool": "1",
    "ours.toml": PROFILE.format("parent.toml"),
    "parent.toml": PROFILE.format("grandparent.toml"),
    "grandparent.toml": PROFILE.format("s5000"),
    "expected.toml": PROFILE.format("its_parent.toml"),
    "its_parent.toml": PROFILE.format("s5000"),
}


@pytest.fixture
def key(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/tool").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    program = "tool run.sh --in=data=1.csv logs --expect expected.toml"
    body = f'program = "{program}"\nsim = "ours.toml"\n{GRID}'
    return lambda: fingerprint.Fingerprints(tmp_path, tmp_path / "out").key(*jobs(tmp_path, body))


@pytest.mark.parametrize("name", FILES)
def test_a_change_to_any_input_changes_the_key(tmp_path, key, name):
    before = key()
    (tmp_path / "unrelated.py").touch()
    assert key() == before
    (tmp_path / name).write_text(FILES[name] + "\nnic.mtu = 256")
    assert key() != before


@pytest.mark.parametrize("name", ["BATCH", "MUSASIM_TUNE"])
def test_a_change_to_the_environment_changes_the_key(key, monkeypatch, name):
    before = key()
    monkeypatch.setenv("UNRELATED", "1")
    assert key() == before
    monkeypatch.setenv(name, "7")
    assert key() != before


def test_a_change_to_musasim_changes_the_key(tmp_path, key, monkeypatch):
    monkeypatch.setattr(fingerprint, "_package_digest", fingerprint._package_digest.__wrapped__)
    monkeypatch.setattr("musasim.__file__", str(tmp_path / "own" / "__init__.py"))
    (tmp_path / "own").mkdir()
    before = key()
    (tmp_path / "own" / "h100.toml").write_text("changed")
    assert key() != before


@pytest.mark.parametrize("name", ["results.json", "results.csv", "report.html"])
def test_a_users_file_is_not_overwritten(tmp_path, capsys, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("host,status\n")
    assert "would overwrite" in refusal(tmp_path, capsys, WRITE + GRID)
    assert (tmp_path / "out" / name).read_text() == "host,status\n"


@pytest.mark.parametrize("has_owner", [True, False])
def test_another_sweeps_results_are_not_overwritten(tmp_path, capsys, has_owner):
    path = squares(tmp_path, 1)
    first = sweep(path)
    if not has_owner:  # As earlier releases left it.
        (tmp_path / "out/points/.sweep").unlink()
    (tmp_path / "other").mkdir()
    assert sweep(squares(tmp_path / "other", 2), output="../out") == (1, first[1])
    assert "holds the results of" in capsys.readouterr().err
    assert sweep(path) == first


def test_a_sweep_does_not_overwrite_its_input(tmp_path, capsys):
    path = squares(tmp_path, 1)
    sweep(path)
    path.write_text(path.read_text().replace("{n}", "{n} out/results.csv"))
    assert sweep(path)[0] == 1
    assert "one of the inputs" in capsys.readouterr().err


def test_our_commands_import_nothing_from_the_sweeps_folder(tmp_path, monkeypatch):
    (tmp_path / "argparse.py").write_text('open("imported", "w")')
    monkeypatch.setenv("PYTHONPATH", ":.")
    assert sweep(write_sweep(tmp_path, 'command = "profile"\n[grid]\nsim = ["h100"]'))[0] == 0
    assert not (tmp_path / "imported").exists()


FAMILY = """\
import os, subprocess, sys, time
from beside import sleep
children = [subprocess.Popen(sleep, start_new_session=own).pid for own in (False, True)]
print('{"a": 1}', flush=True)
with open("started", "w") as log:
    print(os.getpid(), os.getppid(), *children, file=log)
time.sleep(int(sys.argv[1]))
"""


@pytest.mark.parametrize(
    "how", [None, signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_no_process_outlives_a_sweep(tmp_path, how):
    (tmp_path / "family.py").write_text(FAMILY)
    (tmp_path / "beside.py").write_text("sleep = ['sleep', '60']")
    path = write_sweep(tmp_path, f'program = "family.py {{n}}"\n[grid]\nn = [{60 if how else 0}]')
    if how is None:
        assert sweep(path)[0] == 0
    else:
        with start_sweep(path) as process:
            wait_until(lambda: starts(tmp_path))
            process.send_signal(how)
    point, _, *children = starts(tmp_path)[0]
    wait_until(lambda: not any(map(is_running, (point, *children))), 10)
