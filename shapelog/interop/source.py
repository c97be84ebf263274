"""What the readers share: a file's bytes and text, and checks on the values in it.

A reader raises ValueError or `BadItem` for a damaged file. Any other error is a bug of ours.
"""

import gzip
import io
import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TextIO, TypeVar

from shapelog._util import limits
from shapelog._util.errors import ShapeLogError, first_line
from shapelog.core.run import Entry
from shapelog.core.signature import contiguous_strides
from shapelog.interop.gpu_time import GpuTime

_GZIP = b"\x1f\x8b"
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"ccollections\n")

T = TypeVar("T")


class BadItem(Exception):
    """One line, row or event of a file cannot be read."""

    def __init__(
        self, place: str | int, cause: BaseException | str, remedy: str = "mend or remove it"
    ) -> None:
        super().__init__(first_line(cause, 160) or type(cause).__name__)
        self.place, self.remedy = place, remedy


class NotExpressible(ShapeLogError):
    """A format has no way to say this call."""


@dataclass(frozen=True)
class Parsed:
    """What a reader found in one file."""

    format: str
    entries: list[Entry]
    caveats: tuple[str, ...]  # what this format never holds
    gpu: str | None = None
    gpu_time: GpuTime | None = None
    notes: tuple[str, ...] = ()
    steps: int | None = None  # as in `Run`
    fingerprints: tuple[str, ...] = ()  # as in `Run`
    is_trace: bool = False


def expect(value: object, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        raise ValueError(f"{what} is {value!r:.40}, and not a {kind.__name__}")
    return value


def list_of(values: object, kind: type[T], what: str) -> list[T]:
    if not isinstance(values, list | tuple) or not all(isinstance(item, kind) for item in values):
        raise ValueError(f"{what} is {values!r:.40}, and not a list of {kind.__name__}")
    return list(values)


def shape_and_strides(shape: Any, strides: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A tensor whose strides the file does not give is taken to be contiguous."""
    sizes = tuple(list_of(shape, int, "a shape"))
    if not strides:
        return sizes, contiguous_strides(sizes)
    return sizes, tuple(list_of(strides, int, "a tensor's strides"))


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file, unpacked if it is gzipped. A fault in reading it becomes our own error."""
    try:
        with _spooled(path) if path.is_fifo() else path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:  # as of a device that never ends
                yield io.BytesIO()
                return
            stream: Any = gzip.open(file) if file.peek().startswith(_GZIP) else file  # noqa: SIM115
            if is_longer(stream, limits.MAX_FILE_BYTES):
                raise over_limit(path, limits.MAX_FILE_BYTES)
            yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ShapeLogError(f"{path} is a damaged gzip file ({error}); copy it again") from error
    except OSError as error:
        raise ShapeLogError(f"cannot read {path}: {error.strerror}; check the path") from error


@contextmanager
def _spooled(pipe: Path) -> Iterator[io.BufferedRandom]:
    """A pipe's bytes in a file, since the readers go over them more than once."""
    with pipe.open("rb") as source, tempfile.TemporaryFile() as copy:
        while chunk := source.read(1 << 20):
            copy.write(chunk)
            if copy.tell() > limits.MAX_FILE_BYTES:
                raise over_limit(pipe, limits.MAX_FILE_BYTES)
        copy.seek(0)
        yield copy


def is_longer(file: IO[bytes], size: int) -> bool:
    """Measures it without keeping any of it."""
    file.seek(size)
    found = bool(file.read(1))
    file.seek(0)
    return found


def over_limit(path: Path, limit: int) -> ShapeLogError:
    return ShapeLogError(f"{path} is over the limit of {limit:,} bytes; split it or record less")


def is_pickle(data: bytes) -> bool:
    """By its start: a protocol from 2 to 5, or in the older ones the class of a ShapeLog."""
    return data.startswith(_PICKLE_STARTS)


def is_pickle_file(path: Path) -> bool:
    """Whether the file starts as a pickle does."""
    if path.is_fifo():  # looking would use it up
        return False
    try:
        with path.open("rb") as file:
            return is_pickle(file.read(max(map(len, _PICKLE_STARTS))))
    except OSError:  # a folder, or a fault that the reader of logs will name
        return False


@contextmanager
def open_text(file: IO[bytes], errors: str = "strict") -> Iterator[TextIO]:
    """From its start: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors)  # type: ignore[type-var]
    try:
        yield text
    finally:
        text.detach()  # or it would close the file
