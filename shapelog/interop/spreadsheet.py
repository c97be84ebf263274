"""Plain CSV, one row per signature, safe to open in a spreadsheet."""

import csv
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shapelog.query.calls import CallStats

_CELL_LIMIT = 32_000  # characters; Excel splits a row at a longer cell


def _safe(value: Any) -> Any:
    """Text that starts like a formula gets a leading quote, so that it stays text."""
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    if isinstance(value, list):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    text = f"'{value}" if is_formula else value
    return text if len(text) <= _CELL_LIMIT else f"{text[:_CELL_LIMIT]}..."


def convert(stats: CallStats) -> dict[str, Any]:
    return {_safe(name): _safe(value) for name, value in stats.with_sizes(stats.facts()).items()}


def write(path: Path, items: Iterable[tuple[CallStats, dict[str, Any]]]) -> None:
    """The rows wait on disk, since the last of them may still add a column to the header."""
    names: dict[str, None] = {}
    with tempfile.TemporaryFile("w+", encoding="ascii", dir=path.parent) as waiting:
        for _, row in items:
            names |= dict.fromkeys(row)
            print(json.dumps(row), file=waiting)
        waiting.seek(0)
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(names))
            writer.writeheader()
            writer.writerows(map(json.loads, waiting))
