"""The statuses that go with a selection, which tell of runs that left no rows."""

from collections.abc import Mapping

from shapelog.query.matching import wanted_sizes
from shapelog.query.notes import some_runs
from shapelog.query.select import NULL, RUN_FILTERS, Selected, Selection, wanted_names
from shapelog.store.status import RunStatus, read_statuses


def failed_runs(selected: Selected, selection: Selection) -> list[RunStatus]:
    """The selected runs that failed, and of which there is no log."""
    logged = set(selected.rows["run"].unique().to_pylist())
    statuses = selected_statuses(selected, selection)
    return [status for status in statuses if status.status == "failed" and status.run not in logged]


def failure_notes(failed: list[RunStatus]) -> list[str]:
    """A note on the runs that `failed_runs` gave, if there are any."""
    models = {status.run: status.model for status in failed}
    return (
        [f"{some_runs(models)} failed, and left no log; `shapelog status` says why"]
        if failed
        else []
    )


def selected_statuses(selected: Selected, selection: Selection) -> list[RunStatus]:
    """Those of the runs that pass the filters on runs. No filter on calls can judge a status."""
    statuses = read_statuses(selected.path) if selected.path.is_dir() else []
    return filter_statuses(statuses, selection, selected.run_names)


def filter_statuses(
    statuses: list[RunStatus], selection: Selection, others: Mapping[str, list[str]] | None = None
) -> list[RunStatus]:
    """A name is an error unless a status has it, or it is among the `others` of its column."""
    known = {
        column: sorted(
            {getattr(s, column) or NULL for s in statuses} | {*(others or {}).get(column, ())}
        )
        for column in RUN_FILTERS
    }
    for column, names in wanted_names(selection, known).items():
        statuses = [status for status in statuses if (getattr(status, column) or NULL) in names]
    for column in ("batch_size", "seq_len", "tp"):
        if (text := getattr(selection, column)) is not None:
            statuses = [s for s in statuses if getattr(s, column) in wanted_sizes(column, text)]
    return statuses
