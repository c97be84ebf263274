"""What `shapelog estimate` and `shapelog diff` print."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from shapelog._util.text import duration, plural, table, wrap
from shapelog.analysis.diffing import Change, LogDiff
from shapelog.analysis.estimates import Estimate
from shapelog.core.caveats import Bearing, bearing_on
from shapelog.core.ops import packet_of
from shapelog.core.ops.brief import SHORT_ID, brief, short_op
from shapelog.core.signature import Signature
from shapelog.query.notes import some_ops

_MOST_FAMILIES = 4
_NUMBERS = ("batch", "length", "TP", "time", "interval", "wall", "GiB", "reserved", "gain")


def estimate_table(estimates: Sequence[Estimate]) -> list[str]:
    """A row for each run and card, with its split by family below it."""
    cells = list(map(_estimate_cells, estimates))
    settings = ("mode", "dtype", "batch", "length", "TP", "card")
    alike = [name for name in settings if len({row[name] for row in cells}) == 1]
    headers = [name for name in cells[0] if name not in alike and any(row[name] for row in cells)]
    body = [
        [*(row[name] for name in headers), _remarks(found)]
        for row, found in zip(cells, estimates, strict=True)
    ]
    shared = ", ".join(f"{name} {cells[0][name]}" for name in alike if cells[0][name])
    legend = [f"in every row: {shared}"] if shared else []
    legend.append("time: estimated time of one step in compute kernels")
    legend.append("wall: with collectives and the host's launches; tokens/s: for each GPU")
    if not all(found.is_whole for found in estimates):
        legend.append("+?: and an unknown time more, in calls that are unpriced or not in the log")
    legend.append("GiB: peak memory")
    if "reserved" in headers:
        legend.append("reserved: the GiB that torch's allocator held")
    if "gain" in headers:
        legend.append("gain: the estimated speed-up of the whole step")
    return [*table(headers, body, _NUMBERS, elastic=["model", "card"]), *wrap("; ".join(legend))]


def _estimate_cells(found: Estimate) -> dict[str, Any]:
    high, more = (duration(found.high_us), "") if found.is_whole else ("?", "+?")
    return {
        "model": found.model,
        "mode": found.mode,
        "dtype": found.dtype,
        "batch": found.batch_size,
        "length": found.seq_len,
        "TP": found.tp,
        "card": found.card,
        "time": duration(found.time_us) + more,
        "interval": f"{duration(found.low_us)}-{high}",
        "wall": duration(found.wall_us) + more,
        "GiB": _gib(found.gpu_peak_bytes) or "?",
        "reserved": _gib(found.gpu_reserved_bytes),
        "fits": {True: "yes", False: "no", None: "?"}[found.fits],
        "gain": found.speedup and f"{found.speedup:.2f}x",
    }


def _gib(size: int | None) -> str | None:
    return None if size is None else f"{size / 2**30:.1f}"


def _remarks(found: Estimate) -> str:
    """The line below a row: its split by family, and what casts doubt on its figures."""
    greatest = list(found.by_family.items())[:_MOST_FAMILIES]
    parts = [", ".join(f"{family} {us / found.time_us:.0%}" for family, us in greatest)]
    if found.comm_us:
        parts.append(f"collectives {duration(found.comm_us)}")
    if found.tokens_per_s:
        parts.append(f"{'' if found.is_whole else 'under '}{found.tokens_per_s:,.0f} tokens/s")
    if found.mfu and found.is_whole:
        parts.append(f"MFU {found.mfu:.1%}")
    if found.launch_bound:
        parts.append("launch-bound")
    if found.compile_seconds is not None:
        events = (
            plural(found.graph_breaks or 0, "graph break"),
            plural(found.recompiles or 0, "recompile"),
        )
        parts.append(f"compiled in {found.compile_seconds:.0f} s, {', '.join(events)}")
    if caveats := bearing_on(found.caveats, Bearing.TIME | Bearing.MEMORY):
        parts.append(f"caveats: {', '.join(caveats)}")
    if found.unpriced:
        parts.append(f"unpriced: {some_ops(dict.fromkeys(map(packet_of, found.unpriced)))}")
    return "; ".join(filter(None, parts))


def diff_lines(changes: Sequence[Change]) -> list[Change]:
    """A pair is one line, which its added call stands for."""
    return [change for change in changes if not (change.partner and change.kind == "removed")]


def diff_table(lines: Sequence[Change]) -> list[str]:
    """A row for each of `diff_lines`."""
    headers = ["id", "change", "op", "inputs", "calls", "time"]
    return table(headers, map(_diff_cells, lines), ["calls", "time"], elastic=["op", "inputs"])


def _diff_cells(change: Change) -> list[str]:
    signature, kind, old_count = change.signature, change.kind, change.old_count
    op, was = short_op(signature.op), ""
    if change.partner:
        old = change.partner.signature
        old_count = change.partner.old_count
        if packet_of(old.op) != packet_of(signature.op):
            kind, op = "backend", f"{short_op(old.op)} -> {op}"
        elif old.mask != signature.mask:
            kind, was = "mask", f"{old.mask or 'unknown'} -> {signature.mask or 'unknown'}"
        elif old.id == signature.id:
            kind, was = "tf32", "off -> on" if change.tf32 else "on -> off"
        else:
            kind, was = "layout", _layout_change(old, signature)
    calls = f"{_count(old_count)} -> {_count(change.new_count)}"
    time = "unpriced" if change.is_unpriced else _signed(change.net_us)
    return [signature.id[:SHORT_ID], kind, op, brief(signature), calls, time, was]


def _count(calls: float) -> str:
    """A call that only some steps make has a fraction."""
    return f"{calls:,.3f}".rstrip("0").removesuffix(".")


def _layout_change(old: Signature, new: Signature) -> str:
    for before, after in zip(old.input_tensors, new.input_tensors, strict=False):
        if before.significant_strides != after.significant_strides:
            return f"strides {before.strides} -> {after.strides}"
    return ""


def _signed(us: float) -> str:
    return ("-" if us < 0 else "+") + duration(abs(us))


def diff_summary(comparison: LogDiff) -> list[str]:
    """How many calls changed, and by how much time."""
    lines = diff_lines(comparison.changes)
    if not lines:
        if comparison.is_same:
            return ["the logs hold the same calls"]
        if not comparison.old.runs:
            return ["there are no calls to compare"]
        return ["no logged call differs, but a run ended early, so its later calls may"]
    kinds = Counter("replaced" if change.partner else change.kind for change in lines)
    counted = ", ".join(f"{n:,} {kind.replace('count', 'recounted')}" for kind, n in kinds.items())
    summary = wrap(f"{plural(len(lines), 'change')}: {counted}; {_total(comparison)}")
    return [*wrap(_fused(lines)), *summary, *wrap(_wall_and_peak(comparison))]


def _fused(lines: Sequence[Change]) -> str:
    """What the kernels of Inductor that NEW has took the place of."""
    kernels = [change for change in lines if change.family == "inductor" and not change.old_count]
    gone = [change for change in lines if not change.partner and change.change_us < 0]
    if not kernels or not gone:
        return ""
    ops = {op for change in kernels for op in change.signature.arguments.get("ops", ())}
    calls = _count(sum(change.old_count - change.new_count for change in gone))
    return (
        f"fused: {calls} calls ({duration(-sum(change.change_us for change in gone))}) became "
        f"{_count(sum(change.new_count for change in kernels))} of Inductor's kernels "
        f"({duration(sum(change.change_us for change in kernels))}), of {', '.join(sorted(ops))}"
    )


def _wall_and_peak(comparison: LogDiff) -> str:
    """Of one run on each side, where they tell more than the busy time does."""
    if comparison.why_no_total or not comparison.old.runs == comparison.new.runs == 1:
        return ""
    (old,), (new,) = comparison.old.steps.values(), comparison.new.steps.values()
    parts = []
    if not all(math.isclose(step.wall_us, step.busy_us) for step in (old, new)):
        parts.append(f"estimated wall time: {duration(old.wall_us)} -> {duration(new.wall_us)}")
    if old.peak_bytes and new.peak_bytes:
        parts.append(f"peak memory: {_gib(old.peak_bytes)} -> {_gib(new.peak_bytes)} GiB")
    return "; ".join(parts)


def _total(comparison: LogDiff) -> str:
    if reason := comparison.why_no_total:
        return f"there is no total, as {reason}"
    old, new = comparison.old, comparison.new
    cards = " and ".join(sorted(card or "a CPU" for card in old.cards | new.cards))
    subject = f"estimated busy time of one step on {cards}"
    if old.has_unpriced or new.has_unpriced:  # which are alike on both sides
        change = _signed(new.estimated_us - old.estimated_us)
        return f"{subject}: {change}; there is no total, as both logs have unpriced calls"
    growth = f" ({new.estimated_us / old.estimated_us - 1:+.1%})" if old.estimated_us else ""
    return f"{subject}: {duration(old.estimated_us)} -> {duration(new.estimated_us)}{growth}"
