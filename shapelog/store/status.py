"""How each run went, kept as JSON in the `_runs` folder of its logs."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shapelog._util.atomic import atomic, prepare_folder
from shapelog._util.errors import ShapeLogError, first_line
from shapelog.core.run import Run
from shapelog.store.places import STATUS_FOLDER

_FORMAT = 3


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    """How one run went. Its fields are the keys of `status --json`."""

    model: str
    mode: str | None
    status: str  # ok, skipped or failed
    precision: str | None = None
    seconds: float = 0.0
    fail_type: str | None = None
    fail_reason: str | None = None  # also why it was skipped
    suite: str
    run: str
    execution: str
    gpu: str | None = None
    batch_size: int | None = None
    seq_len: int | None = None
    tp: int | None = None
    calls: int | None = None
    signatures: int | None = None
    steps: int | None = None
    peak_bytes: int | None = None  # of the worker's own memory, on the host
    gpu_peak_bytes: int | None = None
    gpu_reserved_bytes: int | None = None
    compile_seconds: float | None = None  # these three are as in `Compilation`
    graph_breaks: int | None = None
    recompiles: int | None = None
    source: str | None = None  # as in `Run`
    caveats: list[str] = field(default_factory=list)
    notes: list[str] = field(
        default_factory=list
    )  # what was given up, such as a precision, and why
    versions: dict[str, str] = field(default_factory=dict)
    finished: str = ""  # ISO 8601, in UTC
    log_file: str | None = None
    output: str = ""  # the end of what a failed run printed


def _path(folder: Path, asked: Run) -> Path:
    """Named by what was asked for, since a run's own sizes are known only once it is built."""
    return folder / STATUS_FOLDER / f"{asked.file_stem}.json"


def save_status(folder: Path, asked: Run, status: RunStatus) -> None:
    """It joins the statuses of the other logs that the same request has left in the folder."""
    others = [kept for kept in statuses_with_logs(folder, asked) if kept.run != status.run]
    write_statuses(_path(folder, asked), [status, *others])


def statuses_with_logs(folder: Path, asked: Run) -> list[RunStatus]:
    """Those of the request's earlier runs whose logs the folder still holds."""
    earlier = _read_if_sound(_path(folder, asked))
    return [status for status in earlier if (folder / (status.log_file or "")).is_file()]


def amend_statuses(folder: Path, run_name: str, changes: Mapping[str, Any] | None) -> None:
    """Change what is said of a run. With None, its statuses go."""
    for path in (folder / STATUS_FOLDER).glob("*.json"):
        statuses = _read_if_sound(path)
        if own := [status for status in statuses if status.run == run_name]:
            kept = [dataclasses.replace(status, **changes) for status in own] if changes else []
            write_statuses(path, kept + [status for status in statuses if status not in own])


def write_statuses(path: Path, statuses: list[RunStatus]) -> None:
    prepare_folder(path.parent)
    document = {"format": _FORMAT, "runs": [dataclasses.asdict(status) for status in statuses]}
    with atomic(path) as draft:
        draft.write_text(json.dumps(document, indent=1) + "\n")


def merged_status_file(folder: Path) -> Path:
    return folder / STATUS_FOLDER / "merged.json"


def earlier_status(folder: Path, asked: Run) -> RunStatus | None:
    """How the same request last went. A damaged status is as good as none: the run is redone."""
    return next(iter(_read_if_sound(_path(folder, asked))), None)


def read_statuses(folder: Path) -> list[RunStatus]:
    """The latest status of each run."""
    found = [status for path in (folder / STATUS_FOLDER).glob("*.json") for status in _read(path)]
    latest = {status.run: status for status in sorted(found, key=lambda status: status.finished)}
    return sorted(latest.values(), key=_listing_order)


def gpu_peaks(folder: Path) -> dict[str, int]:
    """By run, for the logs of formats 1 and 2, which lack theirs. A damaged status gives none."""
    found = [s for path in (folder / STATUS_FOLDER).glob("*.json") for s in _read_if_sound(path)]
    by_age = sorted(found, key=lambda status: status.finished)
    return {s.run: s.gpu_peak_bytes for s in by_age if isinstance(s.gpu_peak_bytes, int)}


def _listing_order(status: RunStatus) -> tuple:
    sizes = [size or 0 for size in (status.tp, status.batch_size, status.seq_len)]
    return status.model.lower(), status.mode != "train", status.mode or "", sizes, status.run


def _read_if_sound(path: Path) -> list[RunStatus]:
    try:
        return _read(path)
    except ShapeLogError:
        return []


def _read(path: Path) -> list[RunStatus]:
    try:
        document = json.loads(path.read_bytes())
        if document["format"] > _FORMAT:
            raise ShapeLogError(f"{path} is in a newer format than this shapelog reads; upgrade it")
        known = {field.name for field in dataclasses.fields(RunStatus)}
        return [RunStatus(**{k: run[k] for k in known if k in run}) for run in document["runs"]]
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise ShapeLogError(
            f"{path} is not a run status ({first_line(error, 120)}); delete it and harvest again"
        ) from error
