"""Writing runs into log files."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from shapelog._util.atomic import prepare_folder
from shapelog._util.errors import ShapeLogError
from shapelog.core.run import Entry, Run
from shapelog.store.log_file import RowKind, open_log
from shapelog.store.migrate import write_rows
from shapelog.store.places import STATUS_FOLDER, log_files
from shapelog.store.read import read_rows
from shapelog.store.schema import to_table


def write_log(
    path: Path, run: Run, entries: Iterable[Entry], empty_columns: Iterable[pa.Field] = ()
) -> None:
    """Write one run to one file, and touch no other. `empty_columns` are added as nulls."""
    rows = to_table(run, entries)
    for column in empty_columns:
        rows = rows.append_column(column.with_nullable(True), pa.nulls(len(rows), column.type))
    write_rows(path, rows, {"merged": False, "fingerprints": run.fingerprints})


def prepare_logs_folder(folder: Path) -> None:
    """Check, before any long work, that runs can be added to `folder`."""
    for path in log_files(folder):
        with open_log(path) as (_, header):
            if header.get("merged"):
                raise ShapeLogError(
                    f"{folder} holds merged logs, whose runs cannot be replaced; "
                    "name another folder with --logs"
                )
    prepare_folder(folder)
    prepare_folder(folder / STATUS_FOLDER)


def merge_logs(source: Path, target: Path) -> None:
    """Put a folder's rows into one small file, sorted by op so that readers can skip most of it."""
    order = [(name, "ascending") for name in ("op", "id", "run")]
    write_rows(target, read_rows(source, kind=RowKind.BOTH).sort_by(order), {"merged": True})
