"""Which of a results file's speed-ups an estimate may be credited with."""

from dataclasses import dataclass
from pathlib import Path

from shapelog._util.errors import ShapeLogError
from shapelog._util.spelling import setting
from shapelog._util.text import plural
from shapelog.bench.replay.files import Saved, read_results
from shapelog.bench.replay.impls import ATEN
from shapelog.bench.replay.outcomes import Checked, Status
from shapelog.bench.replay.results import Result, stop_text
from shapelog.bench.replay.stats import Verdict
from shapelog.bench.replay.totals import by_position
from shapelog.core.cards import card_named
from shapelog.core.ops.brief import SHORT_ID
from shapelog.core.ops.regions import is_region


@dataclass(frozen=True)
class Credit:
    """The rows of one implementation that have a speed-up, and what they leave out."""

    results: list[Result]
    device_name: str
    notes: list[str]


def read_credit(path: Path) -> Credit:
    """Of the first implementation that was compared. It must be right, and timed on a GPU."""
    saved = read_results(path)
    impls = by_position(saved.results)
    baselines = impls.pop(0, [])
    timed = [own for own in impls.values() if any(result.speedup for result in own)]
    own = next(iter(timed or impls.values()), [])
    compared = [result for result in own if result.speedup and result.status is Status.OK]
    if faults := [*_faults(own), *_timing_faults(saved, baselines, compared)]:
        causes, remedies = zip(*faults, strict=True)
        raise ShapeLogError(
            f"{own[0].impl} in {path} cannot go into an estimate, as it {', and '.join(causes)}; "
            f"{', and '.join(remedies)}"
        )
    if not compared:
        stop = stop_text(saved.results)
        raise ShapeLogError(
            f"{path} holds no speed-up{f', as its replay {stop}' if stop else ''}; replay both "
            f"passes ({setting('phase', 'forward,backward')}) with aten and yours, and save them"
        )
    notes = _gaps(saved, own, compared)
    if others := [rows[0].impl for rows in impls.values() if rows is not own]:
        notes.append(f"left out {', '.join(others)}; replay each alone to see its gain")
    return Credit(compared, saved.environment.get("device_name") or "an unknown GPU", notes)


def _faults(own: list[Result]) -> list[tuple[str, str]]:
    """Each has a cause and a remedy."""
    troubles = {
        "was wrong": [result for result in own if result.status is Status.WRONG],
        "failed": [result for result in own if result.status is Status.FAILED],
        "was not checked": [r for r in own if r.speedup and r.checked is Checked.NONE],
    }
    for words, rows in troubles.items():
        if rows:
            where = f"{len(rows):,} of {plural(len(own), 'signature')}"
            first = rows[0].id[:SHORT_ID]
            return [(f"{words} on {where}", f"replay it again once it passes on {first}")]
    return []


def _timing_faults(
    saved: Saved, baselines: list[Result], compared: list[Result]
) -> list[tuple[str, str]]:
    if not compared:
        return []
    faults = []
    if not _was_on_gpu(saved):
        place = "a CPU" if saved.environment or compared[0].timer else "an unknown device"
        faults.append(
            (f"was timed on {place}", f"replay it on a GPU, or suppose a {setting('speedup')}")
        )
    if baselines and baselines[0].impl != ATEN.name:
        cause = f"was timed against {baselines[0].impl} and not the logged calls"
        faults.append((cause, "make aten the baseline"))
    return faults


def _was_on_gpu(saved: Saved) -> bool:
    if device := saved.environment.get("device"):
        return device == "cuda"
    # A file that another tool saved has no environment. Only a GPU's timers give a launch time.
    is_card = card_named(saved.environment.get("device_name")) is not None
    return is_card or any(result.launch_us for result in saved.results)


def _gaps(saved: Saved, own: list[Result], compared: list[Result]) -> list[str]:
    notes = []
    if stop := stop_text(saved.results):
        notes.append(f"warning: the replay that saved these speed-ups {stop}")
    elif skipped := sum(result.status is Status.SKIPPED for result in own):
        notes.append(f"{own[0].impl} skipped {skipped:,} of {plural(len(own), 'signature')}")
    if unclear := sum(result.verdict == Verdict.UNCLEAR for result in compared):
        notes.append(f"warning: the verdict was unclear on {plural(unclear, 'signature')}")
    if dtype := saved.environment.get("dtype"):
        notes.append(f"warning: the calls were replayed in {dtype}, whatever their logged dtype")
    older = [r for r in compared if r.time_share is None and is_region(r.op)]
    if any("grad_output" in result.signature and not result.with_forward for result in older):
        notes.append(
            "warning: this older file timed backward passes alone, so it may credit work that "
            "only moved to the forward pass; replay again"
        )
    return notes
