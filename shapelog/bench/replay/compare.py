"""Two results files side by side."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shapelog._util.text import plural
from shapelog.bench.replay import stats
from shapelog.bench.replay.files import Saved
from shapelog.bench.replay.outcomes import Status
from shapelog.bench.replay.passes import counted_once
from shapelog.bench.replay.results import Result, stop_text
from shapelog.bench.replay.totals import total_us


@dataclass(frozen=True)
class Comparison:
    """The rows of two results files, matched up. A skipped row counts as absent."""

    old: Saved
    new: Saved
    pairs: list[tuple[Result, Result]]  # the new one carries its speed-up over the old
    only_old: list[Result]
    only_new: list[Result]
    differences: list[str]  # between the environments

    def share_of_old_time(self, position: int, chosen: Sequence[Result]) -> float:
        """How much of one implementation's time is in these rows of the old file.

        What the old replay left out has no time, and counts by its estimate.
        """
        own = [result for result in self.old.results if result.position == position]
        keys = {result.key for result in chosen if result.position == position}
        counted = counted_once(own)
        whole = total_us(own)
        part = sum(r.count * (r.median_us or 0) for r in counted if r.key in keys)
        # A file of an older format has no estimates.
        by_time = any(result.time_share for result in own)
        weights = [(r.time_share or 0) if by_time else r.count for r in own]
        left_out = sum(weight for r, weight in zip(own, weights, strict=True) if r.was_left_out)
        return (part / whole if whole else 1) * (1 - left_out / (sum(weights) or 1))

    def warnings(self) -> list[str]:
        """What makes the two files less alike, or less complete, than they seem."""
        found = [f"the environments differ in {difference}" for difference in self.differences]
        for side, saved in (("old", self.old), ("new", self.new)):
            if stop := stop_text(saved.results):
                found.append(f"the {side} file's replay {stop}")
            elif left_out := {result.key for result in saved.results if result.was_left_out}:
                count = plural(len(left_out), "signature")
                found.append(f"the {side} file's replay left out {count} for time")
        if unlike := sum(_time_other_passes(old, new) for old, new in self.pairs):
            found.append(
                f"no verdict for {plural(unlike, 'backward row')} that only one file timed with "
                "the forward pass; replay both alike"
            )
        return found


def compare(old: Saved, new: Saved, min_effect: float, fail_slower: float | None) -> Comparison:
    """Implementations are matched by name, or by position if the files share no name.

    Both thresholds are percentages. A finer gate lowers `min_effect`.
    """
    least = min_effect / 100
    if fail_slower is not None:
        least = min(least, fail_slower / 100 + stats.RUN_MARGIN)
    by_name = bool({r.impl for r in old.results} & {r.impl for r in new.results})
    before, after = _by_key(old, by_name), _by_key(new, by_name)
    pairs = [(before[k], _against(before[k], after[k], least)) for k in after if k in before]
    differences = _differences(old.environment, new.environment)
    timers = Counter((a.timer, b.timer) for a, b in pairs if a.launch_us and b.launch_us)
    for (was, now), count in timers.items():
        if was != now:  # `--timer auto` chooses for each row
            differences.append(f"the timer of {plural(count, 'row')}: {was} -> {now}")
    return Comparison(
        old=old,
        new=new,
        pairs=pairs,
        only_old=[result for key, result in before.items() if key not in after],
        only_new=[result for key, result in after.items() if key not in before],
        differences=differences,
    )


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    if bool(old) != bool(new):
        return [f"what they record: the {'new' if old else 'old'} file has none"]
    names = dict.fromkeys([*old, *new])
    return [f"{n}: {old.get(n)} -> {new.get(n)}" for n in names if old.get(n) != new.get(n)]


def _by_key(saved: Saved, by_name: bool) -> dict[tuple, Result]:
    found: dict[tuple, Result] = {}
    seen: Counter[tuple] = Counter()  # a name may repeat, as `<lambda>` does
    for result in saved.results:
        key = result.key, result.impl if by_name else result.position
        seen[key] += 1
        if result.status != Status.SKIPPED:
            found[*key, seen[key]] = result
    return found


def _time_other_passes(old: Result, new: Result) -> bool:
    return bool(old.samples_us and new.samples_us) and old.with_forward != new.with_forward


def _against(old: Result, new: Result, min_effect: float) -> Result:
    if not old.samples_us or not new.samples_us or _time_other_passes(old, new):
        return replace(new, speedup=None, speedup_low=None, speedup_high=None, verdict=None)
    found = stats.unpaired(old.samples_us, new.samples_us, min_effect)
    return replace(
        new,
        speedup=found.value,
        speedup_low=found.low,
        speedup_high=found.high,
        verdict=found.verdict,
    )


def function_changes(old: Result, new: Result) -> list[tuple[str, float]]:
    """The change in each function's instructions per call, the largest first."""
    if not old.functions or not new.functions:
        return []
    changes: Counter[str] = Counter()
    changes.update(dict(zip(new.functions, new.function_instructions, strict=False)))  # type: ignore[arg-type]
    changes.subtract(dict(zip(old.functions, old.function_instructions, strict=False)))  # type: ignore[arg-type]
    moved = [(name, float(change)) for name, change in changes.items() if abs(change) >= 1]
    return sorted(moved, key=lambda item: -abs(item[1]))
