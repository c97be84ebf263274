"""Two results files side by side."""

from collections import Counter
from dataclasses import dataclass, replace

from shapelog.replay import stats
from shapelog.replay.files import Saved
from shapelog.replay.results import Result


@dataclass(frozen=True)
class Comparison:
    pairs: list[tuple[Result, Result]]  # the new one carries its speed-up over the old
    only_old: list[Result]
    only_new: list[Result]
    differences: list[str]  # between the environments


def compare(old: Saved, new: Saved, min_effect: float) -> Comparison:
    """Implementations are matched by name, or by position if the files share no name."""
    by_name = bool({r.impl for r in old.results} & {r.impl for r in new.results})

    def keyed(saved: Saved) -> dict[tuple, Result]:
        ran = (result for result in reversed(saved.results) if result.status != "skipped")
        return dict(reversed({(r.id, r.impl if by_name else r.position): r for r in ran}.items()))

    before, after = keyed(old), keyed(new)
    settings = dict.fromkeys([*old.environment, *new.environment])
    values = [(name, old.environment.get(name), new.environment.get(name)) for name in settings]
    return Comparison(
        pairs=[
            (before[k], _against(before[k], after[k], min_effect)) for k in after if k in before
        ],
        only_old=[result for key, result in before.items() if key not in after],
        only_new=[result for key, result in after.items() if key not in before],
        differences=[f"{name}: {was} -> {now}" for name, was, now in values if was != now],
    )


def _against(old: Result, new: Result, min_effect: float) -> Result:
    if not old.samples_us or not new.samples_us:
        return replace(new, speedup=None, speedup_low=None, speedup_high=None, verdict=None)
    found = stats.unpaired(old.samples_us, new.samples_us, min_effect)
    bounds = {"speedup_low": found.low, "speedup_high": found.high}
    return replace(new, speedup=found.value, verdict=found.verdict, **bounds)  # type: ignore[arg-type]


def function_changes(old: Result, new: Result) -> list[tuple[str, float]]:
    """The change in each function's instructions per call, the largest first."""
    changes: Counter[str] = Counter()
    changes.update(dict(zip(new.functions, new.function_instructions, strict=False)))  # type: ignore[arg-type]
    changes.subtract(dict(zip(old.functions, old.function_instructions, strict=False)))  # type: ignore[arg-type]
    moved = [(name, float(change)) for name, change in changes.items() if abs(change) >= 1]
    return sorted(moved, key=lambda item: -abs(item[1])) if old.functions and new.functions else []
