"""Finished points, a file each, so that no crash can cost more than the points still running."""

from __future__ import annotations

from pathlib import Path

import msgspec

from musasim.files import replacing
from musasim.interface.errors import UsageError
from musasim.perf.sweep.point import Job, Outcome

FORMAT = 1


class Store:
    def __init__(self, results: Path) -> None:
        self._folder = results / "points"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make {self._folder}: {error.strerror}; give -o") from None

    def save(self, key: str, job: Job, outcome: Outcome) -> None:
        saved = {"format": FORMAT, "job": job, "outcome": outcome}
        with replacing(self._folder / f"{key}.json") as file:
            file.write(msgspec.json.encode(saved))

    def forget(self, key: str) -> None:
        try:
            (self._folder / f"{key}.json").unlink(missing_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write in {self._folder}: {error.strerror}") from None

    def load(self, key: str) -> Outcome | None:
        """A point that succeeded. One that failed, or whose file is damaged, must run again."""
        path = self._folder / f"{key}.json"
        try:
            saved = msgspec.json.decode(path.read_bytes(), type=dict)
            version = saved["format"]
            outcome = msgspec.convert(saved["outcome"], Outcome) if version == FORMAT else None
        except (OSError, KeyError, msgspec.DecodeError):
            return None
        if outcome is None:
            raise UsageError(
                f"{path} has format {version!r}, and this release reads format {FORMAT}; "
                "give another folder with -o"
            )
        return outcome if outcome.error is None else None
