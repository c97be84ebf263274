"""The `show` command."""

import dataclasses
import itertools
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shapelog.cli import options
from shapelog.cli.output import emit, note, print_json
from shapelog.cli.startup import starts_quickly

if TYPE_CHECKING:
    from shapelog.query.ranking import Ranking
    from shapelog.query.select import Selected


class RankBy(StrEnum):
    """What signatures can be ranked by."""

    TIME = "time"
    CALLS = "calls"
    FLOPS = "flops"
    BYTES = "bytes"


@options.reads_logs
@starts_quickly
def show(
    read: options.Reader,
    ops: Annotated[str | None, Argument(metavar="[OPS]", help=options.OPS_HELP)] = None,
    by: Annotated[RankBy, Option(help="Rank the rows by this total.")] = RankBy.TIME,
    on: options.OnCard = None,
    top: options.Rows = None,
    cover: options.Cover = None,
    imports: options.CostRules = None,
    json: options.Json = False,
) -> None:
    """List the ops in the logs, the signatures of OPS, or all that is known about one id."""
    from shapelog._util.text import printable
    from shapelog.core.cards import find_card
    from shapelog.query.notes import time_notes
    from shapelog.query.ranking import most_important, ranked
    from shapelog.query.regions import are_regions
    from shapelog.query.select import DETAILS, is_id
    from shapelog.report import logs

    options.import_cost_rules(imports)
    card = None if on is None else find_card(on)
    unused = () if is_id(ops or "") else DETAILS
    selected = dataclasses.replace(read(ops or "all", without=unused), card=card)
    for text in time_notes(selected):
        note(printable(text))
    if ops is None and cover is None:
        _show_ops(selected, by, top, json)
        return

    calls = selected.call_stats()
    if cover is None:
        rows = ranked(calls, by)
        shown = options.rows_shown(top, json, len(rows), f"signatures, by {by}")
    else:
        by = RankBy.TIME
        rows, notes = most_important(calls, ops or "all", None, cover)
        for text in notes:
            note(text)
        shown = options.rows_shown(top, True, len(rows), "signatures, by time")
    if rows and rows.calls.any_row(are_regions(rows.calls.rows)).all():
        _show_regions(selected, rows, shown, by, json, is_id(ops or ""))
    elif json:
        unpriced = logs.unpriced_ids(selected)
        print_json(logs.signature_record(*row, unpriced) for row in rows.first(shown))
    elif calls and is_id(ops or ""):
        pages = ("\n".join(logs.signature_details(stats, selected)) for stats in calls)
        emit("\n\n".join(pages))  # one for each kind of mask
    elif rows:
        emit(logs.signature_table(rows, shown, selected, by))


def _show_regions(
    selected: "Selected", rows: "Ranking", shown: int, by: str, json: bool, as_pages: bool
) -> None:
    """By time, they rank by what fusing would save. `rows` are all of them, not only the shown."""
    from shapelog.analysis.fusion import savings
    from shapelog.report import logs, regions

    found = savings(selected, list(rows.calls))
    shares = [share for _, share in rows]
    if by == RankBy.TIME:
        found.sort(key=lambda saving: -saving.total_us)
        running = list(itertools.accumulate(saving.total_us for saving in found))
        shares = [part / running[-1] if running[-1] else None for part in running]
    if json:
        print_json(
            logs.signature_record(saving.stats, share, ()) | regions.region_keys(saving)
            for saving, share in zip(found[:shown], shares, strict=False)
        )
    elif as_pages:
        for saving in found:
            details = logs.signature_details(saving.stats, selected)
            emit([*details, "", *regions.region_details(saving)])
    else:
        emit(regions.region_table(found[:shown], selected))


def _show_ops(selected: "Selected", by: str, top: int | None, json: bool) -> None:
    from shapelog.report import logs

    records = logs.op_records(selected, by)
    records = records[: options.rows_shown(top, json, len(records), f"ops, by {by}")]
    if json:
        print_json(records)
    elif records:
        emit(logs.op_table(records, selected))
