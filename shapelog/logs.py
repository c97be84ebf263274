"""Stored logs as Python objects: counters of signatures, or a DataFrame."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from shapelog.signature import Signature
from shapelog.store.places import locate
from shapelog.store.select import Selection, select

if TYPE_CHECKING:
    import pandas as pd


def open_logs(path: str | Path | None = None) -> dict[str, Counter[Signature]]:
    """The calls of each op in a log file or folder, summed over phases and runs."""
    logs: dict[str, Counter[Signature]] = {}
    for tally in select(locate(path), Selection()).tallies():
        logs.setdefault(tally.signature.op, Counter())[tally.signature] = tally.count
    return logs


def load(path: str | Path | None = None, op: str | None = None) -> "pd.DataFrame":
    """One row per signature, phase and run."""
    return select(locate(path), Selection(ops=op or "all")).rows.to_pandas()
