"""Adding a run beside earlier ones, so that no good log is lost and no call is counted twice."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock

from shapelog._util.atomic import prepare_folder
from shapelog._util.errors import ShapeLogError
from shapelog.core.caveats import Caveat
from shapelog.core.run import OPS_MARK, Entry, Run, is_own_file
from shapelog.store.columns import lists_hold
from shapelog.store.log_file import RowKind, open_log, read_file, runs_in
from shapelog.store.migrate import migrate, migrate_folder
from shapelog.store.places import STATUS_FOLDER, log_files
from shapelog.store.schema import SCHEMA
from shapelog.store.status import amend_statuses
from shapelog.store.write import write_log

_ASIDE_FOLDER = "_partial"  # readers of a folder's table pass over names like this


class RealRunKept(ShapeLogError):
    """A simulated run would have replaced a real one."""

    def __init__(self) -> None:
        super().__init__("a real run of the same name is kept; --force replaces it")


@dataclass(frozen=True)
class Stored:
    """Where a run went, and what the user should hear of it."""

    run: Run  # under the name that it got
    path: Path
    is_set_aside: bool  # kept out of the folder's table, which has a better log of the same work
    notes: list[str]


@dataclass(frozen=True)
class _Earlier:
    """A run that a folder already holds."""

    path: Path
    name: str
    model: str
    device: str
    gpu: str | None
    execution: str
    is_partial: bool
    ops: set[str]  # those that it has rows of

    @property
    def op_filter(self) -> str | None:
        return self.name.partition(OPS_MARK)[2] or None


def save_log(path: Path, run: Run, entries: Sequence[Entry]) -> Path:
    """Write a run to the file that a user named. Gives where it went.

    A partial run takes the place of nothing but another partial one, or an empty log.
    """
    if Caveat.PARTIAL in run.caveats and path.exists() and not _is_expendable(path):
        path = path.parent / _ASIDE_FOLDER / path.name
        prepare_folder(path.parent)
    write_log(path, run, entries)
    return path


def _is_expendable(path: Path) -> bool:
    try:
        return bool(lists_hold(read_file(path, ["caveats"])["caveats"], [Caveat.PARTIAL]).all())
    except ShapeLogError:  # it may be a newer log, or no log at all
        return False


def store_run(folder: Path, run: Run, entries: Sequence[Entry], force: bool = False) -> Stored:
    """Store a run in a prepared folder, in place of the earlier logs of the same calls."""
    with FileLock(folder / STATUS_FOLDER / ".naming.lock"):
        schemas = migrate_folder(folder)
        if run.execution == "imported":
            run = _as_first_imported(folder, run)
        named = with_free_name(folder, run)
        path, notes = _path(folder, named), []
        if named.name != run.name:
            notes.append(f"kept {run.name} of another command line; this is {named.name}")
        ops = {entry.signature.op for entry in entries}
        rivals = [earlier for earlier in _from_source(folder, run) if _overlap(earlier, run, ops)]

        if better := next((earlier for earlier in rivals if _is_better(earlier, run)), None):
            path = _path(folder / _ASIDE_FOLDER, named)
            prepare_folder(path.parent)
            write_log(path, named, entries)
            kind = "partial" if Caveat.PARTIAL in run.caveats else "filtered"
            notes.append(f"kept the whole run {better.name}, and set this {kind} one aside: {path}")
            return Stored(named, path, True, notes)
        was_real = any(earlier.execution == "real" for earlier in rivals)
        if was_real and run.execution == "simulated" and not force:
            raise RealRunKept

        if path.exists():
            notes.append(f"replaced the earlier run {named.name}")
        schemas.pop(path, None)
        write_log(path, named, entries, _users_columns(list(schemas.values())))
        for earlier in rivals:
            if earlier.path != path and is_own_file(earlier.path, earlier.name):
                notes.append(_withdraw(earlier, run, ops))
    return Stored(named, path, False, notes)


def _users_columns(schemas: list[pa.Schema]) -> list[pa.Field]:
    """Those that the user has added to all other logs. DuckDB needs them in a new one too."""
    added = [[column for column in schema if column.name not in SCHEMA.names] for schema in schemas]
    return [column for first in added[:1] for column in first if all(column in a for a in added)]


def _from_source(folder: Path, run: Run) -> Iterator[_Earlier]:
    """The runs of the same script or file. Those without a source go by their names alone."""
    facts = ["model", "device", "gpu", "execution"]
    for path in log_files(folder):
        for name, source in runs_in(path).items():
            if source != run.source or (source is None and not _is_named_like(name, run)):
                continue
            rows = read_file(path, ["run", "op", "caveats", *facts], kind=RowKind.BOTH)
            rows = rows.filter(pc.field("run") == name)
            [first] = rows.select(facts).slice(0, 1).to_pylist()
            is_partial = bool(lists_hold(rows["caveats"], [Caveat.PARTIAL]).any())
            ops = set(pc.unique(rows["op"]).to_pylist())
            yield _Earlier(path, name, **first, is_partial=is_partial, ops=ops)


def _is_named_like(name: str, run: Run) -> bool:
    """But for the filter of ops, and the suffix that a source may get."""
    unfiltered = replace(run, ops=None)
    return name.partition(OPS_MARK)[0] in (unfiltered.name, with_source_suffix(unfiltered).name)


def _overlap(earlier: _Earlier, run: Run, ops: set[str]) -> bool:
    """Whether two runs of one source would count the same calls."""
    if run.execution == "imported":
        return True
    # A script that ends before it reaches the GPU is named as a run on the CPU.
    ended_on_cpu = (earlier.is_partial and earlier.device == "cpu") or (
        Caveat.PARTIAL in run.caveats and run.device == "cpu"
    )
    if ended_on_cpu and earlier.execution == run.execution:
        run = replace(run, device=earlier.device, gpu=earlier.gpu)
    shares_ops = not run.ops or earlier.op_filter in (None, run.ops) or bool(ops & earlier.ops)
    return shares_ops and _is_named_like(earlier.name, run)


def _is_better(earlier: _Earlier, run: Run) -> bool:
    is_narrower = bool(run.ops) and earlier.op_filter is None
    return not earlier.is_partial and (Caveat.PARTIAL in run.caveats or is_narrower)


def _withdraw(earlier: _Earlier, run: Run, ops: set[str]) -> str:
    """Take out of an earlier log what the new run holds, and say so."""
    folder = earlier.path.parent
    if run.ops and earlier.op_filter != run.ops:
        is_other_op = ~pc.field("op").isin(list(ops))
        left = read_file(earlier.path, ["op", "id", "count"]).filter(is_other_op)
        if left.num_rows:
            migrate(earlier.path, keep=is_other_op)
            calls, signatures = pc.sum(left["count"]).as_py(), len(pc.unique(left["id"]))
            amend_statuses(folder, earlier.name, {"calls": calls, "signatures": signatures})
            return f"the earlier run {earlier.name} keeps only the ops that this one lacks"
    earlier.path.unlink()
    amend_statuses(folder, earlier.name, None)
    return f"replaced the earlier run {earlier.name}"


def _as_first_imported(folder: Path, run: Run) -> Run:
    """A file that comes again, under whichever name, keeps the source and name that it had."""
    for path in log_files(folder):
        with open_log(path) as (_, header):
            known = tuple(map(str, header.get("fingerprints") or ()))
        pairs = map(sorted, itertools.product(known, run.fingerprints))
        if any(longer.startswith(shorter) for shorter, longer in pairs) and runs_in(path):
            run = replace(run, source=next(iter(runs_in(path).values())), fingerprints=known)
            break
    return next((replace(run, model=earlier.model) for earlier in _from_source(folder, run)), run)


def has_log(folder: Path, run: Run) -> bool:
    """Whether the folder holds a log under this run's name."""
    return _path(folder, run).exists()


def with_free_name(folder: Path, run: Run) -> Run:
    """A run keeps its plain name unless another source holds that, or it had a suffix before."""
    suffixed = with_source_suffix(run)
    is_taken = has_log(folder, run) and set(runs_in(_path(folder, run)).values()) - {run.source}
    return suffixed if is_taken or has_log(folder, suffixed) else run


def with_source_suffix(run: Run) -> Run:
    """The run as it is named where another source holds its plain name."""
    if run.source is None:
        return run
    return replace(run, suffix="-".join(filter(None, (run.suffix, run.source[:8]))))


def _path(folder: Path, run: Run) -> Path:
    return folder / f"{run.file_stem}.parquet"
