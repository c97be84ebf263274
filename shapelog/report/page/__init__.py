"""The report: one HTML file that holds its own data and code.

Python packs the rows, and the scripts in `js/` add them up again whenever a filter changes.
"""

import base64
import gzip
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from shapelog._util.atomic import atomic
from shapelog.bench.replay.files import Saved
from shapelog.core.caveats import Bearing, Caveat, bearing_on
from shapelog.query.select import Selected
from shapelog.report.page.calls import pack_calls
from shapelog.report.page.explanations import pack_explanations
from shapelog.report.page.regions import pack_patterns
from shapelog.report.page.results import pack_results
from shapelog.report.page.runs import pack_runs
from shapelog.store.status import RunStatus

_FOLDER = Path(__file__).parent
# They are joined into one module, so each comes after those that it needs as it loads.
_SCRIPTS = "text data address table plot shapes workload patterns results runs explanation main"


def write_page(
    path: Path,
    selected: Selected,
    *,
    patterns: Selected | None,
    statuses: Sequence[RunStatus],
    saved: Saved | None,
    log_flags: Sequence[str],
    filter_flags: Sequence[str],
) -> list[str]:
    """Gives notes on what the page left out. `log_flags` tell `replay` where the logs are."""
    runs = pack_runs(selected, statuses)
    run_names = [run["run"] for run in runs]
    replayed = {result.id for result in saved.results} if saved else set()
    calls, left_out = pack_calls(selected, run_names, always_listed=replayed)
    fused, patterns_left_out = pack_patterns(patterns, run_names)
    notes = [*left_out, *patterns_left_out]
    data = {
        "runs": runs,
        "calls": calls,
        "patterns": fused,
        "explanations": pack_explanations(selected),
        "results": pack_results(saved) if saved else None,
        "caveats": {caveat: caveat.sentence for caveat in Caveat},
        "lossyCaveats": bearing_on(Caveat, Bearing.LACKS_CALLS),
        "logFlags": log_flags,
    }
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("page.html").render(
        source=" ".join([*log_flags, *filter_flags]),
        notes=notes,
        has_results=saved is not None,
        style=_source("page.css"),
        scripts=[_source(f"js/{name}.js") for name in _SCRIPTS.split()],
        plotly=get_plotlyjs(),
        data=_packed(data),
    )
    with atomic(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")
    return notes


def _source(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")


def _packed(data: dict[str, Any]) -> str:
    """Packed, it is small, and nothing in it can be taken for markup."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
