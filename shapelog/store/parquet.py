"""Parquet files that say which kind of shapelog file they are, and in which format."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shapelog._util.atomic import atomic, until_changed
from shapelog._util.errors import ShapeLogError, first_line
from shapelog._util.limits import OverLimit, check_parquet_size

_KEY = b"shapelog"


def write_parquet(path: Path, table: pa.Table, header: Mapping[str, Any], **options: Any) -> None:
    """`header` holds at least the file's `kind` and `format`."""
    metadata = {**(table.schema.metadata or {}), _KEY: json.dumps(header).encode()}
    with atomic(path) as draft, draft.open("wb") as sink:
        stamped = table.replace_schema_metadata(metadata)
        pq.write_table(stamped, sink, compression="zstd", write_page_checksum=True, **options)


@contextmanager
def open_parquet(
    path: Path, kind: str, newest: int, known_by: Collection[str] = ()
) -> Iterator[tuple[pq.ParquetFile, dict]]:
    """Yields the file and its header. Damage, here or in the body's reads, is our own error.

    Other tools drop the header when they save a file. One that still has the `known_by` columns
    is taken to be of this kind, and gets an empty header.
    """
    if path.is_dir():
        raise ShapeLogError(f"{path} is a folder; name a {kind} file instead")
    if path.is_fifo():
        raise ShapeLogError(f"{path} is a pipe, which Parquet cannot be read from; name a file")
    try:
        _check_size(path)
        # Not a Python file: Arrow's threads would free its buffers during exit, and abort.
        with pa.OSFile(os.fsencode(path)) as source:
            file = pq.ParquetFile(source, page_checksum_verification=True)
            yield file, _checked_header(path, file, kind, newest, known_by)
    except OverLimit as error:
        raise ShapeLogError(f"{path} {error}; split it or record less") from error
    except (FileNotFoundError, PermissionError) as error:
        cause = os.strerror(error.errno or 0)
        raise ShapeLogError(f"cannot read {path}: {cause}; check the path") from error
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = first_line(error, 120)
        message = f"{path} is damaged or is not Parquet ({cause}); move it away or make it again"
        raise ShapeLogError(message) from error


@until_changed
def _check_size(path: Path) -> None:
    with pa.OSFile(os.fsencode(path)) as source:
        check_parquet_size(source)


def _checked_header(
    path: Path, file: pq.ParquetFile, kind: str, newest: int, known_by: Collection[str]
) -> dict:
    header = json.loads((file.metadata.metadata or {}).get(_KEY, b"null"))
    lacking = [name for name in known_by if name not in file.schema_arrow.names]
    match header:
        case {"kind": str(found)} if found != kind:
            raise ShapeLogError(f"{path} is a shapelog {found} file; name a {kind} file instead")
        case {"kind": str(), "format": int(version)} if version > newest:
            raise ShapeLogError(
                f"{path} is in format {version}, newer than this shapelog reads ({newest}); "
                "upgrade shapelog"
            )
        case {"kind": str(), "format": int()} if not lacking:
            return header
        case None if known_by and not lacking:
            return {}
    remedy = "move it away, or convert it with `shapelog import`"
    if lacking:
        raise ShapeLogError(
            f"{path} is not a shapelog {kind} file, as it lacks the column {lacking[0]!r}; "
            f"save it with that column, {remedy}"
        )
    raise ShapeLogError(f"{path} is not a shapelog {kind} file; {remedy}")
