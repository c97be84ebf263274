"""The counts and totals that `shapelog replay` prints below its table."""

from collections import Counter
from collections.abc import Callable, Sequence

from shapelog._util.text import duration, markdown_table, percent, plural, table, wrap
from shapelog.bench.replay.outcomes import Checked, Status
from shapelog.bench.replay.results import Result, stop_text
from shapelog.bench.replay.totals import Total, by_position, regressions, total, total_us
from shapelog.report.results import SHOWN, shape_title, speedup_text, trouble_text, was_checked

_MODELS_SHOWN = 12


def replay_summary(
    results: Sequence[Result],
    command_for: Callable[[str], str],
    markdown: bool = False,
    check_only: bool = False,
) -> list[str]:
    """`command_for` gives the command that replays one id."""
    impls = list(by_position(results).values())
    lines = [""]
    if stop := stop_text(results):
        lines += wrap(f"The replay {stop}.")
    lines += _counts(impls, check_only, markdown)
    if len(impls) > 1 and not check_only:
        lines += _totals(impls, markdown)
    if worst := regressions(results)[:SHOWN]:
        fence = ["```"] if markdown else []
        lines += ["", "Worst regressions:", *fence]
        for result in worst:
            lines += wrap(
                f"{speedup_text(result.speedup)} {result.impl}: {shape_title(result, True)}", "  "
            )
            lines.append(f"    {command_for(result.id)}")
        lines += fence
    return lines


def _counts(impls: Sequence[Sequence[Result]], check_only: bool, markdown: bool) -> list[str]:
    """One sentence if all the implementations got equally far, and otherwise one for each."""
    if check_only:
        reference, *impls = impls
        failures = _trouble(reference) and f" {reference[0].impl}:{_trouble(reference)}"
    else:
        failures = ""

    def count(own: Sequence[Result]) -> str:
        done = [r for r in own if (was_checked(r) if check_only else r.median_us is not None)]
        calls = percent(sum(result.count for result in done), sum(result.count for result in own))
        text = f"{len(done):,} of {plural(len(own), 'signature')}, {calls} of calls."
        if reduced := [result for result in own if result.checked is Checked.REDUCED]:
            time = percent(*(sum(r.time_share or 0 for r in rows) for rows in (reduced, own)))
            text += f" Checked at a smaller size: {len(reduced):,} ({time} of the time)."
        return f"{'Checked' if check_only else 'Timed'} {text}{_trouble(own)}"

    counts = list(map(count, impls))
    if len(set(counts)) > 1 or (len(impls) > 1 and _trouble(impls[0])):
        bullet = "- " if markdown else ""
        counts = [f"{bullet}{own[0].impl}: {text}" for own, text in zip(impls, counts, strict=True)]
    else:
        del counts[1:]
    return [line for text in (*counts, failures.strip()) if text for line in wrap(text)]


def _trouble(own: Sequence[Result]) -> str:
    return trouble_text(Counter(result.status for result in own))


def _totals(impls: Sequence[Sequence[Result]], markdown: bool) -> list[str]:
    baselines, *others = impls
    found = [(own, each) for own in others if (each := total(own, baselines))]
    if not found:
        lines = wrap(f"No speed-up: no signature ran on both {baselines[0].impl} and another.")
        for own in others:
            if time := total_us(own):
                lines += wrap(f"{own[0].impl} takes {duration(time)} in the calls that it ran.")
        return lines
    heading = f"Count-weighted speed-up over {baselines[0].impl}:"
    speedups = [each.by_model for _, each in found]
    names = dict.fromkeys(model for each in speedups for model in each)
    models = sorted(names, key=lambda model: min(each[model] for each in speedups if model in each))
    if len(models) > _MODELS_SHOWN and not markdown:
        half = _MODELS_SHOWN // 2
        models = [*models[:half], f"({len(models) - 2 * half} more)", *models[-half:]]
    headers = ["model", *(own[0].impl for own, _ in found)]
    rows = [["overall", *(speedup_text(each.overall) for _, each in found)]]
    rows += [[model, *(speedup_text(each.get(model)) for each in speedups)] for model in models]
    scopes = [_scope(own, each) for own, each in found if each.signatures < len(own)]
    if markdown:
        lines = ["", heading, "", *markdown_table(headers, rows, headers[1:])]
        return lines + [line for scope in scopes for line in ("", scope)]
    lines = ["", *wrap(heading), *table(headers, rows, right=headers[1:], elastic=headers)]
    return lines + [line for scope in scopes for line in wrap(scope)]


def _scope(own: Sequence[Result], found: Total) -> str:
    """For a total that leaves some signatures out."""
    flops = "" if found.share_of_flops is None else f" and {percent(found.share_of_flops)} of FLOPs"
    wrong = sum(result.status == Status.WRONG for result in own)
    return (
        f"The total of {own[0].impl} covers only {found.signatures:,} of "
        f"{plural(len(own), 'signature')} ({percent(found.share_of_calls)} of calls{flops})"
        + (f", and it was wrong on {wrong:,}." if wrong else ".")
    )
