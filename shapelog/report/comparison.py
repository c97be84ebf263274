"""What `shapelog compare` prints."""

from collections import Counter
from typing import Any

from shapelog._util.text import duration, percent, plural, wrap
from shapelog.bench.replay.compare import Comparison, function_changes
from shapelog.bench.replay.outcomes import Status
from shapelog.bench.replay.results import Result
from shapelog.bench.replay.stats import Verdict
from shapelog.bench.replay.totals import by_position, total
from shapelog.core.ops.brief import SHORT_ID
from shapelog.report.results import (
    SHOWN,
    outcome_cells,
    result_table,
    shape_title,
    short_impl,
    speedup_text,
    trouble_text,
)


def comparison_records(comparison: Comparison) -> list[dict[str, Any]]:
    """What `compare --json` prints."""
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
        record["only_in"] = None
        if not (old and new):
            record["only_in"] = "old" if old else "new"
        for side, result in (("old", old), ("new", new)):
            names = ("status", "median_us", "instructions")
            record |= {f"{side}_{name}": result and getattr(result, name) for name in names}
        names = ("speedup", "speedup_low", "speedup_high", "verdict")  # type: ignore[assignment]
        record |= {name: getattr(new, name) if old and new else None for name in names}
        record["could_not_tell"] = record["verdict"] == Verdict.UNCLEAR
        record["functions"] = dict(function_changes(old, new)[:20]) if old and new else {}
        found.append(record)
    return found


def _compared(old: Result, new: Result, with_impl: bool) -> dict[str, Any]:
    notes = [
        f"{side} {r.status}: {r.reason}"
        for side, r in (("old", old), ("new", new))
        if r.status != Status.OK
    ]
    if new.verdict == Verdict.UNCLEAR:
        bounds = f"{speedup_text(new.speedup_low)} to {speedup_text(new.speedup_high)}"
        notes.append(f"could not tell: the samples allow anything from {bounds}")
    if old.instructions and new.instructions:
        change = new.instructions / old.instructions - 1
        notes.append(
            f"instructions {old.instructions:,.0f} -> {new.instructions:,.0f} ({change:+.1%})"
        )
    return {
        "id": new.id[:SHORT_ID],
        "shape": shape_title(new, True),
        "impl": short_impl(new) if with_impl else None,
        "old": duration(old.median_us),
        "new": duration(new.median_us),
        **{name: cell for name, cell in outcome_cells(new).items() if name != "interval"},
        "note": "; ".join(notes),
    }


def comparison_table(comparison: Comparison, markdown: bool = False) -> list[str]:
    """What `compare` prints."""
    pairs = comparison.pairs
    with_impl = len({new.impl for _, new in pairs}) > 1
    rows = [_compared(old, new, with_impl) for old, new in pairs]
    lines = result_table(rows, markdown)
    for old, new in pairs:
        name = f"function, in {new.id[:SHORT_ID]}"
        changes = [(f"{n:+,.0f}", f) for f, n in function_changes(old, new)[:SHOWN]]
        rows = [dict(zip(("instructions", name), change, strict=True)) for change in changes]
        if rows:
            lines += ["", *result_table(rows, markdown)]
    for side, only in (("old", comparison.only_old), ("new", comparison.only_new)):
        rows = [
            {"id": r.id[:SHORT_ID], "shape": shape_title(r, True), "impl": r.impl}
            | ({} if r.status == Status.OK else {"status": r.status, "note": r.reason})
            for r in only
        ]
        if only:
            lines += ["", f"Only in the {side} file:"]
            if markdown:
                lines.append("")
            lines += result_table(rows, markdown)
    verdicts = Counter(new.verdict for _, new in pairs)
    text = ", ".join(f"{verdicts[verdict]:,} {verdict}" for verdict in Verdict) + "."
    text += trouble_text(Counter(result.status for result in comparison.new.results))
    return [*lines, "", *wrap(text), *_totals(comparison)]


def _totals(comparison: Comparison) -> list[str]:
    """One for each implementation, since an unchanged baseline would water down the others'."""
    lines = []
    for position, own in by_position(comparison.old.results).items():
        pairs = [
            pair for pair in comparison.pairs if pair[0].position == position and pair[1].speedup
        ]
        olds, news = [old for old, _ in pairs], [new for _, new in pairs]
        if (found := total(news, olds)) is None:
            continue
        text = f"Count-weighted speed-up of {news[0].impl}: {speedup_text(found.overall)}"
        if len(pairs) < len(own):
            share = percent(comparison.share_of_old_time(position, olds))
            text += f", on only {len(pairs):,} of the old file's {plural(len(own), 'signature')}"
            text += f" ({share} of its time)"
        lines += wrap(f"{text}.")
    return lines
