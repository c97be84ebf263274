"""The `report` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from shapelog.cli import options
from shapelog.cli.output import note


@options.takes_filters
def report(
    filters: dict[str, str | None],
    out: Annotated[Path, Option(metavar="FILE.html", help="Write the page to this file.")],
    results: Annotated[
        Path | None,
        Option(metavar="FILE.parquet", help="Begin with these results of `replay --out`."),
    ] = None,
    imports: options.CostRules = None,
    logs: options.ReadLogs = None,
) -> None:
    """Write one HTML page of results, charts and tables, which works offline."""
    from shapelog.bench.replay.files import read_results
    from shapelog.query.select import Selection, select_patterns
    from shapelog.query.statuses import selected_statuses
    from shapelog.report.page import write_page
    from shapelog.store.outputs import prepare_output
    from shapelog.store.places import reference_folder

    inputs = options.import_cost_rules(imports)
    saved = None
    if results is not None:
        saved = read_results(results)
        inputs.append(results)
    selected = options.read_logs(logs, filters, "all")
    prepare_output(out, [*inputs, *selected.files])
    place = "reference" if selected.path == reference_folder() else str(selected.path)
    given = {name.replace("_", "-"): text for name, text in filters.items() if text is not None}
    left_out = write_page(
        out,
        selected,
        patterns=select_patterns(selected, Selection(ops="all", **filters)),
        statuses=selected_statuses(selected, Selection(ops="all", **filters)),
        saved=saved,
        log_flags=["--logs", place, *(w for name in imports or () for w in ("--import", name))],
        filter_flags=[f"--{name} {text}" for name, text in given.items()],
    )
    for text in left_out:
        note(text)
    note(f"wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")
