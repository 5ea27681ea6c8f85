import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from musasim import MusasimError, UsageError
from musasim.cli.main import main
from musasim.hardware.loader import built_in_names, load_profile
from musasim.hardware.schema import field_for
from musasim.hardware.units import parse_quantity

HEAD = 'format = 1\nextends = "s5000"\n'


def load(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "mine.toml"
    path.write_bytes(text.encode(encoding))
    return load_profile(path)


@pytest.mark.parametrize(
    ("text", "dimension", "value"),
    [
        ("400 Gb/s", "bit rate", 50e9),
        ("400Gbps", "bit rate", 50e9),
        ("50 GB/s", "bit rate", 50e9),
        ("1.6 TB/s", "bandwidth", 1.6e12),
        ("1 GiB/s", "bandwidth", 2**30),
        ("6.3 \N{MICRO SIGN}s", "time", 6.3e-6),
        ("60\N{NO-BREAK SPACE}MiB", "size", 60 << 20),
        (4096, "size", 4096),
        ("4:1", "number", 4),
        ("3:2", "number", 1.5),
        ("83%", "number", 0.83),
        ("0", "time", 0),
    ],
)
def test_quantities(text, dimension, value):
    assert parse_quantity(text, dimension) == pytest.approx(value)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("nic.linkrate", "1 Gb/s", "Did you mean 'nic.link_rate'"),
        ("link_rate", "1 Gb/s", "Did you mean 'nic.link_rate'"),
        ("nic.link_rate", "100", "needs a unit, as in '100 Gb/s'"),
        ("nic.link_rate", "100 gb/s", "Did you mean 'Gb/s'"),
        ("nic.link_rate", "100 us", "not a unit of bit rate"),
        ("nic.link_rate", "fast", "like '2.5 Gb/s'"),
        ("nic.link_rate", "1,5 Gb/s", "like '2.5 Gb/s'"),
        ("nic.link_rate", "-1 Gb/s", "at least"),
        ("nic.link_rate", "0 Gb/s", "at least"),
        ("nic.link_rate", "nan Gb/s", "not a bit rate"),
        ("nic.link_rate", "1e999 Gb/s", "too large"),
        ("nic.link_rate", "unlimited", "at most"),
        ("nic.mtu", "1500", "256, 512, 1024, 2048, 4096"),
        ("host.gpus", "2.5", "whole number"),
        ("fabric.routing", "random", "ecmp, spray"),
        ("gpu.dmabuf", "maybe", "true, false"),
    ],
)
def test_a_bad_override_names_the_mend(key, value, words):
    with pytest.raises(UsageError, match=words) as caught:
        load_profile("s5000", {key: value})
    assert key in str(caught.value)


@pytest.mark.parametrize("name", built_in_names())
def test_every_value_reads_back_from_its_text(name):
    for key, value in load_profile(name).parameters():
        field = field_for(key)
        assert field.meaning, key
        expected = pytest.approx(value, rel=1e-5) if isinstance(value, float) else value
        assert field.parse(field.format(value)) == expected, key


def test_each_figure_of_the_s5000_has_a_source():
    profile = load_profile("s5000")
    for key, origin in profile.provenance.items():
        assert origin.source != "s5000.toml", key
        assert origin.kind == "assumed" or "https://" in origin.source, key


def test_a_profile_extends_a_file_beside_it(tmp_path):
    (tmp_path / "base.toml").write_text(HEAD + 'nic.link_rate = "200 Gb/s"\nnic.mtu = 2048\n')
    entry = '{ value = 4096, kind = "measured", source = "ibv_devinfo" }'
    profile = load(tmp_path, f'format = 1\nextends = "base.toml"\n[nic]\nmtu = {entry}\n')
    assert (profile.nic.link_rate, profile.nic.mtu, profile.gpu.processors) == (25e9, 4096, 60)
    kinds = [
        profile.origin(key).kind for key in ("nic.link_rate", "nic.mtu", "gpu.memory_bandwidth")
    ]
    assert kinds == ["assumed", "measured", "vendor"]


def test_a_change_makes_every_result_an_extrapolation():
    def covers(**overrides):
        return load_profile("s5000", overrides).covers("ib_write_bw", 8192, 16)

    assert covers()
    assert covers(**{"nic.link_rate": "400 Gb/s"})
    assert not covers(**{"nic.link_rate": "100 Gb/s"})
    assert not load_profile("s5000").covers("ib_write_bw", 65536, 16)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_profile_saved_on_windows(tmp_path, encoding):
    text = (HEAD + 'nic.latency = "2 \N{MICRO SIGN}s"\n').replace("\n", "\r\n")
    assert load(tmp_path, text, encoding).nic.latency == 2e-6


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('extends = "s5000"', "add `format = 3`"),
        ('format = 4\nextends = "s5000"', "later musasim"),
        ("format = 1", 'add `extends = "s5000"`'),
        ('format = 1\nextend = "s5000"', "Did you mean 'extends'"),
        ('format = 1\nextends = "s500"', "Did you mean 's5000'"),
        ('format = 1\nextends = "mine.toml"', "extends itself"),
        ("format = 1\nextends = 5", "extends"),
        (HEAD + "[nic]\nlink_rate = 100 Gb/s", "line 4"),
        (HEAD + "[nic]\nlink_rate = 100", "needs a unit"),
        (HEAD + "[nics]\nmtu = 256", "Did you mean 'nic'"),
        (HEAD + 'nic.mtu = { value = 256, kind = "guessed" }', "guessed"),
        (HEAD + 'nic.mtu = { value = 256, note = "x" }', "unknown key 'note'"),
        (HEAD + '[[faults]]\nkind = "link_down"\nwhen = "1 s"', "when"),
        (HEAD + "[[faults]]\nhost = 1", "needs a `kind`"),
        (HEAD + '[faults]\nkind = "link_down"', "two pairs of brackets"),
        (HEAD + "[[measured]]\nwhat = 1", "measured"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, text, words):
    with pytest.raises(UsageError, match=words) as caught:
        load(tmp_path, text)
    assert "mine.toml" in str(caught.value)


VALUES = st.sampled_from(["1", "-1", "1e400", "nan", "true", '"x"', "[1]", "{}", "1979-05-27"])
KEYS = ["format", "extends", "sources", "faults", "measured", "nic", "nic.mtu", "nic.mtu.value"]


@given(st.dictionaries(st.sampled_from([*KEYS, "gpu.name", "implementation.x"]), VALUES))
def test_no_file_gives_a_traceback(tmp_path_factory, entries):
    entries = {"format": "1", "extends": '"s5000"'} | entries
    text = "\n".join(f"{key} = {value}" for key, value in entries.items())
    try:
        assert load(tmp_path_factory.mktemp("profile"), text).nic.link_rate > 0
    except MusasimError as error:
        assert "mine.toml" in str(error)


def test_a_stored_profile_of_format_1_still_opens():
    profile = load_profile(Path(__file__).with_name("format-1.toml"))
    assert (profile.nic.link_rate, profile.fabric.oversubscription) == (25e9, 4)
    assert profile.origin("nic.mtu").source == "ibv_devinfo on node7"
    assert profile.implementation["mine"].matrix_efficiency == 0.5
    assert profile.covers("ib_read_lat", 64, memory="host")
    assert (profile.faults[0].at, profile.faults[0].factor) == (2e-3, 0.25)


def test_the_command_lists_and_shows(capsys):
    assert main(["profile"]) == 0
    assert "ideal-400g" in capsys.readouterr().out
    assert main(["profile", "s5000", "--set", "nic.link_rate=100 Gb/s", "--json"]) == 0
    rows = {row["key"]: row for row in json.loads(capsys.readouterr().out)["rows"]}
    assert (rows["nic.link_rate"]["text"], rows["nic.link_rate"]["source"]) == ("100 Gb/s", "--set")
    assert main(["profile", "s5001"]) == 1
    assert "Did you mean 's5000'" in capsys.readouterr().err


def test_the_command_shows_the_library_values_that_runs_use(capsys):
    assert main(["profile", "s5000", "--json"]) == 0
    rows = {row["key"]: row["value"] for row in json.loads(capsys.readouterr().out)["rows"]}
    assert rows["library.alltoall.call_time"] == rows["library.all.call_time"] > 0


@pytest.mark.parametrize("command", [["ib_write_bw"], ["collective", "all_reduce"], ["matrix"]])
def test_a_trace_does_not_replace_the_profile(command, tmp_path, capsys):
    path, text = tmp_path / "mine.toml", 'format = 1\nextends = "s5000"\n'
    path.write_text(text)
    assert main([*command, "--sim", str(path), "--trace", str(path)]) == 1
    assert f"would overwrite {path}, one of the inputs" in capsys.readouterr().err
    assert path.read_text() == text
