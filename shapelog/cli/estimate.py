"""The commands that rest on estimated times: `estimate`, `explain` and `diff`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shapelog.cli import options
from shapelog.cli.output import emit, note, print_json
from shapelog.cli.startup import starts_quickly


@options.takes_filters
@starts_quickly
def estimate(
    filters: dict[str, str | None],
    on: Annotated[
        str | None,
        Option(
            metavar="CARD,...",
            help=f"Estimate on these cards: {options.CARD_CHOICES}. The default is each run's own.",
        ),
    ] = None,
    speedup: Annotated[
        list[str] | None,
        Option(
            metavar="OPS=FACTOR",
            help="Suppose that these ops ran this many times as fast, as in gemm=1.2.",
        ),
    ] = None,
    results: Annotated[
        Path | None,
        Option(metavar="FILE.parquet", help="Apply the speed-ups that `replay --out` saved here."),
    ] = None,
    exit_code: Annotated[
        bool, Option("--exit-code", help="Exit with 1 unless every run is known to fit.")
    ] = False,
    imports: options.CostRules = None,
    json: options.Json = False,
    logs: options.ReadLogs = None,
) -> int:
    """Estimate each run's step time, tokens per second and MFU, and whether it fits in memory."""
    from shapelog._util.text import printable
    from shapelog.analysis.estimates import all_fit, estimate_runs, find_cards, selection_notes
    from shapelog.analysis.speedups import parse_speedups
    from shapelog.query.select import DETAILS, Selection
    from shapelog.report.estimates import estimate_table

    cards, factors = find_cards(on), parse_speedups(speedup or ())
    options.import_cost_rules(imports)
    selected = options.read_logs(logs, filters, "all", without={*DETAILS} - {"precision"})
    selection = Selection(ops="all", **filters)
    estimates, notes = estimate_runs(selected, cards, factors, results)
    if json:
        print_json(found.record() for found in estimates)
        note("the times are estimates, and none was measured")
    elif estimates:
        emit(estimate_table(estimates))
    for text in (*selection_notes(selected, selection), *notes):
        note(printable(text))
    if exit_code and not all_fit(estimates, selected, selection):
        note("exiting with 1, as the selected runs are not all known to fit")
        return 1
    return 0


@options.takes_filters
@starts_quickly
def explain(
    filters: dict[str, str | None],
    on: options.OnCard = None,
    imports: options.CostRules = None,
    json: options.Json = False,
    logs: options.ReadLogs = None,
) -> None:
    """Say where one run's time and memory go, and what to change."""
    from shapelog._util.text import printable
    from shapelog.analysis.explaining import explain_run
    from shapelog.core.cards import find_card
    from shapelog.query.select import Selection
    from shapelog.report.explanation import explanation_lines

    card = None if on is None else find_card(on)
    options.import_cost_rules(imports)
    found = explain_run(options.locate_logs(logs), Selection(ops="all", **filters), card)
    if json:
        print_json(found.records())
        note(f"the times are {found.basis}")
    else:
        emit(explanation_lines(found))
    for text in found.notes:
        note(printable(text))


@options.takes_filters
@starts_quickly
def diff(
    filters: dict[str, str | None],
    old: Annotated[str, Argument(metavar="OLD", help="Start from this log file or folder.")],
    new: Annotated[str, Argument(metavar="NEW", help="Compare this log file or folder with it.")],
    ops: Annotated[str, Option("--ops", metavar="OPS", help=options.OPS_HELP)] = "all",
    on: options.OnCard = None,
    exit_code: Annotated[
        bool, Option("--exit-code", help="Exit with 1 unless the logs are known to be alike.")
    ] = False,
    fail_slower: Annotated[
        float | None,
        Option(min=0, metavar="PERCENT", help="Exit with 1 if NEW's step is this much slower."),
    ] = None,
    fail_memory: Annotated[
        float | None,
        Option(min=0, metavar="PERCENT", help="Exit with 1 if NEW's peak is this much higher."),
    ] = None,
    top: options.Rows = None,
    imports: options.CostRules = None,
    json: options.Json = False,
) -> int:
    """List the calls that two logs make differently, by estimated time."""
    from shapelog._util.text import printable
    from shapelog.analysis.diffing import compare_logs
    from shapelog.analysis.gates import gate_failures
    from shapelog.core.cards import find_card
    from shapelog.query.select import Selection
    from shapelog.report.estimates import diff_lines, diff_summary, diff_table
    from shapelog.store.places import locate

    card = None if on is None else find_card(on)
    options.import_cost_rules(imports)
    comparison = compare_logs(locate(old), locate(new), Selection(ops=ops, **filters), card)
    for text in comparison.notes:
        note(printable(text))
    lines = comparison.changes if json else diff_lines(comparison.changes)
    lines = lines[: options.rows_shown(top, json, len(lines), "changes, by estimated time")]
    if json:
        print_json(change.record() for change in lines)
    else:
        emit([*(diff_table(lines) if lines else ()), *diff_summary(comparison)])
    tripped = gate_failures(comparison, fail_slower, fail_memory)
    for text in tripped:
        note(printable(f"exiting with 1, as {text}"))
    return int(bool(tripped) or (exit_code and not comparison.is_same))
