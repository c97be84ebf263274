"""What must be said beside the times or the memory of some rows."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util.text import percent, plural
from shapelog.core.caveats import Bearing, bearing_on
from shapelog.core.ops import packet_of
from shapelog.core.run import OPS_MARK
from shapelog.costmodel.calls import Array, codes
from shapelog.costmodel.shares import counts_per_step
from shapelog.query.select import Selected
from shapelog.store.columns import take_rows

_MOST_SENTENCES = 4  # of more caveats than this, only those that mean missing calls are explained
_MOST_OPS = 4


def some_runs(models: Mapping[str, str]) -> str:
    """`the run of bert`, or `3 runs`. It takes each run's model."""
    return f"the run of {min(models.values())}" if len(models) == 1 else f"{len(models):,} runs"


def runs_of(rows: pa.Table, *columns: str) -> list[dict]:
    """Each run's name and model, and these other columns that its rows share."""
    _, first_rows = np.unique(codes(rows["run"])[1], return_index=True)
    return take_rows(rows.select(["run", "model", *columns]), first_rows).to_pylist()


def caveats_by_run(rows: pa.Table) -> dict[str, list[str]]:
    """The caveats of any of each run's rows, sorted. A run that has none is left out."""
    runs, places = codes(rows["run"])
    lists = rows["caveats"].combine_chunks()
    owners = places[pc.list_parent_indices(lists).to_numpy()]
    pairs = pa.table({"run": owners, "caveat": pc.list_flatten(lists)}).drop_null()
    # A thread of Arrow's that still holds NumPy's memory as Python exits would abort the process.
    by_run = pairs.group_by("run", use_threads=False)
    distinct = by_run.aggregate([("caveat", "distinct")]).to_pylist()
    return {runs[row["run"]]: sorted(row["caveat_distinct"]) for row in distinct}


def caveat_notes(rows: pa.Table, figures: Bearing) -> list[str]:
    """One for each caveat that bears on `figures`, and for runs that hold only some ops."""
    runs, caveats = runs_of(rows, *{"logged_share"} & {*rows.column_names}), caveats_by_run(rows)
    found = bearing_on(set().union(*caveats.values()), figures)
    notes, only_named = [], []
    for caveat in found:
        models = {run["run"]: run["model"] for run in runs if caveat in caveats.get(run["run"], ())}
        if len(found) > _MOST_SENTENCES and not caveat.bearing & Bearing.LACKS_CALLS:
            only_named.append(f"{caveat} ({plural(len(models), 'run')})")
        else:
            notes.append(f"caveat `{caveat}`, of {some_runs(models)}: {caveat.sentence}")
    if only_named:
        notes.append(f"caveats that the manual explains: {', '.join(only_named)}")
    for run in runs:
        if run.get("logged_share") is not None and "incomplete" in caveats.get(run["run"], ()):
            share = percent(run["logged_share"])
            notes.append(f"the calls of {run['model']} cover only {share} of its trace's GPU time")
    if filtered := {run["run"]: run["model"] for run in runs if OPS_MARK in run["run"]}:
        notes.append(f"only some ops of {some_runs(filtered)} were recorded, so others are missing")
    return notes


def unpriced_notes(rows: pa.Table, is_unpriced: Array) -> list[str]:
    """Names the ops of these rows, the most called first."""
    calls: Counter[str] = Counter()
    ops = rows["op"].filter(pa.array(is_unpriced, pa.bool_())).to_pylist()
    for op, count in zip(ops, counts_per_step(rows)[is_unpriced], strict=True):
        calls[packet_of(op)] += count
    if not (names := [op for op, _ in (+calls).most_common()]):
        return []
    return [
        f"unpriced: the time of {some_ops(names)} is unknown, so only their memory traffic is "
        "counted; a cost rule can price them"
    ]


def some_ops(names: Collection[str]) -> str:
    """The first few, and how many others there are."""
    more = len(names) - _MOST_OPS
    listed = ", ".join(list(names)[:_MOST_OPS])
    return f"{listed} and {plural(more, 'more op')}" if more > 0 else listed


def time_notes(selected: Selected) -> list[str]:
    """All that bears on the times of a selection's calls, and on their shares."""
    rows, times = selected.rows, selected.times
    notes = [*times.notes, *caveat_notes(rows, Bearing.TIME)]
    notes += unpriced_notes(rows, times.is_unpriced)
    if (selected.counts_per_step != rows["count"].to_numpy()).any():
        notes.append("calls are counted over the whole log, and times and shares over one step")
    return notes
