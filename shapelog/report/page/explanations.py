"""Each run's explanation as the page holds it, to show when that run is chosen."""

from dataclasses import replace
from typing import Any

import pyarrow.compute as pc

from shapelog.analysis.explaining import explanation_of
from shapelog.core.cards import card_named
from shapelog.query.select import Selected

_MOST_RUNS = 400
_FEW_RUNS = 8  # among more than these, a run that has no source lines is not worth the wait


def pack_explanations(selected: Selected, patterns: Selected | None) -> dict[str, Any]:
    """By run. Only a run on a known card has one."""
    rows = selected.rows.select(["run", "gpu"]).append_column(
        "has", selected.rows["origins"].is_valid()
    )
    runs = rows.group_by(["run", "gpu"], use_threads=False).aggregate([("has", "any")]).to_pylist()
    wanted = [run for run in runs if run["has_any"] or len(runs) <= _FEW_RUNS]
    names = [run["run"] for run in wanted if card_named(run["gpu"])][:_MOST_RUNS]
    selected, patterns = _only(selected, *names), patterns and _only(patterns, *names)
    return {
        name: _packed(_only(selected, name), patterns and _only(patterns, name)) for name in names
    }


def _only(selected: Selected, *runs: str) -> Selected:
    return replace(selected, rows=selected.rows.filter(pc.field("run").isin(runs or [""])))


def _packed(run: Selected, patterns: Selected | None) -> dict[str, Any]:
    found = explanation_of(run, patterns if patterns and len(patterns.rows) else None, None)
    return {
        "basis": found.basis,
        "wallUs": max(found.estimate.wall_us, found.time_us),
        "times": [[*time.place, time.phase, float(f"{time.time_us:.5g}")] for time in found.times],
        "memory": found.memory,
        "advice": [[one.kind, *one.place, one.saving_us, one.text] for one in found.advice],
    }
