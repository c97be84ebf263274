"""A script's counts, kept in files as they are made.

`counters` is mapped into the worker's memory, so counting costs no system call and survives any
signal. It holds pairs of integers: the steps done, then each site's started and returned calls.
`records` is a stream of pickles: each row when it is new or changed, each site, and the facts.
"""

import contextlib
import mmap
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shapelog.core.run import Compilation, Entry, Holding, Place, counted

_PAIR_BYTES = 16
_CHUNK_BYTES = 1 << 16  # a multiple of every system's page size


@dataclass
class Facts:
    """What a journal says of the run as a whole."""

    versions: dict[str, str] = field(default_factory=dict)
    caveats: set[str] = field(default_factory=set)
    calls_seen: bool = False  # whether anything ran, also outside --ops
    gpu_peak_bytes: int | None = None
    gpu_reserved_bytes: int | None = None
    compilation: Compilation | None = None
    memory: tuple[Holding, ...] = ()
    calls_per_step: dict[int, float] | None = None  # by each site's pair
    raised: Entry | None = None  # the call that ended the script


@dataclass(frozen=True)
class JournalRow:
    """One site of a journal, as the worker left it."""

    entry: Entry  # which counts the calls that returned
    running: bool  # whether a call was under way when the worker ended


@dataclass(frozen=True)
class Journal:
    """All that a script's worker wrote down."""

    rows: list[JournalRow]
    steps_done: int
    facts: Facts


class JournalWriter:
    """The worker's end of a journal."""

    def __init__(self, folder: Path) -> None:
        self._records = (folder / "records").open("ab", buffering=0)
        self._counters = (folder / "counters").open("a+b")
        self._chunk = memoryview(b"")
        self.pairs = 0
        self.steps = self.new_pair()

    def new_pair(self) -> Any:
        start = self.pairs * _PAIR_BYTES
        if start % _CHUNK_BYTES == 0:
            self._counters.write(bytes(_CHUNK_BYTES))
            self._counters.flush()  # a full disk fails here, not in a store
            self._chunk = memoryview(mmap.mmap(self._counters.fileno(), _CHUNK_BYTES, offset=start))
        self.pairs += 1
        return self._chunk[start % _CHUNK_BYTES :][:_PAIR_BYTES].cast("q")

    def write_row(self, number: int, entry: Entry) -> None:
        self._records.write(pickle.dumps((number, entry)))

    def new_site(self, row_number: int, place: Place) -> Any:
        pair = self.new_pair()
        self._records.write(pickle.dumps((self.pairs - 1, row_number, place)))
        return pair

    def write_facts(self, facts: Facts) -> None:
        self._records.write(pickle.dumps(facts))


def read_journal(folder: Path) -> Journal:
    counters = memoryview((folder / "counters").read_bytes()).cast("q")
    entries, sites, facts = {}, [], Facts()
    # The last record is cut short if the worker was killed while writing it.
    with (folder / "records").open("rb") as file, contextlib.suppress(EOFError, pickle.PickleError):
        while True:
            match pickle.load(file):
                case Facts() as latest:
                    facts = latest
                case (number, entry):
                    entries[number] = entry
                case site:
                    sites.append(site)
    rows, per_step = [], facts.calls_per_step
    for pair, number, place in sites:
        started, returned = counters[2 * pair : 2 * pair + 2]
        mean = None if per_step is None else per_step.get(pair, 0.0)
        rows.append(JournalRow(counted(entries[number], place, returned, mean), started > returned))
    return Journal(rows, counters[0], facts)
