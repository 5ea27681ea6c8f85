"""`musasim link DIR`: perftest's eight names, for scripts that call them."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path

from musasim.cli.common import command_parser, print_json
from musasim.cli.main import PERFTEST_TOOLS
from musasim.files import write_text
from musasim.interface.errors import UsageError

_HEAD = "#!/bin/sh\n# Written by `musasim link`.\n"


def main(argv: list[str]) -> int:
    parser = command_parser("link", "Put perftest's eight commands in a folder, running musasim.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="it is made if it is missing")
    arguments = parser.parse_args(argv)
    paths = [arguments.folder / tool for tool in PERFTEST_TOOLS]
    try:
        for path in paths:
            if os.path.lexists(path) and not _is_ours(path):
                raise UsageError(
                    f"{path} exists and is not ours; remove it, or pick another folder"
                )
        arguments.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot use {arguments.folder}: {error.strerror}") from None
    for path in paths:
        # -P keeps the caller's folder off the import path.
        command = f'exec {shlex.quote(sys.executable)} -P -m musasim {path.name} "$@"\n'
        write_text(path, _HEAD + command, mode=0o777)
    if arguments.json:
        print_json([{"tool": path.name, "path": str(path)} for path in paths], simulated=False)
    else:
        folder = shlex.quote(str(arguments.folder.resolve()))
        print(f'Wrote {len(paths)} commands. To use them: export PATH={folder}:"$PATH"')
    return 0


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEAD)) == _HEAD.encode()
