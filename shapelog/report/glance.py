"""What a bare `shapelog replay` prints on a CPU, which could time few of a GPU's calls."""

from collections.abc import Iterable, Iterator, Sequence

from shapelog._util.text import duration, percent, plural, table, wrap
from shapelog.bench.replay.results import Result
from shapelog.core.ops.brief import SHORT_ID, some_models
from shapelog.query.calls import CallStats
from shapelog.report.results import shape_title

BUDGET_SECONDS = 8.0
MOST_ROWS = 10
_LEADING = MOST_ROWS // 2  # that are shown even if they cannot be timed


def first_rows(batches: Iterable[list[Result]]) -> Iterator[tuple[int, Result]]:
    """With their ranks: the calls that matter most, and then the next that were not left out."""
    shown = 0
    for rank, [result] in enumerate(batches, 1):
        if rank <= _LEADING or result.status != "skipped":
            yield rank, result
            if (shown := shown + 1) == MOST_ROWS:
                return


def glance_lines(
    rows: Sequence[tuple[int, Result]], calls: Sequence[CallStats], command: str
) -> list[str]:
    """`calls` are all that were selected, and `command` is the one that selects them."""
    whole = sum(call.time_share for call in calls)
    with_op = len({result.op for _, result in rows}) > 1
    body = [
        [
            rank,
            result.id[:SHORT_ID],
            shape_title(result, with_op),
            percent(calls[rank - 1].time_share, whole),
            f"~{duration(calls[rank - 1].estimated_us)}",
            duration(result.median_us) if result.median_us else result.status,
            some_models(result.models),
        ]
        for rank, result in rows
    ]
    headers = ["rank", "id", "shape", "share", "estimate", "this CPU", "models"]
    timed = [result for _, result in rows if result.median_us]
    share = percent(sum(result.time_share or 0 for result in timed), whole)
    return [
        *table(headers, body, ["rank", *headers[3:6]], elastic=["shape", "models"]),
        *wrap("rank and share go by the estimated time on each run's own device"),
        *wrap(f"Timed {len(timed)} of {plural(len(calls), 'signature')}, {share} of that time."),
        "To check your kernel on those that matter, with no GPU:",
        f"    {command} --top 10 --check-only --impl FILE.py:FUNCTION",
    ]
