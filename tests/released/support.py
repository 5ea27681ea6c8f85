"""What each release showed its users and wrote for them.

`format1/` is of 0.1.0 (512e758) and `format2/` of 0.2.0 (99b0b90), after their profiles' formats.
Nothing in them may be edited to make a test pass: the code changes, or a migration is added.

| path | content |
|---|---|
| `examples/`, `blocks.md` | its new examples, and the new programs and files in its manual |
| `profiles/NAME.toml` | written by hand, or by its `calibrate` |
| `profiles/NAME.csv` | up to 60 of the fitted rows, with its prediction under `released` |
| `rows/` | what its benchmarks and its `parse` wrote |
| `parsed_rows.json` | what its `parse --json` read from each of those |
| `sweeps/`, `tuning/` | a sweep file with its results, and a tuning cache |
| `reports/` | what `accept`, `plan`, `selftest`, `emulate` and `--trace` wrote |

The fitted rows come from `musasim/measurements/data`, which has their sources, and from
`benchmarks/h100/bench.csv`, or name their own source. Those of `every-operation` are made up from
a formula, and those of `steps` and `runs` freely. All other figures are simulated. The folder that
a sweep's points name was changed to `/home/user`.
"""

import json
import re
import shlex
from pathlib import Path

import pytest

from musasim.cli.main import main

HERE = Path(__file__).parent
RELEASES = ["format1", "format2"]


def of_releases(*releases):
    return pytest.mark.parametrize("release", releases)


def block(name):
    """From the manual of the test's release."""
    blocks = re.findall(
        r"^## (.*?)\n\n```\w+\n(.*?)```", Path("blocks.md").read_text(), re.S | re.M
    )
    return dict(blocks)[name]


def output_of(line, capsys, status=0):
    capsys.readouterr()
    ended = main(shlex.split(line))
    output, errors = capsys.readouterr()
    assert ended == status, errors
    return output


def json_of(line, capsys):
    return json.loads(output_of(f"{line} --json", capsys))
