import pytest

from musasim.interface.errors import UsageError
from musasim.sweep.fingerprint import Fingerprints
from musasim.sweep.jobs import jobs_of
from musasim.sweep.reader import load_plan
from tests.sweep.support import write_sweep

COMMAND = 'command = "ib_write_bw"\n'
GRID = '[grid]\n"-q" = [1]\n'


def plan_of(folder, body):
    return load_plan(write_sweep(folder, body), ["ib_write_bw", "ib_read_bw"])


def test_every_kind_of_axis(tmp_path):
    plan = plan_of(
        tmp_path,
        """command = "musasim ib_{verb}_bw --sim s5000 -n 100"
        set = { nic.mtu = 1024 }
        [grid]
        verb = ["write", "read"]
        nic.link_rate = ["100 Gb/s"]
        "-q" = { from = 1, to = 5, factor = 2 }
        "-b" = [false, true]
        """,
    )
    jobs = jobs_of(plan)
    assert len(jobs) == 12
    assert jobs[0].words == ("ib_write_bw", "-n", "100", "-q", "1")
    assert jobs[-1].words == ("ib_read_bw", "-n", "100", "-q", "4", "-b")
    assert jobs[0].sim == "s5000"
    assert dict(jobs[0].overrides) == {"nic.mtu": "1024", "nic.link_rate": "100 Gb/s"}


def test_a_range_of_fractions_reaches_its_end(tmp_path):
    plan = plan_of(tmp_path, COMMAND + '[grid]\n"-x" = {from = 0.1, to = 0.3, step = 0.1}')
    assert plan.axes[0].values == (0.1, 0.2, 0.3)


def test_editing_a_profile_changes_the_keys(tmp_path):
    def key(rate):
        text = f'format = 1\nextends = "s5000"\nnic.link_rate = "{rate} Gb/s"'
        (tmp_path / "mine.toml").write_text(text)
        (job,) = jobs_of(plan_of(tmp_path, COMMAND + 'sim = "mine.toml"\n' + GRID))
        return Fingerprints(tmp_path, tmp_path / "out").key(job)

    assert key(100) == key(100) != key(200)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (COMMAND, "add a [grid]"),
        (GRID, "give either command"),
        ('command = "ib_writ_bw"\n' + GRID, "Did you mean 'ib_write_bw'"),
        ('command = "ib_write_bw \'open"\n' + GRID, "cannot split"),
        ('comand = "x"\n' + GRID, "Did you mean 'command'"),
        (COMMAND + "timeout = 0\n" + GRID, "timeout"),
        (COMMAND + "sim = 5\n" + GRID, "sim"),
        (COMMAND + "[grid]\nnic.link_rate = [400 Gb/s]", "straight quotes"),
        (COMMAND + "[grid]\nnic.link_rat = [1]", "Did you mean 'nic.link_rate'"),
        (COMMAND + "[grid]\nsize = [1]", 'write "--size"'),
        (COMMAND + '[grid]\n"-q" = []', "no values"),
        (COMMAND + '[grid]\n"-q" = [1, 1]', "twice"),
        (COMMAND + '[grid]\n"-q" = [[1]]', "is not text"),
        (COMMAND + '[grid]\n"-q" = {from = 1, to = 9, factor = 1}', "write a range"),
        (COMMAND + '[grid]\n"-q" = {from = 1, to = inf}', "limit"),
        (COMMAND + '[grid]\n"-q" = {from = 1, to = 999}\n"-s" = {from = 1, to = 999}', "limit"),
        ('program = "x.py"\n[grid]\nnic.mtu = [1024]', 'add sim = "s5000"'),
    ],
)
def test_a_mistake_is_named(tmp_path, body, cause):
    with pytest.raises(UsageError, match=r"sweep\.toml: ") as raised:
        plan_of(tmp_path, body)
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("first", "cause"),
    [("", "add `format = 1`"), ("format = 2", "format 2")],
)
def test_the_format_is_checked(tmp_path, first, cause):
    (tmp_path / "sweep.toml").write_text(f"{first}\n{COMMAND}{GRID}")
    with pytest.raises(UsageError, match=cause):
        load_plan(tmp_path / "sweep.toml", ["ib_write_bw"])


def test_a_command_of_two_words(tmp_path):
    path = write_sweep(tmp_path, 'command = "plan train llama-3-8b"\n[grid]\n"--gpus" = [8]')
    (job,) = jobs_of(load_plan(path, ["plan train"]))
    assert job.words == ("plan", "train", "llama-3-8b", "--gpus", "8")
