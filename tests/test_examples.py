import runpy
import sys

import pytest

from tests.support import ROOT

GPUDIRECT = ROOT / "examples" / "gpudirect.py"


@pytest.mark.parametrize("options", [[], ["--peer-memory"]])
def test_gpudirect_on_the_simulator(options, monkeypatch, capsys):
    monkeypatch.setenv("MUSASIM_SIM", "s5000")
    monkeypatch.setattr(sys, "argv", [str(GPUDIRECT), *options])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(GPUDIRECT), run_name="__main__")
    assert not ended.value.code
    assert f"is {sum(range(1 << 16))}" in capsys.readouterr().out
