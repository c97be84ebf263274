"""Writing runs into log files and folders."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from shapelog.errors import ShapeLogError
from shapelog.store.files import behind_links, prepare_file, prepare_folder
from shapelog.store.parquet import write_parquet
from shapelog.store.places import STATUS_FOLDER, log_files
from shapelog.store.read import open_log, read_rows
from shapelog.store.run import Entry, Run
from shapelog.store.schema import FORMAT, pandas_metadata, to_table


class RealRunKept(ShapeLogError):
    """A simulated run would have replaced a real one."""

    def __init__(self) -> None:
        super().__init__("a real run of the same name is kept; --force replaces it")


def write_log(path: Path, run: Run, entries: Iterable[Entry]) -> None:
    _write(path, to_table(run, entries), merged=False)


def _write(path: Path, table: pa.Table, merged: bool, **options: int) -> None:
    header = {"kind": "log", "format": FORMAT, "merged": merged}
    write_parquet(path, table.replace_schema_metadata(pandas_metadata()), header, **options)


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


def prepare_output(path: Path) -> None:
    """Check where a file that is not a log is to go. Beside logs, it would break their table."""
    if _is_log(path):
        raise ShapeLogError(f"{path} is a log, and would be lost; name another file")
    folder = behind_links(path).parent
    if (folder / STATUS_FOLDER).is_dir():
        raise ShapeLogError(f"{folder} is a logs folder; write {path.name} somewhere else")
    prepare_file(path)


def _is_log(path: Path) -> bool:
    with contextlib.suppress(ShapeLogError):
        if path.is_file():
            with open_log(path):
                return True
    return False


def save_run(folder: Path, run: Run, entries: Iterable[Entry], force: bool = False) -> Path:
    """Store a run in a prepared folder, in place of the earlier run of the same name."""
    path = folder / f"{run.file_stem}.parquet"
    replaces_real = path.exists() and "real" in read_rows(path, ["execution"])[0].to_pylist()
    if replaces_real and run.execution == "simulated" and not force:
        raise RealRunKept
    write_log(path, run, entries)
    return path


def merge_logs(source: Path, target: Path) -> None:
    """Put a folder's rows into one small file, sorted by op so that readers can skip most of it."""
    rows = read_rows(source).sort_by([(name, "ascending") for name in ("op", "id", "run")])
    _write(target, rows, merged=True, row_group_size=4096, compression_level=19)
