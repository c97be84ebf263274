"""The conditions under which a replay or a comparison fails, beyond a wrong or failed row."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shapelog._util.spelling import setting
from shapelog._util.text import percent, plural
from shapelog.bench.replay import stats
from shapelog.bench.replay.compare import Comparison
from shapelog.bench.replay.outcomes import CHECK_FAILED, Checked, Status
from shapelog.bench.replay.passes import with_their_forwards
from shapelog.bench.replay.results import Result
from shapelog.bench.replay.stats import Verdict
from shapelog.bench.replay.totals import by_position, regressions

if TYPE_CHECKING:
    from shapelog.bench.replay.plan import Replay

IMPLIED_COVERAGE = 0.9  # of `--check-only` and `--fail-slower`
# Two files that differ in one of these did not time the same work.
_MUST_AGREE = ("device", "dtype")


def tripped_gates(replay: "Replay", results: Sequence[Result]) -> list[str]:
    """A sentence for each gate that this replay does not pass."""
    settings = replay.settings
    gate = _gate(settings.fail_slower, settings.min_coverage, settings.check_only)
    unjudged = [result for result in results if CHECK_FAILED in (result.reason or "")]
    tripped = [f"{CHECK_FAILED} on {plural(len(unjudged), 'row')}"] if unjudged else []
    if gate is None:
        return tripped
    judged = [result for result in results if _was_judged(result, settings.fail_slower)]
    have_verdicts = set(map(id, with_their_forwards(judged, results)))

    def was_compared(result: Result) -> bool:
        was_checked = result.checked not in (None, Checked.NONE)
        if settings.check_only or result.status is Status.WRONG:
            return was_checked
        needs_check = replay.impls[result.position].traits.is_users
        return id(result) in have_verdicts and (was_checked or not needs_check)

    tripped += _too_slow(results, settings.fail_slower)
    if not any(map(was_compared, results)):
        return [*tripped, f"nothing was compared, so {gate} cannot pass{_unclear(results)}"]
    # If no call launches a kernel, their time is the host's, so it goes by calls.
    by_time = any(call.time_share for call in replay.calls)
    weights = {
        (call.signature.id, call.signature.mask): call.time_share if by_time else call.count
        for call in replay.calls
    }
    for position, own in by_position(results).items():
        if position > 0:
            share = sum(weights[r.key] for r in own if was_compared(r)) / sum(weights.values())
            tripped += _too_little(own, share, "the estimated time", settings.min_coverage)
    return tripped


def tripped_comparison_gates(
    comparison: Comparison, fail_slower: float | None, min_coverage: float | None
) -> list[str]:
    """A sentence for each gate that these two files do not pass."""
    gate = _gate(fail_slower, min_coverage)
    if gate is None:
        return []
    old, new = comparison.old.environment, comparison.new.environment
    if unlike := [name for name in _MUST_AGREE if old and new and old.get(name) != new.get(name)]:
        return [f"the files differ in their {unlike[0]}, so {gate} cannot pass; replay both alike"]
    results = [result for _, result in comparison.pairs]
    tripped = _too_slow(results, fail_slower, stats.RUN_MARGIN)
    compared = [old for old, result in comparison.pairs if _was_judged(result, fail_slower)]
    if not compared:
        return [*tripped, f"nothing was compared, so {gate} cannot pass{_unclear(results)}"]
    for position, own in by_position(comparison.old.results).items():
        share = comparison.share_of_old_time(position, compared)
        news = [result for old, result in comparison.pairs if old.position == position]
        tripped += _too_little(news or own[:1], share, "the old file's time", min_coverage)
    return tripped


def _gate(
    fail_slower: float | None, min_coverage: float | None, check_only: bool = False
) -> str | None:
    """The setting that makes this a gate, if any does."""
    if check_only:
        return setting("check_only")
    if fail_slower is not None:
        return setting("fail_slower")
    return None if min_coverage is None else setting("min_coverage")


def _was_judged(result: Result, fail_slower: float | None) -> bool:
    if result.verdict == Verdict.UNCLEAR and fail_slower is not None:
        return (result.speedup_low or 0) > 1 / (1 + stats.CLEAR_WITHIN)
    return result.verdict is not None


def _too_slow(results: Sequence[Result], fail_slower: float | None, margin: float = 0) -> list[str]:
    if fail_slower is None or not (slower := regressions(results, fail_slower + 100 * margin)):
        return []
    limit = f"{fail_slower:g}% ({setting('fail_slower')})"
    text = f"{plural(len(slower), 'row')} slower by more than {limit}"
    return [f"{text} and the margin of {margin:.0%} between runs" if margin else text]


def _too_little(
    own: Sequence[Result], share: float, whole: str, min_coverage: float | None
) -> list[str]:
    least = IMPLIED_COVERAGE if min_coverage is None else min_coverage
    if round(share, 9) >= least:
        return []
    return [
        f"{own[0].impl} was compared on {percent(share)} of {whole}, "
        f"and {setting('min_coverage')} asks for {percent(least)}{_unclear(own)}"
    ]


def _unclear(results: Sequence[Result]) -> str:
    count = sum(result.verdict == Verdict.UNCLEAR for result in results)
    remedy = f"raise {setting('budget')}, or use a quieter machine"
    return f"; for {plural(count, 'unclear row')}, {remedy}" if count else ""
