"""Each run's explanation as the page holds it, to show when that run is chosen."""

from dataclasses import replace
from typing import Any

import pyarrow.compute as pc

from shapelog.analysis.explaining import explanation_of
from shapelog.core.cards import card_named
from shapelog.query.select import Selected, Selection, select_patterns

_MOST_RUNS = 400
_RUNS_AT_ONCE = 100  # whose origins are held
_FEW_RUNS = 8  # among more than these, a run that has no source lines is not worth the wait


def pack_explanations(selected: Selected) -> dict[str, Any]:
    """By run. Only a run on a known card has one."""
    runs = selected.rows.group_by(["run", "gpu"], use_threads=False).aggregate([]).to_pylist()
    names = [run["run"] for run in runs if card_named(run["gpu"])][:_MOST_RUNS]
    packed = {}
    for start in range(0, len(names), _RUNS_AT_ONCE):
        some = selected.whole_runs(names[start : start + _RUNS_AT_ONCE])
        patterns = select_patterns(some, Selection())
        for name in names[start : start + _RUNS_AT_ONCE]:
            run = _only(some, name)
            if len(runs) <= _FEW_RUNS or run.rows["origins"].null_count < len(run.rows):
                packed[name] = _packed(run, patterns and _only(patterns, name))
    return packed


def _only(selected: Selected, run: str) -> Selected:
    return replace(selected, rows=selected.rows.filter(pc.equal(selected.rows["run"], run)))


def _packed(run: Selected, patterns: Selected | None) -> dict[str, Any]:
    found = explanation_of(run, patterns if patterns and len(patterns.rows) else None, None)
    return {
        "basis": found.basis,
        "wallUs": max(found.estimate.wall_us, found.time_us),
        "times": [[*time.place, time.phase, float(f"{time.time_us:.5g}")] for time in found.times],
        "memory": found.memory,
        "advice": [[one.kind, *one.place, one.saving_us, one.text] for one in found.advice],
    }
