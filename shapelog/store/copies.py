"""Finding the runs that a folder holds twice, as after a user has copied or filtered a log."""

from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc

from shapelog.core.run import is_own_file
from shapelog.store.log_file import open_log, read_file, runs_in


@dataclass(frozen=True)
class Repeat:
    """A file that holds a run of the same name as another file does."""

    run: str
    path: Path
    original: Path
    is_copy: bool  # if not, the two are different runs of one name, and both count

    def __str__(self) -> str:
        names = " and ".join(sorted((self.path.name, self.original.name)))
        if self.is_copy:
            outcome = f"only {self.original.name} is counted, though pandas would count both"
            return f"{names} hold the same run; {outcome}; move {self.path.name} away"
        return f"{names} hold different rows of one run's name, and both are counted"


@dataclass(frozen=True)
class _Holder:
    """What one file holds of one run."""

    path: Path
    source: str | None
    is_own_file: bool
    is_ours: bool  # whether shapelog saved it last
    calls: Set[tuple]


def repeats(files: list[Path]) -> Iterator[Repeat]:
    """For each run that several of the files hold, all but the original."""

    def rank(holder: _Holder) -> tuple:
        name = holder.path.name
        return not holder.is_own_file, -len(holder.calls), not holder.is_ours, len(name), name

    files_by_run = defaultdict(list)
    for file in files if len(files) > 1 else ():
        for run in runs_in(file):
            files_by_run[run].append(file)
    for run, holders in files_by_run.items():
        if len(holders) == 1:
            continue
        original, *others = sorted((_holder(file, run) for file in holders), key=rank)
        counted = [original]
        for holder in others:
            first = next((earlier for earlier in counted if _is_copy(holder, earlier)), None)
            if first is None:
                counted.append(holder)
            yield Repeat(run, holder.path, (first or original).path, first is not None)


def _holder(path: Path, run: str) -> _Holder:
    columns = ["op", "args", "phase", "count"]
    rows = read_file(path, ["run", *columns]).filter(pc.field("run") == run)
    calls = set(zip(*(rows[name].to_pylist() for name in columns), strict=True))
    with open_log(path) as (_, header):
        return _Holder(path, runs_in(path)[run], is_own_file(path, run), bool(header), calls)


def _is_copy(holder: _Holder, earlier: _Holder) -> bool:
    """Beside a run's own file, even an edited or outdated copy is one."""
    know_sources = all(found.source or found.is_ours for found in (holder, earlier))
    if know_sources and holder.source != earlier.source:
        return False
    return earlier.is_own_file or holder.calls <= earlier.calls
