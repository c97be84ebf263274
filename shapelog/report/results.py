"""What `shapelog replay` and `shapelog compare` print."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from shapelog.ops.brief import SHORT_ID, short_op, some_models
from shapelog.replay.compare import Comparison, function_changes
from shapelog.replay.results import RAW_FIELDS, Result, fill_shares
from shapelog.replay.settings import OVER_BUDGET
from shapelog.replay.totals import by_signature, regressions, totals
from shapelog.signature import DTYPES
from shapelog.text import duration, markdown_table, percent, plural, table, wrap

_WORDS = ("id", "op", "shape", "impl", "verdict", "function", "note")
_ELASTIC = ("shape", "impl", "function")
_SHOWN = 5  # of regressions, reasons, functions and the like
_MODELS_SHOWN = 12


def records(results: Sequence[Result]) -> list[dict[str, Any]]:
    fill_shares(results)
    return [{k: v for k, v in vars(result).items() if k not in RAW_FIELDS} for result in results]


def _table(rows: Sequence[dict[str, Any]], markdown: bool) -> list[str]:
    """Columns that are empty throughout are left out. `note` goes below its row."""
    if not rows:
        return []
    names = dict.fromkeys(name for row in rows for name in row)
    headers = [name for name in names if any(row.get(name) not in (None, "-", "") for row in rows)]
    right = [name for name in headers if name.split(",")[0] not in _WORDS]
    if markdown:
        return markdown_table(headers, [[row.get(name) for name in headers] for row in rows], right)
    headers = [name for name in headers if name != "note"]
    cells = [[row.get(name) for name in (*headers, "note")] for row in rows]
    return table(
        headers, cells, right, elastic=[name for name in headers if name.startswith(_ELASTIC)]
    )


def _times(ratio: float | None) -> str | None:
    return None if ratio is None else f"{ratio:.2f}x" if ratio < 100 else f"{ratio:.0f}x"


def _outcome(result: Result) -> dict[str, Any]:
    bounds = result.speedup_low, result.speedup_high
    return {
        "speedup": _times(result.speedup),
        "interval": result.speedup and "-".join(f"{bound or 0:.2f}" for bound in bounds),
        "verdict": result.verdict if result.status == "ok" else result.status,
    }


def _timing(result: Result) -> dict[str, Any]:
    marks = "~" * result.overhead_bound + "!" * result.drift
    return {"median": marks + duration(result.median_us)}


def _details(result: Result) -> str:
    parts = [result.reason] if result.status != "ok" else []
    parts += [f"launch {duration(result.launch_us)}"] if result.launch_us else []
    parts += [f"compiled in {result.compile_seconds:.1f} s"] if result.compile_seconds else []
    parts += [f"{result.instructions:,.0f} instructions"] if result.instructions else []
    return "; ".join(filter(None, [*parts, ", ".join(name[:60] for name in result.kernels)]))


def _title(result: Result, with_op: bool) -> str:
    return f"{short_op(result.op)} {result.shape}" if with_op else result.shape


def _alone(result: Result, with_op: bool) -> dict[str, Any]:
    return {
        "id": result.id[:SHORT_ID],
        "shape": _title(result, with_op),
        "calls": result.count,
        **_timing(result),
        "IQR": result.median_us and f"{(result.iqr_us or 0) / result.median_us:.0%}",
        "share": result.share and f"{result.share:.0%}",
        "TFLOP/s": result.tflops and f"{result.tflops:.3g}"[:6],
        "GB/s": result.gb_per_s and f"{result.gb_per_s:.{result.gb_per_s < 100:d}f}",
        "note": "; ".join(filter(None, [_details(result), some_models(result.models, 3)])),
    }


def _beside(result: Result, with_op: bool) -> dict[str, Any]:
    head = {"id": result.id[:SHORT_ID], "shape": _title(result, with_op)}
    return {
        **(dict.fromkeys(head) if result.position else head),
        "impl": result.impl.rpartition(".py:")[2],
        **_timing(result),
        **_outcome(result),
        "note": _details(result),
    }


def replay_table(results: Sequence[Result], markdown: bool = False) -> list[str]:
    fill_shares(results)
    groups = [g for g in by_signature(results) if any(r.status != "skipped" for r in g)]
    shown = [result for group in groups for result in group]
    with_op = len({result.op for result in shown}) > 1
    row = _beside if any(result.position for result in results) else _alone
    legend = [
        *(["~ mostly call overhead"] if any(r.overhead_bound for r in shown) else []),
        *(["! drifted while it was timed"] if any(r.drift for r in shown) else []),
    ]
    rows = [row(result, with_op) for result in shown]
    dtypes = {result.shape.rpartition(" ")[2] for result in shown}
    if len(dtypes) == 1 and (dtype := dtypes.pop()) in DTYPES:  # said once, to save room
        legend.insert(0, f"in every row: {dtype}")
        for cells in rows:
            cells["shape"] = cells["shape"] and cells["shape"].removesuffix(f" {dtype}")
    return [*_table(rows, markdown), *([*[""] * markdown, "; ".join(legend)] if legend else [])]


def replay_summary(
    results: Sequence[Result], command_for: Callable[[str], str], markdown: bool = False
) -> list[str]:
    groups, counts = by_signature(results), Counter(result.status for result in results)
    timed = [group[0] for group in groups if any(result.median_us for result in group)]
    calls = percent(sum(result.count for result in timed), sum(group[0].count for group in groups))
    text = f"Timed {len(timed):,} of {plural(len(groups), 'signature')}, {calls} of calls."
    text += "".join(f" {counts[name]:,} {name}." for name in ("wrong", "failed") if counts[name])
    lines = ["", *wrap(text)]
    if len(groups[0]) > 1:
        lines += _totals(groups, markdown)
    if worst := regressions(results)[:_SHOWN]:
        lines += ["", "Worst regressions:", *(["```"] if markdown else [])]
        for result in worst:
            lines += wrap(f"{_times(result.speedup)} {result.impl}: {_title(result, True)}", "  ")
            lines.append(f"    {command_for(result.id)}")
        lines += ["```"] if markdown else []
    return lines


def _totals(groups: Sequence[Sequence[Result]], markdown: bool) -> list[str]:
    if (found := totals(groups)) is None:
        return ["No total: no signature ran on every implementation."]
    flops = "" if found.share_of_flops is None else f" and {percent(found.share_of_flops)} of FLOPs"
    heading = (
        f"Count-weighted speed-up over {groups[0][0].impl}, on the "
        f"{plural(found.signatures, 'signature')} that all ran "
        f"({percent(found.share_of_calls)} of calls{flops}):"
    )
    models = sorted(found.by_model.items(), key=lambda item: min(item[1]))
    if len(models) > _MODELS_SHOWN and not markdown:
        half = _MODELS_SHOWN // 2
        models = [*models[:half], (f"({len(models) - 2 * half} more)", []), *models[-half:]]
    headers = ["model", *(result.impl for result in groups[0][1:])]
    rows = [
        [name, *map(_times, speedups), *[None] * (len(headers) - 1 - len(speedups))]
        for name, speedups in [("overall", found.overall), *models]
    ]
    if markdown:
        return ["", heading, "", *markdown_table(headers, rows, headers[1:])]
    return ["", *wrap(heading), *table(headers, rows, right=headers[1:], elastic=headers)]


def replay_notes(results: Sequence[Result]) -> list[str]:
    """Why rows that the table does not show were skipped, and how others were run."""
    hidden = [g[0] for g in by_signature(results) if all(r.status == "skipped" for r in g)]
    reasons = Counter(
        r.reason or "" for r in hidden if not (r.reason or "").startswith(OVER_BUDGET)
    )
    labels = Counter(r.reason for r in results if r.status == "ok" and r.reason)
    notes = [f"skipped {count:,}: {reason}" for reason, count in reasons.most_common(_SHOWN)]
    notes += [f"{plural(count, 'row')} timed {label}" for label, count in labels.items()]
    if drifting := sum(result.drift for result in results):
        notes.append(
            f"warning: {plural(drifting, 'row')} drifted; the device may be busy or throttling"
        )
    return notes


def comparison_records(comparison: Comparison) -> list[dict[str, Any]]:
    sides = [
        *comparison.pairs,
        *((old, None) for old in comparison.only_old),
        *((None, new) for new in comparison.only_new),
    ]
    found = []
    for old, new in sides:
        either = new or old
        record = {
            name: getattr(either, name) for name in ("id", "op", "signature", "count", "impl")
        }
        record["only_in"] = None if old and new else "old" if old else "new"
        for side, result in (("old", old), ("new", new)):
            names = ("status", "median_us", "instructions")
            record |= {f"{side}_{name}": result and getattr(result, name) for name in names}
        names = ("speedup", "speedup_low", "speedup_high", "verdict")  # type: ignore[assignment]
        record |= {name: getattr(new, name) if old and new else None for name in names}
        record["functions"] = dict(function_changes(old, new)[:20]) if old and new else {}
        found.append(record)
    return found


def _compared(old: Result, new: Result, with_impl: bool) -> dict[str, Any]:
    notes = [
        f"{side} {r.status}: {r.reason}"
        for side, r in (("old", old), ("new", new))
        if r.status != "ok"
    ]
    if old.instructions and new.instructions:
        change = new.instructions / old.instructions - 1
        notes.append(
            f"instructions {old.instructions:,.0f} -> {new.instructions:,.0f} ({change:+.1%})"
        )
    return {
        "id": new.id[:SHORT_ID],
        "shape": _title(new, True),
        "impl": new.impl.rpartition(".py:")[2] if with_impl else None,
        "old": duration(old.median_us),
        "new": duration(new.median_us),
        **{name: cell for name, cell in _outcome(new).items() if name != "interval"},
        "note": "; ".join(notes),
    }


def comparison_table(comparison: Comparison, markdown: bool = False) -> list[str]:
    pairs = comparison.pairs
    with_impl = len({new.impl for _, new in pairs}) > 1
    lines = _table([_compared(old, new, with_impl) for old, new in pairs], markdown)
    for old, new in pairs:
        name = f"function, in {new.id[:SHORT_ID]}"
        changes = [(f"{n:+,.0f}", f) for f, n in function_changes(old, new)[:_SHOWN]]
        rows = [dict(zip(("instructions", name), change, strict=True)) for change in changes]
        lines += ["", *_table(rows, markdown)] if rows else []
    for side, only in (("old", comparison.only_old), ("new", comparison.only_new)):
        rows = [{"id": r.id[:SHORT_ID], "shape": _title(r, True), "impl": r.impl} for r in only]
        lines += (
            ["", f"Only in the {side} file:", *[""] * markdown, *_table(rows, markdown)]
            if only
            else []
        )
    verdicts = Counter(new.verdict or new.status for _, new in pairs)
    text = ", ".join(f"{verdicts[name]:,} {name}" for name in ("faster", "slower", "same")) + "."
    text += "".join(
        f" {verdicts[name]:,} {name}." for name in ("wrong", "failed") if verdicts[name]
    )
    both = [(new.count, old.median_us, new.median_us) for old, new in pairs]
    timed = [(count * before, count * after) for count, before, after in both if before and after]
    if after := sum(after for _, after in timed):
        text += f" Count-weighted speed-up: {_times(sum(before for before, _ in timed) / after)}."
    return [*lines, "", *wrap(text)]
