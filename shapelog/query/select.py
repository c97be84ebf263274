"""Choosing rows, and adding up each signature's calls across runs."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util import limits
from shapelog._util.errors import ShapeLogError, unknown
from shapelog._util.globs import match_names, split_list
from shapelog._util.spelling import setting
from shapelog.core.cards import Card
from shapelog.core.ops import related_ops, select_ops
from shapelog.core.ops.family import Sizes
from shapelog.core.ops.regions import FUSED, names_regions
from shapelog.core.signature import DTYPES, PHASES, Signature, short_dtype
from shapelog.costmodel.calls import Array
from shapelog.costmodel.shares import RowTimes, counts_per_step, row_times
from shapelog.costmodel.times import Workload
from shapelog.query.calls import CallTable, masks_of
from shapelog.query.matching import match_models, wanted_sizes
from shapelog.query.origins import in_modules
from shapelog.query.provenance import provenance_notes
from shapelog.query.regions import EagerWorkload, are_regions, in_wanted_phase
from shapelog.query.where import meet_conditions, row_sizes
from shapelog.store.columns import is_in, lists_hold
from shapelog.store.derive import apply_user_rules, parse_call
from shapelog.store.log_file import RowKind, open_log
from shapelog.store.places import STATUS_FOLDER, reference_folder
from shapelog.store.read import copy_notes, files_of, read_regions, read_rows
from shapelog.store.schema import SCHEMA
from shapelog.store.status import read_statuses

_ID = re.compile(r"[0-9a-f]{8,16}")  # an id, or enough of its start
_INDEX_COLUMNS = ["id", "op", "model", "mode", "suite", "gpu", "run", "phase"]  # read of every row
_PROVENANCE = "versions", "source_digest", "origins", "memory"  # read only where asked for
# The columns that neither estimates nor `call_stats` use.
DETAILS = (*_PROVENANCE, "signature", "module", "kernels", "precision")
RUN_FILTERS = ("model", "mode", "suite", "gpu", "run")  # the columns that pick runs by name
NULL = "none"  # how a filter names a null


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The filters that every reading command shares. Each is a comma-separated list."""

    ops: str = "all"  # OPS, or signature ids
    models: str | None = None
    mode: str | None = None
    phase: str | None = None
    suite: str | None = None
    gpu: str | None = None
    run: str | None = None
    batch_size: str | None = None
    seq_len: str | None = None
    tp: str | None = None
    input_dtype: str | None = None
    module: str | None = None
    where: str | None = None  # conditions on named sizes: m>=1024,k=768


@dataclass(frozen=True)
class Selected:
    """The rows that passed a `Selection`, and their times."""

    path: Path
    rows: pa.Table
    notes: list[str]  # what the user should know about this selection
    card: Card | None = None  # to estimate times on, in place of each run's own
    training_runs: frozenset[str] = frozenset()  # by all their calls, selected or not
    run_names: Mapping[str, list[str]] | None = None  # all that `RUN_FILTERS` could have named
    has_all_calls: bool = True  # of each of its runs

    @functools.cached_property
    def workload(self) -> Workload:
        return self.workload_of(self.rows)

    def workload_of(self, rows: pa.Table) -> Workload:
        kind = EagerWorkload if pc.any(are_regions(rows)).as_py() else Workload
        return kind(rows, functools.partial(parse_call, self.path))

    @functools.cached_property
    def counts_per_step(self) -> Array:
        """Each row's calls in one step of its run, which is what every time is for."""
        return counts_per_step(self.rows)

    @functools.cached_property
    def times(self) -> RowTimes:
        return row_times(self.rows, self.workload, self.card)

    @property
    def files(self) -> list[Path]:
        """The logs that were read, and their statuses."""
        statuses = (self.path / STATUS_FOLDER).glob("*.json")
        return [*files_of(self.path), *statuses]

    def whole_steps_us(self) -> float:
        """The estimated time of one step of each selected run, with all of its calls."""
        rows = read_rows(self.path, [name for name in SCHEMA.names if name not in DETAILS])
        rows = rows.filter(pc.is_in(rows["run"], self.rows["run"].unique()))
        whole = replace(self, rows=apply_user_rules(self.path, rows))
        return float(whole.times.estimated_us @ whole.counts_per_step)

    def whole_runs(self, runs: Sequence[str]) -> "Selected":
        """All the calls of some of its runs, with their origins."""
        columns = dict.fromkeys([*self.rows.column_names, "origins", "memory"])
        rows = apply_user_rules(self.path, read_rows(self.path, list(columns), runs=runs))
        return replace(self, rows=rows, has_all_calls=True)

    def call_stats(self) -> CallTable:
        """Each distinct signature once, the most called first."""
        calls = CallTable.of(self.path, self.rows, self.times)
        return replace(calls, training_runs=self.training_runs)

    def rows_of(self, signature: Signature) -> pa.Table:
        rows = self.rows.filter(pc.equal(self.rows["id"], signature.id))
        return rows.filter(pc.equal(masks_of(self.path, rows), signature.mask or ""))

    def keys(self) -> list[tuple[str, str | None]]:
        """The id and the kind of mask of each row."""
        masks = (mask or None for mask in masks_of(self.path, self.rows).to_pylist())
        return list(zip(self.rows["id"].to_pylist(), masks, strict=True))

    def named_by(self, ops: str) -> pa.ChunkedArray:
        """Whether OPS names each row."""
        names, ids, _ = _resolve_ops(self.path, ops, self.rows.select(["id", "op"]))
        return _are_named(self.rows, names, ids)

    def sizes(self) -> list[Sizes]:
        """The named sizes of each row."""
        return row_sizes(self.path, self.rows)


class _Sieve:
    """Filters a table a column at a time, so that it is never held twice."""

    def __init__(self, rows: pa.Table) -> None:
        self.rows = rows

    def keep(self, wanted: pa.ChunkedArray | pa.Array) -> None:
        columns, schema = self.rows.columns, self.rows.schema
        del self.rows
        for place, column in enumerate(columns):
            columns[place] = column.filter(wanted)
        self.rows = pa.Table.from_arrays(columns, schema=schema)


def selection_of(filters: Mapping[str, Any]) -> Selection:
    """From a Python function's keywords, whose values may also be numbers or lists."""
    texts = {}
    for name, value in filters.items():
        if name not in Selection.__dataclass_fields__:
            raise unknown("filter", name, Selection.__dataclass_fields__)
        if value is not None:
            texts[name] = ",".join(map(str, value if isinstance(value, list | tuple) else [value]))
    return Selection(**texts)


def is_id(term: str) -> bool:
    """Whether a term of OPS is an id, or the start of one."""
    return _ID.fullmatch(term) is not None


def select(
    path: Path,
    selection: Selection,
    beside: Path | None = None,
    without: Collection[str] = _PROVENANCE,
) -> Selected:
    """The rows of a log file or folder that pass the filters, `without` some columns.

    A name is an error if it is absent, both there and in the logs that they are read `beside`.
    """
    _check_row_count(path)
    if selection.module is not None:
        without = set(without) - {"module", "origins"}
    columns = [name for name in SCHEMA.names if name not in without]
    sieve, index, notes = _read_named_ops(path, selection, beside, columns)
    run_names = {column: _distinct(index[column]) for column in RUN_FILTERS}
    for column, names in wanted_names(selection, {**run_names, "phase": PHASES}).items():
        sieve.keep(is_in(sieve.rows[column].fill_null(NULL), names))
    for column in ("batch_size", "seq_len", "tp"):
        if (text := getattr(selection, column)) is not None:
            sizes = pa.array(wanted_sizes(column, text), pa.int64())
            sieve.keep(pc.is_in(sieve.rows[column], sizes))
    if selection.input_dtype is not None:
        sieve.keep(_have_input_dtype(sieve.rows, selection.input_dtype))
    if selection.module is not None:
        sieve.rows, partly = in_modules(sieve.rows, selection.module)
        notes += partly
    sieve.rows = apply_user_rules(path, sieve.rows)
    if selection.where is not None and sieve.rows.num_rows:
        passes, untested = meet_conditions(path, sieve.rows, selection.where)
        sieve.keep(passes)
        notes += untested
    notes = [*provenance_notes(sieve.rows), *copy_notes(path), *notes]
    trains = (pc.field("mode") == "train") | (pc.field("phase") == "backward")
    training_runs = _distinct(index.select(["run", "mode", "phase"]).filter(trains)["run"])
    of_calls = selection.phase, selection.input_dtype, selection.module, selection.where
    is_whole = selection.ops == "all" and not any(of_calls)
    return Selected(path, sieve.rows, notes, None, frozenset(training_runs), run_names, is_whole)


def select_patterns(calls: Selected, selection: Selection) -> Selected | None:
    """The fused patterns that pass these calls' filters, in both passes. None if none does."""
    path, without = calls.path, {*SCHEMA.names} - {*calls.rows.column_names}
    if calls.has_all_calls:  # then the filters only chose runs
        runs = calls.rows["run"].unique().to_pylist()
        rows = read_rows(path, calls.rows.column_names, kind=RowKind.REGIONS, runs=runs)
        rows = rows.filter(pc.field("family") == FUSED.name)
        return replace(calls, rows=rows, notes=[]) if len(rows) else None
    wanted = replace(selection, ops="fused", phase=selection.phase or "forward,backward")
    try:
        patterns = select(path, wanted, without=without)
    except ShapeLogError:  # the log has none, or a filter names what only calls have
        return None
    return patterns if len(patterns.rows) else None


def _check_row_count(path: Path) -> None:
    """From the footers of a folder's files. Each file is also checked by itself as it is opened."""
    files, count = files_of(path), 0
    for name in files if len(files) > 1 else ():
        with open_log(name) as (file, _):
            count += file.metadata.num_rows
    if count > limits.MAX_ROWS:
        raise ShapeLogError(
            f"{path} holds {count:,} rows, over the limit of {limits.MAX_ROWS:,}; "
            "name one of its files, or split the folder"
        )


def _read_named_ops(
    path: Path, selection: Selection, beside: Path | None, columns: list[str]
) -> tuple[_Sieve, pa.Table, list[str]]:
    """The rows that OPS names, the `_INDEX_COLUMNS` of all rows, and notes."""
    others = [read_rows(beside, _INDEX_COLUMNS)] if beside else []
    if selection.ops == "all" and not beside and (selection.models or selection.run):
        return _read_named_runs(path, selection, columns)
    if selection.ops == "all":
        rows = read_rows(path, columns)
        return _Sieve(rows), pa.concat_tables([rows.select(_INDEX_COLUMNS), *others]), []
    index = pa.concat_tables([read_rows(path, _INDEX_COLUMNS), *others])
    regions = SCHEMA.empty_table()
    if any(names_regions(term) or is_id(term) for term in split_list(selection.ops)):
        regions = read_regions(path)
        beside_regions = read_regions(beside) if beside else SCHEMA.empty_table()
        found = (rows.select(_INDEX_COLUMNS) for rows in (regions, beside_regions))
        index = pa.concat_tables([index, *found])
    ops, ids, notes = _resolve_ops(path, selection.ops, index)
    rows = read_rows(path, columns, ops | set(ids.values()))
    if ids:
        rows = rows.filter(_are_named(rows, ops, ids))
    if regions.num_rows:
        regions, left_out = in_wanted_phase(path, regions, ops, list(ids), selection.phase)
        rows, notes = pa.concat_tables([rows, regions.select(columns)]), [*notes, *left_out]
    return _Sieve(rows), index, notes


def _read_named_runs(
    path: Path, selection: Selection, columns: list[str]
) -> tuple[_Sieve, pa.Table, list[str]]:
    """No other run's rows are held, and the index has only a row for each phase of a run."""
    keys = [*RUN_FILTERS, "phase"]
    named = index = read_rows(path, keys).group_by(keys, use_threads=False).aggregate([])
    known = {column: _distinct(index[column]) for column in RUN_FILTERS}
    for column, names in wanted_names(selection, known).items():
        named = named.filter(is_in(named[column].fill_null(NULL), names))
    return _Sieve(read_rows(path, columns, runs=named["run"].to_pylist())), index, []


def _are_named(rows: pa.Table, ops: Iterable[str], ids: Iterable[str]) -> pa.ChunkedArray:
    return pc.or_(is_in(rows["op"], ops), is_in(rows["id"], ids))


def wanted_names(selection: Selection, known: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """For each of these columns that is filtered by name, the `known` values that pass."""
    names = {}
    for column, values in known.items():
        wanted = getattr(selection, "models" if column == "model" else column)
        if wanted is not None and column == "model":
            names[column] = _match_models(split_list(wanted), values)
        elif wanted is not None:  # a run's name can hold commas, in its list of ops
            patterns = [wanted] if column == "run" else split_list(wanted)
            names[column] = match_names(column, patterns, values)
    return names


def _match_models(patterns: list[str], known: Sequence[str]) -> list[str]:
    try:
        return match_models(patterns, known)
    except ShapeLogError as error:
        bundled = {status.model for status in read_statuses(reference_folder())} - set(known)
        if found := next((name for name in patterns if name in bundled), None):
            remedy = f"{setting('logs', 'reference')} reads the bundled ones, which have it"
            raise ShapeLogError(f"unknown model {found!r} in these logs; {remedy}") from error
        raise


def _distinct(column: pa.ChunkedArray) -> list[str]:
    return sorted(pc.unique(column.fill_null(NULL)).to_pylist())


def _have_input_dtype(rows: pa.Table, wanted: str) -> pa.Array:
    spelled = [short_dtype(name.replace("fp", "f")) for name in split_list(wanted)]
    dtypes = match_names("dtype", spelled, list(DTYPES))
    return pa.array(lists_hold(rows["input_dtypes"], dtypes))


def _resolve_ops(path: Path, ops: str, index: pa.Table) -> tuple[set[str], dict[str, str], list]:
    """The overloads that OPS names, the op of each id that it names, and pointers to kin."""
    available = _distinct(index["op"])
    op_by_id = {}
    for start in filter(is_id, split_list(ops)):
        found = index.filter(pc.starts_with(index["id"], start))
        key = _only_id(path, start, _distinct(found["id"]))
        op_by_id[key] = found["op"][0].as_py()
    names = ",".join(term for term in split_list(ops) if not is_id(term))
    chosen = select_ops(names, available, f"in {path}") if names or not op_by_id else []
    related = [
        f"{names} leaves out {', '.join(packets)}; `{family}` selects them too"
        for family, packets in related_ops(chosen, available).items()
    ]
    return set(chosen), op_by_id, related


def _only_id(path: Path, start: str, found: list[str]) -> str:
    if not found:
        raise ShapeLogError(f"no signature {start} in {path}; name its logs with {setting('logs')}")
    if len(found) > 1:
        raise ShapeLogError(f"{start} starts several ids; name {' or '.join(found[:3])}")
    return found[0]
