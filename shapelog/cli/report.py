"""The `report` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from shapelog.cli import options
from shapelog.cli.output import note

if TYPE_CHECKING:
    from shapelog.query.select import Selected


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
    from shapelog.query.select import Selection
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
        patterns=_patterns(selected.path, filters),
        statuses=selected_statuses(selected, Selection(ops="all", **filters)),
        saved=saved,
        log_flags=["--logs", place, *(w for name in imports or () for w in ("--import", name))],
        filter_flags=[f"--{name} {text}" for name, text in given.items()],
    )
    for text in left_out:
        note(text)
    note(f"wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")


def _patterns(path: Path, filters: dict[str, str | None]) -> "Selected | None":
    """The fused patterns that pass the filters, in both their passes."""
    from shapelog.query.select import Selection, select
    from shapelog.query.where import UnknownSize
    from shapelog.store.read import read_regions

    if not read_regions(path).num_rows:
        return None
    phase = filters["phase"] or "forward,backward"
    try:
        return select(path, Selection(ops="fused", **filters | {"phase": phase}))
    except UnknownSize:
        return None  # --where names a size that only calls have, such as `heads`
