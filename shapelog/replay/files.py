"""Results format 1: a Parquet file of results, with their environment in its metadata."""

import dataclasses
import time
import typing
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from shapelog.replay.results import Result, fill_shares
from shapelog.store.parquet import open_parquet, write_parquet
from shapelog.store.schema import pandas_metadata

FORMAT = 1
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def _column(name: str, hint: Any) -> pa.Field:
    inner = _TYPES[(typing.get_args(hint) or (hint,))[0]]
    if typing.get_origin(hint) is list:
        return pa.field(name, pa.list_(pa.field("element", inner, nullable=False)), nullable=False)
    return pa.field(name, inner, nullable=bool(typing.get_args(hint)))


SCHEMA = pa.schema(_column(field.name, field.type) for field in dataclasses.fields(Result))


@dataclass(frozen=True)
class Saved:
    results: list[Result]
    environment: dict[str, Any]


def to_table(results: Sequence[Result]) -> pa.Table:
    fill_shares(results)
    table = pa.Table.from_pylist(list(map(vars, results)), SCHEMA)
    return table.replace_schema_metadata(pandas_metadata(SCHEMA))


def write_results(path: Path, results: Sequence[Result], environment: dict[str, Any]) -> None:
    header = {"kind": "results", "format": FORMAT, "environment": environment}
    write_parquet(path, to_table(results), header)


def saving(
    batches: Generator[list[Result], None, None],
    path: Path,
    environment: Callable[[], dict[str, Any]],
) -> Iterator[list[Result]]:
    """Passes results on, and keeps `path` up to date with them, however the replay ends."""
    results: list[Result] = []
    due = 0.0
    try:
        for batch in batches:
            results += batch
            if (start := time.monotonic()) >= due:
                write_results(path, results, environment())
                due = start + 10 * (time.monotonic() - start) * (len(results) > 100)
            yield batch
    finally:
        batches.close()
        if results:
            write_results(path, results, environment())


def read_results(path: Path) -> Saved:
    with open_parquet(path, "results", FORMAT) as (file, header):
        if not isinstance(header.get("environment"), dict):
            raise ValueError("it has no environment")
        # A file from before a column was added lacks it, and the field's default stands in.
        known = pa.schema(column for column in SCHEMA if column.name in file.schema_arrow.names)
        table = file.read(known.names).cast(known)
        table.validate(full=True)
        try:
            results = [Result(**row) for row in table.to_pylist()]
        except TypeError as error:
            raise ValueError("it lacks a column") from error
        if not all(sample > 0 for result in results for sample in result.samples_us):
            raise ValueError("it holds a time that is not positive")
        return Saved(results, header["environment"])
