"""Reading one log file of any format, whichever tool saved it last, as today's columns."""

import base64
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from enum import Flag, auto
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shapelog._util.atomic import until_changed
from shapelog._util.limits import check_parquet_size
from shapelog.core.ops.families import RULES_VERSION
from shapelog.store.columns import conform, is_in
from shapelog.store.derive import SOURCE_COLUMNS, derive, with_column
from shapelog.store.parquet import open_parquet
from shapelog.store.places import STATUS_FOLDER
from shapelog.store.schema import (
    ADDED_IN_FORMAT_2,
    ADDED_IN_FORMAT_3,
    COST_COLUMNS,
    DESCRIPTIVE_COLUMNS,
    FORMAT,
    FORMAT_1,
    SCHEMA,
)
from shapelog.store.status import gpu_peaks

FOOTER_PATTERNS = b"shapelog.fused"  # where format 2 keeps its patterns, as Parquet in base64
_ESSENTIAL = ("op", "args", "count")  # all else can be derived, or done without
_NEVER_NULL = (*_ESSENTIAL, "run", "model", "id", "family", "signature")
_ROWS_AT_ONCE = 1 << 15  # small chunks keep each later copy of one small


class RowKind(Flag):
    """Which rows to read. A region is made of the calls, so no sum may have both."""

    CALLS = auto()
    REGIONS = auto()
    BOTH = CALLS | REGIONS


def open_log(path: Path) -> AbstractContextManager[tuple[pq.ParquetFile, dict]]:
    """Gives the file and its header, which is empty if another tool saved the file."""
    return open_parquet(path, "log", FORMAT, known_by=_ESSENTIAL)


def has_current_costs(header: dict) -> bool:
    """Whether the stored costs come from today's rules, or later ones."""
    stamp = header.get("rules")
    return header.get("format", 1) > 1 and isinstance(stamp, int) and stamp >= RULES_VERSION


def own_columns(schema: pa.Schema, header: dict) -> list[str]:
    """The file's columns that mean what ours do. A user may have used a name before we did."""
    present = set(schema.names)
    version = header.get("format") or _format_by_columns(present)
    if version == 1:
        present -= {c.name for c in schema if ADDED_IN_FORMAT_2.get(c.name, c.type) != c.type}
    if version < 3 and (header or FORMAT_1.keys() <= present):  # or it is a few of today's columns
        present -= ADDED_IN_FORMAT_3.keys()
    return [name for name in SCHEMA.names if name in present]


def _format_by_columns(names: set[str]) -> int:
    """In which format a file began, before another tool dropped its header."""
    if len(ADDED_IN_FORMAT_3.keys() & names) >= 3:
        return FORMAT
    return 2 if {"tp", "measured_us", "kernels"} <= names else 1


def read_file(
    path: Path,
    columns: Sequence[str] = SCHEMA.names,
    ops: Collection[str] | None = None,
    kind: RowKind = RowKind.CALLS,
    runs: Collection[str] | None = None,
) -> pa.Table:
    """The file's rows in their order. Columns that it lacks, or holds outdated, are worked out.

    `runs` spares the reading of other runs' rows, where the file names its runs.
    """
    with open_log(path) as (file, header):
        usable = own_columns(file.schema_arrow, header)
        if not has_current_costs(header):
            usable = [name for name in usable if name not in COST_COLUMNS]
        derivable = (*DESCRIPTIVE_COLUMNS, *COST_COLUMNS)
        to_derive = [name for name in columns if name in derivable and name not in usable]
        needed = {"op", "count", "region_count", *columns, *(SOURCE_COLUMNS if to_derive else ())}
        if lacks_peak := "gpu_peak_bytes" in needed - set(usable):
            needed.add("run")
        stored = [name for name in usable if name in needed]
        parts = [pa.schema(map(SCHEMA.field, {*stored, "region_count"})).empty_table()]
        parts += _table_rows(file, stored, ops, kind, runs if "run" in stored else None)
        if RowKind.REGIONS in kind and header.get("format") == 2:
            parts += _footer_patterns(file, stored, ops)
        rows = pa.concat_tables(parts, promote_options="default")

    rows = with_column(rows, "count", pc.coalesce(rows["region_count"], rows["count"]))
    stand_ins = {"run": path.stem, "model": path.stem, "source_digest": header.get("source")}
    for name in needed - {*rows.column_names, *to_derive}:
        cell = pa.scalar(stand_ins.get(name) and str(stand_ins[name]), SCHEMA.field(name).type)
        rows = with_column(rows, name, pa.repeat(cell, rows.num_rows))
    if lacks_peak:
        runs, peaks = _peaks_in(path.parent / STATUS_FOLDER)
        rows = with_column(rows, "gpu_peak_bytes", peaks.take(pc.index_in(rows["run"], runs)))
    if to_derive:
        rows = derive(path, rows, to_derive)
    return rows.select(list(dict.fromkeys(columns)))


@until_changed
def runs_in(path: Path) -> dict[str, str | None]:
    """The name of each run that has rows in the file, with the digest of its source."""
    keys = ["run", "source_digest"]
    runs = read_file(path, keys).group_by(keys, use_threads=False).aggregate([])
    return {row["run"]: row["source_digest"] for row in runs.to_pylist()}


@until_changed
def _peaks_in(statuses: Path) -> tuple[pa.Array, pa.Array]:
    peaks = gpu_peaks(statuses.parent)
    return pa.array(peaks, pa.string()), pa.array(peaks.values(), pa.int64())


def _table_rows(
    file: pq.ParquetFile,
    columns: list[str],
    ops: Collection[str] | None,
    kind: RowKind,
    runs: Collection[str] | None = None,
) -> Iterator[pa.Table]:
    def wanted(stored: pa.Table) -> pa.Table:
        rows = conform(
            stored, SCHEMA, [name for name in _NEVER_NULL if name in stored.schema.names]
        )
        if "region_count" in columns and kind != RowKind.BOTH:
            is_call = rows["region_count"].is_null()
            is_wanted = is_call if kind == RowKind.CALLS else pc.invert(is_call)
            rows = rows if pc.all(is_wanted).as_py() else rows.filter(is_wanted)
        rows = rows if runs is None else rows.filter(is_in(rows["run"], runs))
        return rows if ops is None else rows.filter(is_in(rows["op"], ops))

    if kind == RowKind.REGIONS and "region_count" not in columns:
        return
    keys = [
        name for name in ("op", "region_count", *["run"] * (runs is not None)) if name in columns
    ]
    is_selective = ops is not None or runs is not None or kind == RowKind.REGIONS
    for group in range(file.num_row_groups):
        if not is_selective or wanted(file.read_row_group(group, keys)).num_rows:
            for batch in file.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False):
                yield wanted(pa.Table.from_batches([batch]))


def _footer_patterns(
    file: pq.ParquetFile, columns: list[str], ops: Collection[str] | None
) -> Iterator[pa.Table]:
    text = (file.metadata.metadata or {}).get(FOOTER_PATTERNS)
    if text is None or "run" not in file.schema_arrow.names:
        return
    source = pa.BufferReader(base64.b64decode(text))
    check_parquet_size(source)
    # A user who has filtered a run's calls away may have kept the footer.
    runs = pc.unique(conform(file.read(["run"]), SCHEMA)["run"]).to_pylist()
    for rows in _table_rows(pq.ParquetFile(source), list({*columns, "run"}), ops, RowKind.BOTH):
        kept = rows.filter(is_in(rows["run"], runs)).select(columns)
        yield with_column(kept, "region_count", kept["count"])
