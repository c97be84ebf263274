"""Whether the second of two logs is slower than the first, or takes more memory."""

from collections.abc import Iterator

from shapelog.analysis.diffing import LogDiff
from shapelog.core.caveats import Caveat


def gate_failures(logs: LogDiff, slower: float | None, memory: float | None) -> list[str]:
    """Both limits are in percent. A gate that cannot tell does not pass."""
    if slower is None and memory is None:
        return []
    if not (logs.old.runs and logs.new.runs):
        return ["there are no calls to compare"]
    failures = [] if slower is None else list(_slower(logs, slower))
    return failures + ([] if memory is None else list(_larger(logs, memory)))


def _grown(subject: str, old: float, new: float, percent: float) -> Iterator[str]:
    if new > old * (1 + percent / 100 + 1e-9):
        growth = f"by {new / old - 1:.1%}" if old else "from nothing"
        yield f"{subject} grew {growth}, where {percent:g}% is allowed"


def _slower(logs: LogDiff, percent: float) -> Iterator[str]:
    new = logs.new
    if reason := logs.why_no_total:
        yield f"the step's time cannot be compared: {reason}"
        return
    for (before, after), name in zip(_paired(logs), new.steps, strict=True):
        subject = f"of {name}" if len(new.steps) > 1 else "of the step"
        busy = _grown(f"the estimated busy time {subject}", before.busy_us, after.busy_us, percent)
        wall = _grown(f"the estimated wall time {subject}", before.wall_us, after.wall_us, percent)
        yield from [*busy, *wall][:1]


def _larger(logs: LogDiff, percent: float) -> Iterator[str]:
    sides = logs.old, logs.new
    peaks = [step.peak_bytes for side in sides for step in side.steps.values()]
    if None in peaks or any(side.failures or Caveat.PARTIAL in side.caveats for side in sides):
        yield "a run's peak memory is unknown, or its run ended early"
    elif logs.old.runs != logs.new.runs:
        yield "the two logs hold different numbers of runs"
    else:
        for (before, after), name in zip(_paired(logs), logs.new.steps, strict=True):
            yield from _grown(f"the peak of {name}", before.peak_bytes, after.peak_bytes, percent)


def _paired(logs: LogDiff) -> Iterator[tuple]:
    """By name. Runs with other names go together in the order of those names."""
    old, new = logs.old.steps, logs.new.steps
    others = (old[name] for name in old if name not in new)
    return ((old.get(name) or next(others), step) for name, step in new.items())
