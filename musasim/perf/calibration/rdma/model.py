"""perftest's rows, for calibrate, validate and check."""

from __future__ import annotations

from collections.abc import Sequence

from musasim.hardware.profile import Profile
from musasim.perf.calibration.contract import Point, Prediction, Predictor, RowModel, Unknown
from musasim.perf.calibration.rdma import runs
from musasim.perf.calibration.rdma.predicting import Runs, simulated
from musasim.perf.measurements import PerftestRow


class RdmaModel(RowModel[PerftestRow]):
    def predict(self, profile: Profile, rows: Sequence[PerftestRow]) -> list[Prediction | None]:
        return Runs(profile, rows)(profile)

    def predictor(self, profile: Profile, rows: Sequence[PerftestRow]) -> Predictor:
        return Runs(profile, rows)

    def run(self, profile: Profile, rows: Sequence[PerftestRow]) -> list[Prediction | None]:
        return [simulated(profile, row) for row in rows]

    def point(self, row: PerftestRow) -> Point | None:
        settings = runs.settings_of(row)
        if settings is None:
            return None
        what = settings.tool + (" -b" if settings.bidirectional else "")
        return Point(what, settings.size, settings.qps, "gpu" if settings.gpu else "host")

    def is_inside(self, profile: Profile, row: PerftestRow) -> bool:
        return runs.Port.of(row).applied_to(profile) is profile and super().is_inside(profile, row)

    def describe(self, row: PerftestRow) -> str:
        words = [row.tool or "perftest"]
        words += [f"-s {row.bytes}"] if row.bytes else []
        words += [f"-q {row.qps}"] if row.qps and row.quantity != "time" else []
        words += ["-b"] if row.bidirectional else []
        words += [f"({'far ' if runs.is_far(row) else ''}GPU)"] if runs.on_gpu(row) else []
        words += {"lat_avg": ["mean"], "lat_p99": ["99%"]}.get(row.metric, [])
        return " ".join(words)

    def built_in(self, row: PerftestRow) -> str | None:
        return "s5000" if "s5000" in f"{row.memory} {row.dataset}".lower() else None

    def unknowns(self, profile: Profile, rows: Sequence[PerftestRow]) -> Sequence[Unknown]:
        return ()


MODEL = RdmaModel()
