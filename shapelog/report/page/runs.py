"""The runs that the page lists: those of its rows, and those that failed or were skipped."""

from collections.abc import Sequence
from typing import Any

from shapelog.analysis.estimates import run_fits
from shapelog.core.cards import card_named, short_name
from shapelog.core.caveats import Caveat
from shapelog.core.run import OPS_MARK
from shapelog.query.notes import caveats_by_run
from shapelog.query.select import Selected
from shapelog.store.status import RunStatus

_SHARED = (  # by a run's rows and its status
    *("run", "model", "suite", "mode", "execution", "gpu"),
    *("precision", "batch_size", "seq_len", "tp"),
)


def pack_runs(selected: Selected, statuses: Sequence[RunStatus]) -> list[dict[str, Any]]:
    columns = [*_SHARED, "device", "dtype", "gpu_peak_bytes", "gpu_reserved_bytes"]
    logged = selected.rows.select(columns).group_by(columns, use_threads=False).aggregate([])
    runs = {run["run"]: run | {"status": "ok", "notes": []} for run in logged.to_pylist()}
    caveats = caveats_by_run(selected.rows)
    for name, run in runs.items():
        if card := card_named(run["gpu"]):
            run["card"] = short_name(card)
            run["fits"] = None if Caveat.PARTIAL in caveats.get(name, ()) else run_fits(run, card)
    for status in statuses:
        if status.status != "ok":
            runs.setdefault(status.run, {name: getattr(status, name) for name in _SHARED})
        if status.run in runs:
            runs[status.run] |= _outcome(status)
    for name, run in runs.items():
        run["only_ops"] = name.partition(OPS_MARK)[2]
    return list(runs.values())


def _outcome(status: RunStatus) -> dict[str, Any]:
    reason = status.fail_reason
    if status.status == "failed" and status.fail_type:
        reason = f"{status.fail_type}: {reason}"
    return {
        "status": status.status,
        "reason": reason,
        "notes": status.notes,
        "output": status.output,
    }
