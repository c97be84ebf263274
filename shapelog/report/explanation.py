"""What `shapelog explain` prints."""

from collections import Counter
from collections.abc import Iterable

from shapelog._util.text import duration, percent, printable, table, wrap
from shapelog.analysis.explaining import Explanation
from shapelog.core.ops.brief import brief, short_op

_NO_MODULE = "(outside any module)"
_MOST_ROWS = 5  # of each table, so that all fit on one screen
_MOST_HOLDERS = 3
_KINDS = "weights", "gradients", "optimizer", "activations", "other"


def explanation_lines(found: Explanation) -> list[str]:
    estimate = found.estimate
    summary = f"one step takes {duration(found.time_us)} of {found.basis}"
    if estimate.wall_us > 1.001 * estimate.time_us:
        summary += f", and an estimated {duration(estimate.wall_us)} on the clock"
    parts = _time(found), _slow(found), _memory(found), _advice(found)
    return [*wrap(f"{estimate.run}: {summary}"), *(line for p in parts if p for line in ("", *p))]


def _in_model(module: str | None) -> str:
    """Without the model's class, unless that is all of it."""
    return "-" if module is None else module.partition(".")[2] or module


def _greatest(amounts: Iterable[tuple[str, float]]) -> list[tuple[str, float]]:
    totals: dict[str, float] = {}
    for name, amount in amounts:
        totals[name] = totals.get(name, 0) + amount
    return sorted(totals.items(), key=lambda pair: -pair[1])[:_MOST_ROWS]


def _time(found: Explanation) -> list[str]:
    lines = []
    outside = {"optimizer": "(the optimizer)"}
    by_module = (
        (_in_model(place.module or outside.get(phase or "", _NO_MODULE)), us)
        for place, phase, us in found.times
    )
    by_line = (
        (place.source or outside.get(phase or "", "-"), us) for place, phase, us in found.times
    )
    for title, amounts in (("time by module", by_module), ("time by line", by_line)):
        rows = [[duration(us), percent(us, found.time_us), name] for name, us in _greatest(amounts)]
        if any(name not in ("-", _NO_MODULE) for *_, name in rows):
            lines += table(["time", "share", title], rows, ["time", "share"], [title])
    return lines


def _slow(found: Explanation) -> list[str]:
    title = "calls furthest above their estimates"
    rows = [
        [duration(site.us), duration(us), f"{short_op(site.op)} {brief(site.signature)}"]
        for site, us in found.slow[:_MOST_ROWS]
    ]
    return (
        table(["measured", "estimate", title], rows, ["measured", "estimate"], [title])
        if rows
        else []
    )


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f}"


def _memory(found: Explanation) -> list[str]:
    if not found.memory:
        return []
    kinds: Counter[str] = Counter()
    for holding in found.memory:
        kinds[holding.kind] += holding.bytes
    split = ", ".join(f"{kind} {_gib(kinds[kind])}" for kind in _KINDS if kinds[kind])
    placed = [holding for holding in found.memory if holding.source or holding.module]
    largest = sorted(placed, key=lambda one: (one.kind != "activations", -one.bytes))
    rows = [[_gib(h.bytes), h.kind, h.source or "-", _in_model(h.module)] for h in largest]
    headers = ["GiB", "kind", "line", "module"]
    holders = table(headers, rows[:_MOST_HOLDERS], ["GiB"], ["line", "module"]) if rows else []
    return [*wrap(f"memory at the peak, {_gib(kinds.total())} GiB: {split}"), *holders]


def _advice(found: Explanation) -> list[str]:
    if not found.advice:
        return ["what to change: nothing that shapelog looks for would save 2% of the step"]
    lines, step_us = (
        ["what to change, by estimated saving:"],
        max(found.estimate.wall_us, found.time_us),
    )
    for finding in found.advice[:_MOST_ROWS]:
        us, place = finding.saving_us, finding.place
        saving = "unknown" if us is None else f"{percent(us, step_us)} ({duration(us)})"
        where = place.source or (place.module and _in_model(place.module))
        lines.append(printable(f"{finding.kind}, {saving}" + f", at {where}" * bool(where)))
        lines += wrap(finding.text, "    ")
    if (more := len(found.advice) - _MOST_ROWS) > 0:
        lines.append(f"--json lists {more} more")
    return lines
