"""The `import` and `export` commands."""

import dataclasses
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shapelog._util.errors import ShapeLogError
from shapelog.cli import options
from shapelog.cli.output import emit, note, print_json
from shapelog.cli.show import RankBy
from shapelog.interop import EXPORTERS
from shapelog.store.places import LOCAL

ExportFormat = StrEnum("ExportFormat", list(EXPORTERS))  # type: ignore[misc]


def import_(
    sources: Annotated[
        list[Path],
        Argument(
            metavar="FILE_OR_DIR...",
            help="Import these files, and the logs and traces in these folders.",
            show_default=False,
        ),
    ],
    logs: options.WriteLogs = LOCAL,
    json: options.Json = False,
) -> int:
    """Add other tools' logs and profiler traces to a logs folder."""
    from shapelog._util.text import plural, printable, table
    from shapelog.interop.importing import import_files

    results = list(import_files(sources, logs))
    done = [result for result in results if result.status == "ok"]
    failed = [result for result in results if result.status == "failed"]
    if not done and not failed:
        raise ShapeLogError(f"nothing to import in {sources[0]}; see `formats` in the manual")
    for result in results:
        for text in result.notes:
            note(printable(text))
        if result.status == "failed":
            note(printable(f"error: {result.reason}"))
        elif result.status == "skipped":
            note(printable(f"passed over {result.file}: not a log"))
    if json:
        print_json(map(dataclasses.asdict, results))
    elif done:
        rows = [[result.model, result.format, result.calls, result.signatures] for result in done]
        headers = ["model", "format", "calls", "signatures"]
        emit(table(headers, rows, right=headers[2:], elastic=["model"]))
        calls = sum(result.calls or 0 for result in done)
        emit(f"{plural(calls, 'call')} from {plural(len(done), 'file')}, now in {logs}")
    return 2 if failed else 0


@options.reads_logs
def export(
    read: options.Reader,
    ops: options.Ops,
    format: Annotated[ExportFormat, Option(help="Write the signatures in this format.")],
    out: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="Write them to this file, or for a format of problems to this folder.",
        ),
    ],
    top: Annotated[
        int | None, Option(min=1, metavar="N", help="Export only the N greatest signatures.")
    ] = None,
    cover: options.Cover = None,
    by: Annotated[RankBy, Option(help="Rank the signatures by this total.")] = RankBy.TIME,
    imports: options.Imports = None,
) -> None:
    """Write signatures for another tool, or as a script that needs only torch."""
    import pyarrow

    from shapelog._util.text import plural
    from shapelog.interop.exporting import export
    from shapelog.query.ranking import most_important, ranked
    from shapelog.query.select import DETAILS

    inputs = options.import_cost_rules(imports)
    selected = read(ops, without={*DETAILS} - ({"signature"} if format == "csv" else set()))
    calls = selected.call_stats()
    if cover is not None:
        covering, notes = most_important(calls, ops, None, cover)
        calls = covering.calls
        for text in notes:
            note(text)
    calls = ranked(calls, by).calls
    if top is not None and top < len(calls):
        note(f"exporting {top:,} of {len(calls):,} signatures, by {by}")
        calls = calls[:top]
    inputs += selected.files
    step_us = replace(selected, rows=selected.rows.select(["run"])).whole_steps_us
    del selected  # the other columns make room for torch, which most formats import
    pyarrow.default_memory_pool().release_unused()
    left_out = export(calls, format, out, inputs, step_us)
    for reason, count in left_out.most_common():
        note(f"left out {count:,}: {reason}")
    note(f"wrote {plural(len(calls) - left_out.total(), 'signature')} to {out}")
