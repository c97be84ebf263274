"""Results go to standard output; progress and notes to standard error."""

import itertools
import json
import logging
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from shapelog._util.text import printable

_LINES_AT_ONCE = 4096


class ClosedPipe(Exception):
    """Nobody reads our results any more. typer would turn the OSError into a failure."""


def note(text: str) -> None:
    """A line on standard error, above any progress bar."""
    if "tqdm" in sys.modules:
        sys.modules["tqdm"].tqdm.write(text, file=sys.stderr)
    else:
        print(text, file=sys.stderr)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(printable(record.getMessage()))


@contextmanager
def showing_notes() -> Iterator[None]:
    """Prints what the library logs, as notes."""
    logger, handler = logging.getLogger("shapelog"), _Notes()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def print_json(rows: Iterable[Mapping[str, Any]]) -> None:
    def strict(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    lines = (json.dumps({key: strict(value) for key, value in row.items()}) for row in rows)
    text = "[" + ",\n ".join(itertools.islice(lines, _LINES_AT_ONCE))
    while more := list(itertools.islice(lines, _LINES_AT_ONCE)):
        emit(text + ",")
        text = " " + ",\n ".join(more)
    emit(text + "]")


def emit(text: str | Sequence[str]) -> None:
    if text:
        try:
            print(text if isinstance(text, str) else "\n".join(text), flush=True)
        except BrokenPipeError as error:
            raise ClosedPipe from error


def with_progress(work: Any, total: int, unit: str) -> Iterator[Any]:
    """A generator's items, under a bar if standard error is a terminal.

    The generator is closed however the loop ends, to stop its workers.
    """
    from tqdm import tqdm

    bar = tqdm(total=total, unit=unit, leave=False, file=sys.stderr, disable=None)
    with closing(work), bar:
        for item in work:
            bar.update()
            yield item
