"""Bringing a folder's older logs to today's format, so that it stays one table."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from shapelog.errors import ShapeLogError
from shapelog.ops.families import RULES_VERSION
from shapelog.ops.user_rules import STORED_SIZES
from shapelog.store.parquet import ATTACHMENT_KEY, as_attachment, write_parquet
from shapelog.store.read import has_current_costs, open_log, own_columns, read_patterns, read_rows
from shapelog.store.schema import FORMAT, SCHEMA, pandas_metadata

# Small, and in row groups that a reader of a few ops can skip.
_MERGED_LAYOUT = {"row_group_size": 4096, "compression_level": 19}


def write_rows(
    path: Path, rows: pa.Table, facts: Mapping[str, Any], patterns: pa.Table | None = None
) -> None:
    """Write rows whose derived columns are today's. `facts` go in the header."""
    header = {**facts, "kind": "log", "format": FORMAT, "rules": RULES_VERSION}
    metadata = pandas_metadata() | (rows.schema.metadata or {})
    if patterns is not None and patterns.num_rows:
        metadata[ATTACHMENT_KEY] = as_attachment(patterns)
    layout = _MERGED_LAYOUT if facts.get("merged") else {}
    write_parquet(path, rows.replace_schema_metadata(metadata), header, **layout)


def is_outdated(schema: pa.Schema, header: dict) -> bool:
    ours = pa.schema(column for column in schema if column.name in SCHEMA.names)
    return header.get("format") != FORMAT or not has_current_costs(header) or ours != SCHEMA


def migrate(path: Path) -> None:
    """Rewrite an outdated log, atomically, with all the columns and metadata that it had."""
    with _locked(path):
        with open_log(path) as (file, header):
            if not is_outdated(file.schema_arrow, header):  # another process was first
                return
            stored = file.read(use_threads=False)
        rows = read_rows(path)
        for name in _users_columns(stored, header, rows):
            free_name = name
            while free_name in rows.column_names:
                free_name = f"user_{free_name}"
            rows = rows.append_column(stored.field(name).with_name(free_name), stored[name])
        rows = rows.replace_schema_metadata(_kept_metadata(stored.schema))
        write_rows(path, rows, header, read_patterns(path))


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
    """All of it. pandas' entry describes our columns afresh, and the user's as it did."""
    earlier = schema.pandas_metadata or {}
    current = json.loads(pandas_metadata()[b"pandas"])
    current["columns"] += [
        column for column in earlier.get("columns", ()) if column["field_name"] not in SCHEMA.names
    ]
    return (schema.metadata or {}) | {b"pandas": json.dumps(earlier | current).encode()}


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Without this, a slow migration could undo another process's newer run of the same name.

    That process migrates the folder before it writes, and so waits here.
    """
    import fcntl  # which Windows lacks, where logs must still be written

    try:
        file = path.open("r+b" if os.access(path, os.W_OK) else "rb")  # NFS locks only for writers
    except OSError as error:
        raise ShapeLogError(f"cannot read {path}: {error.strerror}; check the path") from error
    with file:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
