"""Finding log files and reading their rows."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from shapelog.errors import ShapeLogError
from shapelog.store.parquet import open_parquet
from shapelog.store.places import log_files
from shapelog.store.schema import FORMAT, SCHEMA

_NEVER_NULL = ("id", "run", "op", "family", "signature", "count", "model", "args")


@contextmanager
def open_log(path: Path) -> Iterator[tuple[pq.ParquetFile, dict]]:
    with open_parquet(path, "log", FORMAT) as (file, header):
        found = {column.name: column.type for column in file.schema_arrow}
        for column in SCHEMA:
            if found.get(column.name) != column.type:
                raise ValueError(f"its column {column.name!r} is missing or of the wrong type")
        yield file, header


def read_rows(
    path: Path, columns: Sequence[str] = SCHEMA.names, ops: Collection[str] | None = None
) -> pa.Table:
    """The rows of a log file or folder; with `ops`, only those of these overloads."""
    files = log_files(path) if path.is_dir() else [path]
    if not files:
        raise ShapeLogError(f"{path} holds no logs; run `shapelog harvest`, or name other --logs")
    return pa.concat_tables(_read_file(file, columns, ops) for file in files)


def _read_file(path: Path, columns: Sequence[str], ops: Collection[str] | None) -> pa.Table:
    with open_log(path) as (file, _):
        parts = [pa.schema(SCHEMA.field(name) for name in columns).empty_table()]
        for group in range(file.num_row_groups):
            keep = None
            if ops is not None:
                names = file.read_row_group(group, ["op"])["op"].to_pylist()
                if not (keep := [index for index, op in enumerate(names) if op in ops]):
                    continue
            rows = file.read_row_group(group, columns, use_threads=False)
            rows.validate(full=True)
            for name in set(_NEVER_NULL) & set(columns):
                if rows[name].null_count:
                    raise ValueError(f"its column {name!r} has gaps")
            parts.append((rows if keep is None else rows.take(keep)).replace_schema_metadata())
        return pa.concat_tables(parts)
