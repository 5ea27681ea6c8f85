"""Nothing that is typed for a profile is ignored, in a file, in --set or in a sweep."""

import pickle

import pytest

from musasim import Fault, UsageError
from musasim.cli.main import main
from musasim.collectives.task import ALGORITHMS
from musasim.hardware.loader import built_in_names, load_profile, parse_set_options
from musasim.hardware.parameters import (
    FIXED_NAMES,
    IMPLEMENTATIONS,
    LIBRARIES,
    NAMED_SECTIONS,
    SECTIONS,
)
from musasim.hardware.profile import Coverage, Provenance
from musasim.hardware.remarks import ProfileWarning
from musasim.hardware.schema import field_for, fields_of
from musasim.hardware.writer import profile_text
from musasim.sweep.jobs import jobs_of
from musasim.sweep.reader import load_plan

HEAD = 'format = 1\nextends = "s5000"\n'
NAMES = {"implementation": IMPLEMENTATIONS, **FIXED_NAMES}
TABLES = SECTIONS | {
    f"{prefix}.{NAMES[prefix][1]}": kind for prefix, kind in NAMED_SECTIONS.items()
}


def in_a_file(folder, key, value):
    table, _, name = key.rpartition(".")
    (folder / "ours.toml").write_text(f'{HEAD}[{table}]\n{name} = "{value}"\n')
    return load_profile(folder / "ours.toml")


def in_set(folder, key, value):
    return load_profile("s5000", parse_set_options([f"{key}={value}"]))


def in_overrides(folder, key, value):
    return load_profile("s5000", {key: value})


def in_a_sweep(folder, key, value, tables="[grid]"):
    text = f'format = 1\ncommand = "x"\nsim = "s5000"\n{tables}\n"{key}" = "{value}"\n'
    (folder / "grid.toml").write_text(text)
    return jobs_of(load_plan(folder / "grid.toml", ["x"]))


def in_a_sweeps_set(folder, key, value):
    return in_a_sweep(folder, key, value, "[grid]\n-q = [1]\n[set]")


everywhere = pytest.mark.parametrize(
    "give", [in_a_file, in_set, in_overrides, in_a_sweep, in_a_sweeps_set]
)


def misspelt(word):
    return word + word[-1]


def suggested(give, *arguments):
    with pytest.raises(UsageError, match="Did you mean") as caught:
        give(*arguments)
    return str(caught.value).partition("Did you mean '")[2].partition("'")[0]


def load(folder, text):
    (folder / "ours.toml").write_text(HEAD + text)
    return load_profile(folder / "ours.toml")


@everywhere
@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("step", [12, pytest.param(1, marks=pytest.mark.slow)])
def test_every_misspelt_key_and_table_is_refused(tmp_path, give, table, step):
    for name in list(fields_of(TABLES[table]))[:: 1 if give is in_set else step]:
        assert suggested(give, tmp_path, f"{table}.{misspelt(name)}", 1) == f"{table}.{name}"
    first, dot, rest = f"{table}.{name}".partition(".")
    assert suggested(give, tmp_path, misspelt(first) + dot + rest, 1) in (first, f"{table}.{name}")


@everywhere
@pytest.mark.parametrize("prefix", NAMED_SECTIONS)
def test_every_misspelt_name_of_a_table_is_refused(tmp_path, give, prefix):
    key = NAMED_SECTIONS[prefix].__struct_fields__[-1]
    for name in NAMES[prefix]:
        found = suggested(give, tmp_path, f"{prefix}.{misspelt(name)}.{key}", 1)
        assert found in (name, f"{prefix}.{name}.{key}")


def test_every_misspelt_part_of_a_file_is_refused(tmp_path):
    for name in ("extends", "description", "sources", "measured", "faults", *SECTIONS):
        assert suggested(load, tmp_path, f"[{misspelt(name)}]") == name
    for table, kind in (("faults", Fault), ("measured", Coverage)):
        for name in kind.__annotations__:
            assert suggested(load, tmp_path, f"[[{table}]]\n{misspelt(name)} = 1") == name
    for name in fields_of(Fault):
        assert suggested(lambda key: Fault("link_down", **{key: 1}), misspelt(name)) == name
    assert pickle.loads(pickle.dumps(Fault("link_down", nic=1))).nic == 1


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("nic.mtu = { valeu = 256 }", "value"),
        ('nic.mtu = { value = 256, kind = "mesured" }', "measured"),
        ('nic.mtu = { value = 256, source = "suvrey" }\n[sources]\nsurvey = "x"', "survey"),
        ('fabric.kind = "leaf_spine"', "leaf-spine"),
        ('[[measured]]\nwhat = "ib_writ_bw"\nbytes = [1, 2]', "ib_write_bw"),
    ],
)
def test_a_misspelt_value_is_refused(tmp_path, text, meant):
    assert suggested(load, tmp_path, text) == meant


def test_the_known_names_are_those_in_use():
    assert set(LIBRARIES) == {"all", *ALGORITHMS}
    shipped = {name for each in built_in_names() for name in load_profile(each).implementation}
    assert {name for name in shipped if name.startswith("musasim")} <= set(IMPLEMENTATIONS)


@pytest.mark.parametrize("name", ["mine", "musasim-mine", "cutlass", "cublas", "triton3", "torch"])
def test_users_may_name_an_implementation(tmp_path, name):
    key = f"implementation.{name}.memory_efficiency"
    for give in (in_a_file, in_overrides):
        assert give(tmp_path, key, 0.5).implementation[name].memory_efficiency == 0.5
    with pytest.raises(UsageError, match="unknown implementation"):
        in_set(tmp_path, key, 0.5)
    changed = load_profile(tmp_path / "ours.toml", parse_set_options([f"{key}=0.25"]))
    assert changed.implementation[name].memory_efficiency == 0.25


def test_calibrate_may_store_any_name(tmp_path):
    base = load_profile("s5000")
    fitted = base.with_values({"implementation.Triton.latency": 1e-6}, Provenance("fitted", "x"))
    (tmp_path / "ours.toml").write_text(profile_text(fitted, base, "s5000"))
    assert load_profile(tmp_path / "ours.toml").implementation["Triton"].latency == 1e-6


def test_setting_one_key_of_an_implementation_keeps_the_others(tmp_path):
    changed = in_set(tmp_path, "implementation.musasim-tiled-product.tail_loss", 0.5)
    code = changed.implementation_of("musasim-tiled-product")
    assert (code.tail_loss, code.matrix_efficiency) == (0.5, 0.46)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("key", "slip", "meant", "what_if"),
    [
        ("nic.link_rate", "400 GB/s", "400 Gb/s", "3200 Gb/s"),
        ("nic.link_rate", "200 GB/s", "200 Gb/s", "50 GB/s"),
        ("pcie.rate", "504 GB/s", "504 Gb/s", "64 GB/s"),
        ("gpu.memory_bandwidth", "1600 Gbps", "1600 GB/s", "50 GB/s"),
        ("gpu.memory", "80", "80 GiB", "80 B"),
    ],
)
def test_a_unit_slip_is_caught_and_a_what_if_is_not(tmp_path, key, slip, meant, what_if):
    for give in (in_set, in_overrides):
        assert suggested(give, tmp_path, key, slip) == meant
        assert give(tmp_path, key, what_if)
    with pytest.warns(ProfileWarning, match=f"Did you mean '{meant}'"):
        stored = in_a_file(tmp_path, key, slip)
    assert dict(stored.parameters())[key] == field_for(key).parse(slip)
    assert in_a_file(tmp_path, key, what_if)


@pytest.mark.parametrize("give", [in_a_file, in_set, in_overrides])
@pytest.mark.parametrize(
    ("key", "value"), [("fabric.core_oversubscription", 4), ("host.gpus_per_switch", 16)]
)
def test_a_setting_without_effect_is_taken_with_a_warning(tmp_path, give, key, value):
    with pytest.warns(ProfileWarning, match=f"{key} has no effect") as caught:
        assert dict(give(tmp_path, key, value).parameters())[key] == value
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_a_setting_may_be_inherited_unused_or_given_its_effect_later(tmp_path):
    load(tmp_path, "fabric.oversubscription = 4")
    assert load_profile(tmp_path / "ours.toml", {"fabric.kind": "switch"}).fabric.kind == "switch"
    (tmp_path / "ours.toml").write_text(HEAD + "fabric.leaves_per_pod = 4")
    assert load_profile(tmp_path / "ours.toml", {"fabric.kind": "three-tier"})


def test_a_key_may_not_have_two_values(tmp_path, capsys):
    twice = ["profile", "s5000", "--set", "nic.link_rate=200 Gb/s", "--set"]
    assert main([*twice, "nic.link_rate=200Gbps"]) == 0
    assert main([*twice, "nic.link_rate=100 Gb/s"]) == 1
    assert "set twice" in capsys.readouterr().err
    with pytest.raises(UsageError, match="set twice"):
        load(tmp_path, '"nic.mtu" = 256\n[nic]\nmtu = 512')
    assert main(["profile", "s5000", "--sim", "h100"]) == 1


HUGE = {
    "digits": f"x = {'9' * 5000}",
    "hexadecimal": f"x = 0x{'f' * 5000}",
    "parts": f"{'.'.join('a' * 300_000)} = 1",
    "arrays": f"x = {'[' * 5000}{']' * 5000}",
    "tables": f"x = {'{a=' * 200}1{'}' * 200}",
    "key": f"{'k' * 500_000} = 1",
    "quantity": f'timeout = "{"1" * 500_000} a b"',
}


@pytest.mark.parametrize("command", ["profile", "sweep"])
@pytest.mark.parametrize("kind", HUGE)
def test_huge_input_is_refused_in_a_line_that_names_the_file(tmp_path, capsys, command, kind):
    text = HUGE[kind].replace("timeout", "nic.latency") if command == "profile" else HUGE[kind]
    head = HEAD if command == "profile" else 'format = 1\ncommand = "bench"\n'
    (tmp_path / "ours.toml").write_text(head + text)
    assert main([command, str(tmp_path / "ours.toml")]) == 1
    said = capsys.readouterr().err
    assert "ours.toml" in said and len(said) < 400


def test_a_long_chain_of_profiles_loads(tmp_path):
    (tmp_path / "p1000.toml").write_text(HEAD + "nic.mtu = 256")
    for number in range(1000):
        (tmp_path / f"p{number}.toml").write_text(f'format = 1\nextends = "p{number + 1}.toml"')
    assert load_profile(tmp_path / "p0.toml").nic.mtu == 256


def test_text_from_a_web_page_reads_as_plain_text(tmp_path):
    assert load(tmp_path, "nic.link_rate\xa0= \u201c8\u202fGb/s\u201d").nic.link_rate == 1e9
    assert load(tmp_path, 'description = "\u201cA\u201d"').description == "\u201cA\u201d"
    (tmp_path / "grid.toml").write_text("format\xa0= 1\ncommand = \u201cx\xa0-b\u201d\ngrid.-q = 1")
    assert load_plan(tmp_path / "grid.toml", ["x"]).words == ("x", "-b")
    (tmp_path / "ours.toml").write_text(f"```toml\n{HEAD}nic.mtu = 256\n```\n")
    assert load_profile(tmp_path / "ours.toml").nic.mtu == 256
    assert field_for("nic.mtu").parse("4\xa0KiB") == 4096
