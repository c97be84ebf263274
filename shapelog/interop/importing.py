"""Finding a file's format from its content, and storing its calls as a run."""

import contextlib
import functools
import gc
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, cast

from shapelog._util import limits
from shapelog._util.errors import ShapeLogError, first_line
from shapelog.capture.recorder.provenance import versions
from shapelog.core.run import Entry, Run, judge_precision, main_device, source_digest
from shapelog.interop import (
    backendbench,
    chrome_trace,
    execution_trace,
    lenient_json,
    operatorbench,
    original,
    tritonbench,
    tunableop,
)
from shapelog.interop.binding import merged
from shapelog.interop.events import Event
from shapelog.interop.inferring import with_outputs
from shapelog.interop.source import (
    BadItem,
    Parsed,
    is_longer,
    is_pickle,
    open_bytes,
    open_text,
    over_limit,
)
from shapelog.interop.timeline import Timeline
from shapelog.store.replacing import store_run
from shapelog.store.write import prepare_logs_folder

_HEAD = 4096  # the characters by which a format is known
_CHUNK = 1 << 20
_UNDECODABLE = "\ufffd"


class UnknownFormat(ShapeLogError):
    """No reader recognises the file."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is in no format that shapelog imports; give a ShapeLog pickle, an "
            "operatorbench or tritonbench log, BackendBench Parquet, TunableOp's CSV, or a "
            "profiler or execution trace"
        )


@dataclass(frozen=True)
class Imported:
    """How one file's import went. Its fields are the keys of `--json`."""

    file: str
    status: str  # ok, skipped or failed
    format: str | None = None
    model: str | None = None
    calls: int | None = None
    signatures: int | None = None
    reason: str | None = None
    notes: tuple[str, ...] = ()  # such as that it replaced an earlier run
    gpu: str | None = None
    gpu_time_us: float | None = None  # of all that the trace saw run on a GPU
    logged_share: float | None = None  # of that time
    missing_us: Mapping[str, float] | None = None  # the rest, by reason


def read_foreign(path: Path) -> tuple[Run, list[Entry]]:
    """Another tool's file as a run, without storing it."""
    parsed = _read(path)
    return _run_of(parsed, path, None), parsed.entries


def _read(path: Path) -> Parsed:
    try:
        with open_bytes(path) as file:
            parsed = _parse(file, path)
            parsed = replace(parsed, fingerprints=_fingerprints(file, path, parsed))
    except BadItem as error:
        place = f":{error.place}" if isinstance(error.place, int) else f", {error.place}"
        raise ShapeLogError(f"{path}{place}: {error}; {error.remedy}") from error
    except limits.OverLimit as error:
        raise ShapeLogError(f"{path} {error}; split it or record less") from error
    except ValueError as error:
        raise ShapeLogError(f"cannot import {path}: {first_line(error, 200)}") from error
    if not parsed.entries:
        raise ShapeLogError(f"{path} holds no operator calls; record it again")
    return replace(parsed, entries=list(map(with_outputs, merged(parsed.entries))))


def _fingerprints(file: IO[bytes], path: Path, parsed: Parsed) -> tuple[str, ...]:
    """What a file is known by when it comes again under another name.

    A trace's clock makes its content unique. Two ranks or models can give equal lists of counts,
    so a list is the same only if it was moved, linked, gzipped or piped.
    """
    file.seek(0)
    content = hashlib.file_digest(cast(Any, file), "sha256").hexdigest()[:16]
    if parsed.is_trace or path.is_fifo():
        return (content,)
    places = path.stat().st_ino, str(path.resolve()).removesuffix(".gz")
    return tuple(content + source_digest(place) for place in places)


def _run_of(parsed: Parsed, path: Path, model: str | None) -> Run:
    return Run(
        suite=parsed.format,
        model=model or _stem(path),
        device="cuda" if parsed.gpu_time else main_device(parsed.entries),
        gpu=parsed.gpu,
        execution="imported",
        source=source_digest(parsed.fingerprints if path.is_fifo() else str(path.resolve())),
        fingerprints=parsed.fingerprints,
        precision=judge_precision(parsed.entries),
        steps=parsed.steps,
        logged_share=parsed.gpu_time.logged_share if parsed.gpu_time else None,
        caveats=(*parsed.caveats, *(parsed.gpu_time.caveats if parsed.gpu_time else ())),
        # The source does not say what recorded it; this torch only named the arguments.
        versions={"shapelog": versions()["shapelog"], "schemas": versions()["torch"]},
    )


def _parse(file: IO[bytes], path: Path) -> Parsed:
    def check_size() -> None:
        """Each line of a list of calls is a call to hold, where most of a trace is repetition."""
        if is_longer(file, limits.MAX_TEXT_BYTES):
            raise over_limit(path, limits.MAX_TEXT_BYTES)

    start = file.read(_HEAD)
    if start.startswith(b"PAR1") or is_pickle(start):
        check_size()
        return (original if is_pickle(start) else backendbench).read(file.read())
    with open_text(file, errors="replace") as text:
        head = text.read(_CHUNK).partition(_UNDECODABLE)[0]
    try:
        if head.lstrip().startswith(("{", "[")):
            if tritonbench.recognises(head) and not _mentions(file, '"traceEvents"'):
                check_size()
                return tritonbench.read(_document(file))
            if _mentions(file, '"ph"', '"nodes"'):
                with _without_collecting():
                    return replace(_read_trace(_document(file)), is_trace=True)
        for module in (operatorbench, tunableop):
            if module.recognises(head):
                check_size()
                with open_text(file) as text:
                    return module.read(text.read())
    except UnicodeDecodeError as error:
        cause = f"this is not {error.encoding} text"
        raise BadItem(_undecodable_line(file), cause, "save the file as UTF-8") from error
    raise UnknownFormat(path)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Python's collector would go over a trace's millions of events again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _mentions(file: IO[bytes], *words: str) -> bool:
    with open_text(file) as text:
        chunks = itertools.chain([""], iter(functools.partial(text.read, _CHUNK), ""))
        overlapping = (before[-_HEAD:] + chunk for before, chunk in itertools.pairwise(chunks))
        return any(word in chunk for chunk in overlapping for word in words)


def _document(file: IO[bytes]) -> dict:
    readers = {"traceEvents": Timeline, "nodes": execution_trace.tree_of}
    try:
        with open_text(file) as text:
            return lenient_json.load(text, readers, bare_list="traceEvents")
    except RecursionError as error:
        raise ValueError("its JSON is nested too deeply") from error


def _read_trace(document: dict) -> Parsed:
    name = "nodes" if "nodes" in document else "traceEvents"
    match document.get(name):
        case Event() as root:
            return execution_trace.read(root)
        case Timeline() as timeline:
            return chrome_trace.read(timeline, document.get("deviceProperties"))
        case other:
            raise ValueError(f"{name} is {other!r:.40}, and not a list")


def _undecodable_line(file: IO[bytes]) -> int:
    with open_text(file, errors="replace") as text:
        return next((n for n, line in enumerate(text, start=1) if _UNDECODABLE in line), 1)


def _stem(path: Path) -> str:
    if path.is_fifo() and path.is_relative_to("/dev"):  # the shell's name for it is a number
        return "piped"
    return (path.with_suffix("") if path.suffix.lower() == ".gz" else path).stem


def import_files(sources: Sequence[Path], folder: Path) -> Iterator[Imported]:
    """A bad file does not stop the others. A folder's files of no known format are passed over."""
    named = {path.resolve(): path for path in sources if not path.is_dir()}
    files = dict(named)
    for source in filter(Path.is_dir, sources):
        for path in sorted(source.rglob("*")):
            hidden = any(part.startswith(".") for part in path.relative_to(source).parts)
            if path.is_file() and not hidden and path.parent.resolve() != folder.resolve():
                files.setdefault(path.resolve(), path)
    prepare_logs_folder(folder)
    stems = Counter(map(_stem, files.values()))
    for key, path in files.items():
        try:
            parsed = _read(path)
        except ShapeLogError as error:
            passed_over = isinstance(error, UnknownFormat) and key not in named
            yield Imported(str(path), "skipped" if passed_over else "failed", reason=str(error))
            continue
        # Files that share a stem go by their paths, to be told apart.
        run = _run_of(parsed, path, None if stems[_stem(path)] == 1 else str(path))
        stored = store_run(folder, run, parsed.entries)
        yield _outcome(path, parsed, stored.run, stored.notes)


def _outcome(path: Path, parsed: Parsed, run: Run, notes: Sequence[str]) -> Imported:
    outcome = Imported(
        str(path),
        "ok",
        format=run.suite,
        model=run.model,
        calls=sum(entry.count for entry in parsed.entries),
        signatures=len({entry.signature for entry in parsed.entries}),
        notes=(*notes, *(f"{path}: {note}" for note in parsed.notes)),
        gpu=run.gpu,
    )
    if parsed.gpu_time is None:
        return outcome
    return replace(
        outcome,
        notes=(*outcome.notes, f"{path}: {parsed.gpu_time}"),
        gpu_time_us=parsed.gpu_time.total_us,
        logged_share=parsed.gpu_time.logged_share,
        missing_us=parsed.gpu_time.missing_us,
    )
