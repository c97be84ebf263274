"""The statuses that go with a selection, which tell of runs that left no rows."""

import contextlib

from shapelog._util.errors import ShapeLogError
from shapelog._util.globs import match_names, split_list
from shapelog.query.matching import match_models, wanted_sizes
from shapelog.query.notes import some_runs
from shapelog.query.select import Selected, Selection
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
    kept = statuses
    for column in ("model", "mode", "suite", "gpu", "run"):
        if (wanted := getattr(selection, "models" if column == "model" else column)) is not None:
            known = {getattr(status, column) for status in statuses}
            known.update(selected.rows[column].unique().to_pylist())
            names = _matches(column, wanted, [name or "none" for name in known])
            kept = [status for status in kept if (getattr(status, column) or "none") in names]
    for column in ("batch_size", "seq_len", "tp"):
        if (wanted := getattr(selection, column)) is not None:
            sizes = wanted_sizes(column, wanted)
            kept = [status for status in kept if getattr(status, column) in sizes]
    return kept


def _matches(column: str, wanted: str, known: list[str]) -> set[str]:
    names: set[str] = set()
    for pattern in [wanted] if column == "run" else split_list(wanted):
        with contextlib.suppress(ShapeLogError):  # it may name only runs that have no status
            if column == "model":
                names.update(match_models([pattern], known))
            else:
                names.update(match_names(column, [pattern], known))
    return names


def filter_statuses(
    statuses: list[RunStatus], models: str, gpu: str | None, suite: str | None, **sizes: str | None
) -> list[RunStatus]:
    """Each filter is a comma-separated list. `sizes` are `batch_size`, `seq_len` and `tp`."""
    names = match_models(split_list(models), sorted({status.model for status in statuses}))
    kept = [status for status in statuses if status.model in names]
    for column, patterns in {"gpu": gpu, "suite": suite}.items():
        if patterns is not None:
            known = sorted({getattr(status, column) or "none" for status in statuses})
            names = match_names(column, split_list(patterns), known)
            kept = [status for status in kept if (getattr(status, column) or "none") in names]
    for column, text in sizes.items():
        if text is not None:
            wanted = wanted_sizes(column, text)
            kept = [status for status in kept if getattr(status, column) in wanted]
    return kept
