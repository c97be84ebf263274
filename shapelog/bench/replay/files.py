"""A Parquet file of results, with their environment in its metadata."""

import shutil
import time
import typing
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from shapelog._util.atomic import atomic
from shapelog._util.errors import ShapeLogError
from shapelog.bench.replay.outcomes import Checked, Compiled, Measurement, Status
from shapelog.bench.replay.results import (
    COLUMNS,
    NOT_REACHED,
    Result,
    fill_shares,
    results_of,
    stop_text,
)
from shapelog.bench.replay.stats import Verdict
from shapelog.rebuild.retarget import float_dtype, retarget
from shapelog.store.columns import conform
from shapelog.store.outputs import prepare_output
from shapelog.store.parquet import open_parquet, write_parquet
from shapelog.store.places import log_files
from shapelog.store.schema import pandas_metadata

if TYPE_CHECKING:
    from shapelog.bench.replay.plan import Replay

FORMAT = 3
_ENUMS = {"status": Status, "verdict": Verdict, "checked": Checked}
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_TYPES |= dict.fromkeys(_ENUMS.values(), pa.string())
_TYPES[Compiled] = pa.struct({n: _TYPES[hint] for n, hint in Compiled.__annotations__.items()})
_REQUIRED = ("id", "op", "signature", "count", "impl", "status")
_ALWAYS_SAVED = 500  # rows; beyond that, saving takes at most a tenth of the time


def _column(name: str, hint: Any) -> pa.Field:
    """From an annotation: `T`, `T | None` or `list[T]`."""
    parts = typing.get_args(hint)
    if not parts:
        return pa.field(name, _TYPES[hint], nullable=False)
    if typing.get_origin(hint) is list:
        element = pa.field("element", _TYPES[parts[0]], nullable=False)
        return pa.field(name, pa.list_(element), nullable=False)
    return pa.field(name, _TYPES[parts[0]])


SCHEMA = pa.schema(_column(column.name, column.type) for column in COLUMNS)


@dataclass(frozen=True)
class Saved:
    """What a results file holds."""

    results: list[Result]
    environment: dict[str, Any]


def to_table(results: Sequence[Result]) -> pa.Table:
    """The results as the columns of a results file."""
    fill_shares(results)
    table = pa.Table.from_pylist(list(map(vars, results)), SCHEMA)
    return table.replace_schema_metadata(pandas_metadata(SCHEMA))


def write_results(path: Path, results: Sequence[Result], environment: dict[str, Any]) -> None:
    header = {"kind": "results", "format": FORMAT, "environment": environment}
    write_parquet(path, to_table(results), header | {"finished": stop_text(results) is None})


def unreached_results(replay: "Replay") -> list[Result]:
    """A skipped row for everything that a replay has selected, to stand until it gets there."""
    impls, settings = replay.impls, replay.settings
    found = [Measurement(Status.SKIPPED, NOT_REACHED) for _ in impls]
    dtype = settings.dtype and float_dtype(settings.dtype)
    return [
        result
        for call in replay.calls
        for result in results_of(
            call, retarget(call.signature, None, dtype), impls, found, 1, settings
        )
    ]


def with_unreached(results: Sequence[Result], unreached: Sequence[Result]) -> list[Result]:
    """The results so far, and the rows that stand for the rest."""
    done = {result.key for result in results}
    return [*results, *(result for result in unreached if result.key not in done)]


class ResultsFile:
    """Where a replay saves its results as they arrive, without losing those of an earlier one."""

    def __init__(self, path: Path, replay: "Replay", logs: Path) -> None:
        prepare_output(path, [logs, *log_files(logs), *replay.files_read])
        self.path, self._replay = path, replay
        self.is_written = False
        self.earlier: Path | None = None  # the finished file that an unfinished one has replaced

    def saving(self) -> Generator[list[Result], None, None]:
        """The replay's results. The file is kept up to date with them, however the replay ends."""
        results: list[Result] = []
        unreached, due = unreached_results(self._replay), 0.0
        try:
            with closing(self._replay.results()) as batches:
                for batch in batches:
                    if not results:  # by now the kernels have imported and included all they do
                        prepare_output(self.path, self._replay.files_read)
                    results += batch
                    start = time.monotonic()
                    if len(unreached) <= _ALWAYS_SAVED or start >= due:
                        self._write(with_unreached(results, unreached))
                        due = start + 10 * (time.monotonic() - start)
                    yield batch
        finally:
            if results or not unreached:
                self._write(with_unreached(results, unreached))

    def complaints(self) -> list[str]:
        """A sentence if the file is still an earlier one, which must not pass for this replay's."""
        if self.is_written or not self.path.exists():
            return []
        return [f"nothing was replayed, so {self.path} is left as it was"]

    def _write(self, results: Sequence[Result]) -> None:
        is_finished = stop_text(results) is None
        if not self.is_written and self.path.exists():
            if all(result.status is Status.SKIPPED for result in results):
                return
            if not is_finished:
                self._keep_earlier()
        write_results(self.path, self._replay.in_order(results), self._replay.environment)
        self.is_written = True
        if is_finished and self.earlier:
            self.earlier.unlink(missing_ok=True)
            self.earlier = None

    def _keep_earlier(self) -> None:
        saved: list[Result] = []
        with suppress(ShapeLogError):  # it holds no results
            saved = read_results(self.path).results
        if saved and stop_text(saved) is None:
            self.earlier = self.path.with_name(f"{self.path.name}.earlier")
            with atomic(self.earlier) as draft:
                shutil.copyfile(self.path, draft)


def _result(row: dict[str, Any]) -> Result:
    """A field's default stands in for a gap, or for a column that an older file lacks."""
    values = {name: value for name, value in row.items() if value is not None}
    for name, enum in _ENUMS.items():
        if name in values:
            values[name] = enum(values[name])
    return Result(**values)


def read_results(path: Path) -> Saved:
    """A file that another tool has saved again is read by its columns, and has no environment."""
    with open_parquet(path, "results", FORMAT, ("id", "impl", "samples_us")) as (file, header):
        environment = header.get("environment") if header else {}
        if not isinstance(environment, dict):
            raise ValueError("it has no environment")
        results = list(map(_result, conform(file.read(), SCHEMA, _REQUIRED).to_pylist()))
        if not all(sample and sample > 0 for r in results for sample in r.samples_us):
            raise ValueError("it holds a time that is not positive")
        return Saved(results, environment)
