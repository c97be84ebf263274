"""What must be said of where some rows came from."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import pyarrow as pa

from shapelog._util.spelling import setting
from shapelog.core.run import OPS_MARK


def provenance_notes(rows: pa.Table) -> list[str]:
    columns = ["model", "suite", "gpu", "run", "execution"]
    runs = rows.select(columns).group_by(columns, use_threads=False).aggregate([]).to_pylist()
    notes = []
    if simulated := sum(run["execution"] == "simulated" for run in runs):
        some = f"{simulated} of the {len(runs)} selected runs were"
        notes.append(f"{some if len(runs) > 1 else 'this run was'} simulated")
    for run in runs:
        run["ops"] = run["run"].partition(OPS_MARK)[2]
    for key, kind, name in (
        ("gpu", "cards", "gpu"),
        ("ops", "op filters", "run"),
        ("suite", "suites", "suite"),
    ):
        if mixed := _mixed_model(runs, key):
            model, found = mixed
            listed = ", ".join(sorted(found))
            remedy = f"{setting(name)} picks one"
            notes.append(f"{model} is counted from several {kind} ({listed}); {remedy}")
    return notes


def _mixed_model(runs: list[dict[str, Any]], key: str) -> tuple[str, Collection[str]] | None:
    """A model whose runs differ in `key`, with the values that they have."""
    variants = defaultdict(set)
    for run in runs:
        variants[run["model"]].add(run[key] or "none")
    mixed = [model for model, found in variants.items() if len(found) > 1]
    return (max(mixed), variants[max(mixed)]) if mixed else None
