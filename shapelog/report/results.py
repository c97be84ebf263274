"""What `shapelog replay` prints."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from shapelog._util.text import duration, markdown_table, plural, printable, table, wrap
from shapelog.bench.replay.outcomes import Checked, Status
from shapelog.bench.replay.results import (
    COLUMNS,
    NOT_REACHED,
    RAW_FIELDS,
    Result,
    fill_shares,
    stop_text,
)
from shapelog.bench.replay.stats import Verdict
from shapelog.bench.replay.totals import by_signature
from shapelog.core.ops.brief import SHORT_ID, short_op, some_models
from shapelog.core.signature import DTYPES

_WORDS = ("id", "op", "shape", "impl", "verdict", "status", "checked", "function", "note")
_ELASTIC = ("shape", "impl", "function")
SHOWN = 5  # of regressions, reasons, functions and the like
_OUTPUT_LINES = 20  # from the end of what a failed kernel printed


def records(results: Sequence[Result]) -> list[dict[str, Any]]:
    """What `replay --json` prints."""
    fill_shares(results)
    names = [column.name for column in COLUMNS if column.name not in RAW_FIELDS]
    return [{name: getattr(result, name) for name in names} for result in results]


def result_table(rows: Sequence[dict[str, Any]], markdown: bool) -> list[str]:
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


def speedup_text(ratio: float | None) -> str | None:
    if ratio is None:
        return None
    return f"{ratio:.2f}x" if ratio < 100 else f"{ratio:.0f}x"


def outcome_cells(result: Result) -> dict[str, Any]:
    bounds = result.speedup_low, result.speedup_high
    return {
        "speedup": speedup_text(result.speedup),
        "interval": result.speedup and "-".join(f"{bound or 0:.2f}" for bound in bounds),
        "verdict": result.verdict if result.status == Status.OK else result.status,
    }


def _timing(result: Result) -> dict[str, Any]:
    median = duration(result.median_us)
    if result.drift:
        median = f"!{median}"
    if result.overhead_bound:
        median = f"~{median}"
    return {"median": median}


def _rate(rate: float | None) -> str | None:
    if not rate:
        return None
    if rate < 0.001:
        return "<0.001"
    if rate < 1:
        return f"{rate:.3f}"
    return f"{rate:.3g}" if rate < 100 else f"{rate:.0f}"


def _details(result: Result) -> str:
    parts = []
    if result.status != Status.OK and result.reason:
        parts.append(result.reason)
    if result.mask:
        parts.append(f"mask: {result.mask}")
    if result.with_forward:
        parts.append("forward and backward")
    if result.median_us and result.checked == Checked.PARTIAL:
        parts.append(f"partly checked: {result.check_note}")
    if result.launch_us:
        parts.append(f"launch {duration(result.launch_us)}")
    if result.peak_share:
        parts.append(f"{result.peak_share:.0%} of peak")
    if result.compile_seconds:
        parts.append(f"compiled in {result.compile_seconds:.1f} s")
    if result.instructions:
        parts.append(f"{result.instructions:,.0f} instructions")
    if result.kernels:
        parts.append(", ".join(name[:60] for name in result.kernels))
    return "; ".join(parts)


def was_checked(result: Result) -> bool:
    return result.checked not in (None, Checked.NONE)


def short_impl(result: Result) -> str:
    return result.impl.rpartition(".py:")[2]


def shape_title(result: Result, with_op: bool) -> str:
    return f"{short_op(result.op)} {result.shape}" if with_op else result.shape


def _alone(result: Result, with_op: bool) -> dict[str, Any]:
    return {
        "id": result.id[:SHORT_ID],
        "shape": shape_title(result, with_op),
        "calls": result.count,
        **_timing(result),
        "IQR": result.median_us and f"{(result.iqr_us or 0) / result.median_us:.0%}",
        "share": result.share and f"{result.share:.0%}",
        "TFLOP/s": _rate(result.tflops),
        "GB/s": _rate(result.gb_per_s),
        "note": "; ".join(filter(None, [_details(result), some_models(result.models, 3)])),
    }


def _beside(result: Result, with_op: bool) -> dict[str, Any]:
    head = {"id": result.id[:SHORT_ID], "shape": shape_title(result, with_op)}
    return {
        **(dict.fromkeys(head) if result.position else head),
        "impl": short_impl(result),
        **_timing(result),
        **outcome_cells(result),
        "note": _details(result),
    }


def _checked(result: Result, with_op: bool) -> dict[str, Any]:
    return {
        "id": result.id[:SHORT_ID],
        "shape": shape_title(result, with_op),
        "impl": short_impl(result),
        "status": result.status,
        "checked": result.checked,
        "note": "; ".join(filter(None, [result.reason or result.check_note, _builds(result)])),
    }


def _builds(result: Result) -> str:
    """What each Triton kernel needs of the card. Of several configurations, it gives the most."""
    texts = []
    for name in dict.fromkeys(launch["kernel"] for launch in result.compiled):
        own = [launch for launch in result.compiled if launch["kernel"] == name]
        shared = max(launch["shared_bytes"] for launch in own)
        parts = [f"{shared:,} B shared", f"{max(each['registers'] for each in own)} registers"]
        if spills := max(launch["spill_bytes"] for launch in own):
            parts.append(f"{spills:,} B spilled")
        if any(launch["tensor_cores"] for launch in own):
            parts.append("tensor cores")
        scope = f", the most of {len(own)} builds" if len(own) > 1 else ""
        texts.append(f"{name}: {', '.join(parts)}{scope}")
    return "; ".join(texts)


def replay_table(
    results: Sequence[Result], markdown: bool = False, check_only: bool = False
) -> list[str]:
    """A row for each signature and implementation."""
    fill_shares(results)
    groups = [g for g in by_signature(results) if any(r.status != Status.SKIPPED for r in g)]
    shown = [result for group in groups for result in group]
    with_op = len({result.op for result in shown}) > 1
    if check_only:  # a baseline that ran has nothing to tell
        row, shown = _checked, [r for r in shown if r.position or r.status != Status.OK]
    else:
        row = _beside if any(result.position for result in results) else _alone
    rows = [row(result, with_op) for result in shown]
    legend = []
    dtypes = {result.shape.rpartition(" ")[2] for result in shown}
    if len(dtypes) == 1 and (dtype := dtypes.pop()) in DTYPES:  # said once, to save room
        legend.append(f"in every row: {dtype}")
        for cells in rows:
            cells["shape"] = cells["shape"] and cells["shape"].removesuffix(f" {dtype}")
    if any(result.overhead_bound for result in shown):
        legend.append("~ mostly call overhead")
    if any(result.drift for result in shown):
        legend.append("! drifted while it was timed")
    lines = result_table(rows, markdown)
    if legend and markdown:
        lines.append("")
    if legend:
        lines.append("; ".join(legend))
    return lines


def failure_evidence(results: Sequence[Result], markdown: bool = False) -> list[str]:
    """What each failed kernel printed, and its traceback. Rows that failed alike share one."""
    alike: dict[tuple, list[Result]] = {}
    for result in results:
        if result.traceback or result.output:
            alike.setdefault((result.impl, result.reason, result.traceback), []).append(result)
    lines = []
    for first, *others in list(alike.values())[:SHOWN]:
        heading = f"{first.impl} failed on {first.id[:SHORT_ID]}, {shape_title(first, True)}"
        if others:
            heading += f", and alike on {len(others):,} more"
        body = []
        if first.output:
            body += ["It printed:", *first.output.splitlines()[-_OUTPUT_LINES:], ""]
        body += (first.traceback or "").strip().splitlines()
        # Indented, it is a code block in Markdown, which no line of the kernel's can close.
        if markdown:
            lines += ["", f"    {printable(heading)}:"]
        else:
            lines += ["", *wrap(f"{heading}:")]
        lines += [f"    {printable(line.expandtabs())}".rstrip() for line in body]
    if len(alike) > SHOWN:
        lines += ["", f"--json gives the {plural(len(alike) - SHOWN, 'other traceback')}."]
    return lines


def trouble_text(counts: Counter) -> str:
    troubled = (status for status in (Status.WRONG, Status.FAILED) if counts[status])
    return "".join(f" {counts[status]:,} {status}." for status in troubled)


def replay_notes(results: Sequence[Result]) -> list[str]:
    """Why rows that the table does not show were skipped, and how others were run."""
    hidden = [g[0] for g in by_signature(results) if all(r.status == Status.SKIPPED for r in g)]
    reasons = Counter(result.reason for result in hidden if not result.over_budget)
    del reasons[NOT_REACHED]
    notes = [f"skipped {count:,}: {reason}" for reason, count in reasons.most_common(SHOWN)]
    if others := sum(count for _, count in reasons.most_common()[SHOWN:]):
        notes.append(f"skipped {others:,} for other reasons, which --json gives")
    if stop := stop_text(results):
        notes.append(stop)
    if unclear := sum(result.verdict == Verdict.UNCLEAR for result in results):
        notes.append(
            f"could not tell for {plural(unclear, 'row')}; raise --budget, or use a quieter machine"
        )
    labels = Counter(
        f"{'timed' if result.median_us else 'ran'} {result.reason}"
        for result in results
        if result.status == Status.OK and result.reason
    )
    notes += [f"{plural(count, 'row')} {label}" for label, count in labels.items()]
    dropped = dict.fromkeys(cause for result in results for cause in result.dropped_configs)
    notes += [f"a real tuner would drop a choice: {cause}" for cause in list(dropped)[:SHOWN]]
    fallbacks = Counter(result.timer_fallback for result in results if result.timer_fallback)
    notes += [f"{plural(count, 'row')} had {why}" for why, count in fallbacks.most_common(SHOWN)]
    if throttled := [result for result in results if result.throttle_reasons]:
        causes = sorted({reason for result in throttled for reason in result.throttle_reasons})
        lowest = min(result.sm_clock_mhz or 0 for result in throttled)
        notes.append(
            f"warning: the GPU throttled during {plural(len(throttled), 'row')} "
            f"({', '.join(causes)}), down to {lowest:,} MHz"
        )
    if drifting := sum(result.drift for result in results):
        notes.append(
            f"warning: {plural(drifting, 'row')} drifted; the device may be busy or throttling"
        )
    return notes
