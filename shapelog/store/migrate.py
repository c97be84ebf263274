"""Writing rows in today's format, and bringing older logs to it so that a folder is one table."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util.errors import ShapeLogError
from shapelog.core.ops.families import RULES_VERSION
from shapelog.core.ops.user_rules import STORED_SIZES
from shapelog.store.derive import with_column
from shapelog.store.log_file import (
    FOOTER_PATTERNS,
    RowKind,
    has_current_costs,
    open_log,
    own_columns,
    read_file,
)
from shapelog.store.parquet import write_parquet
from shapelog.store.places import log_files
from shapelog.store.schema import FORMAT, SCHEMA, pandas_metadata

# Small, and in row groups that a reader of a few ops can skip.
_MERGED_LAYOUT = {"row_group_size": 4096, "compression_level": 19}
# Without a dictionary, the footer says how large these are, and no reader has to measure them.
_LONG_OR_VARIED = ("id", "signature", "args")


def write_rows(path: Path, rows: pa.Table, facts: Mapping[str, Any]) -> None:
    """Write rows whose derived columns are today's. `facts` go in the header."""
    header = {**facts, "kind": "log", "format": FORMAT, "rules": RULES_VERSION}
    metadata = pandas_metadata() | (rows.schema.metadata or {})
    rows = with_column(rows, "count", pc.if_else(rows["region_count"].is_null(), rows["count"], 0))
    write_parquet(
        path,
        rows.replace_schema_metadata(metadata),
        header,
        use_dictionary=[name for name in rows.column_names if name not in _LONG_OR_VARIED],
        **(_MERGED_LAYOUT if facts.get("merged") else {}),
    )


def is_outdated(schema: pa.Schema, header: dict) -> bool:
    """Whether a log differs from one written today in its format, columns or cost rules."""
    ours = pa.schema(column for column in schema if column.name in SCHEMA.names)
    return header.get("format") != FORMAT or not has_current_costs(header) or ours != SCHEMA


def migrate_folder(folder: Path) -> dict[Path, pa.Schema]:
    """Gives the columns of each log that is now in today's format."""
    schemas = {}
    for path in log_files(folder):
        try:
            with open_log(path) as (file, header):
                schema = file.schema_arrow
            schemas[path] = migrate(path) if is_outdated(schema, header) else schema
        except ShapeLogError as error:  # no reason to lose a new run
            warnings.warn(f"an older log stays in its old format: {error}", stacklevel=1)
    return schemas


def migrate(path: Path, keep: pc.Expression | None = None) -> pa.Schema:
    """Rewrite a log, atomically, with all the columns and metadata that it had. Gives its columns.

    With `keep`, only the rows that meet it stay.
    """
    with open_log(path) as (file, header):
        stored = file.read(use_threads=False)
    rows = read_file(path, kind=RowKind.BOTH)
    padding = rows.num_rows - stored.num_rows  # the patterns from a footer
    for name in _users_columns(stored, header, rows.slice(0, stored.num_rows)):
        free_name, field = name, stored.field(name)
        while free_name in rows.column_names:
            free_name = f"user_{free_name}"
        cells = pa.chunked_array([*stored[name].chunks, pa.nulls(padding, field.type)])
        rows = rows.append_column(field.with_name(free_name).with_nullable(True), cells)
    if keep is not None:
        rows = rows.filter(keep)
    write_rows(path, rows.replace_schema_metadata(_kept_metadata(stored.schema)), header)
    return rows.schema


def _users_columns(stored: pa.Table, header: dict, rows: pa.Table) -> list[str]:
    ours = own_columns(stored.schema, header)
    if header.get("format", 1) == 1:  # a column `m` is the user's, unless it says what ours does
        differing = [
            name
            for name in STORED_SIZES
            if name in ours and stored[name].to_pylist() != rows[name].to_pylist()
        ]
        ours = [name for name in ours if name not in differing]
    return [name for name in stored.column_names if name not in ours]


def _kept_metadata(schema: pa.Schema) -> dict[bytes, bytes]:
    """pandas' entry describes our columns afresh, and the user's as it did."""
    earlier = schema.pandas_metadata or {}
    current = json.loads(pandas_metadata()[b"pandas"])
    current["columns"] += [
        column for column in earlier.get("columns", ()) if column["field_name"] not in SCHEMA.names
    ]
    kept = {key: value for key, value in (schema.metadata or {}).items() if key != FOOTER_PATTERNS}
    return kept | {b"pandas": json.dumps(earlier | current).encode()}
