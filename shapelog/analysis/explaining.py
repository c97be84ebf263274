"""One run explained: where its time goes, what holds its memory, and what to change."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shapelog._util.errors import ShapeLogError
from shapelog._util.spelling import setting
from shapelog.analysis.advice import advise
from shapelog.analysis.advice.finding import Finding, Step
from shapelog.analysis.estimates import Estimate, estimate_runs
from shapelog.analysis.sites import Site, grouped, sites_of, total_us
from shapelog.core.cards import Card, card_named, find_card
from shapelog.core.run import Holding, Place
from shapelog.query.select import Selected, Selection, select, select_patterns, selection_of
from shapelog.store.places import locate

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = "section", "module", "source", "phase", "time_us", "kind", "bytes", "saving_us", "text"
_UNREAD = "versions", "source_digest", "signature", "kernels"
_FAR = 2  # how many times its estimate a measured call must take to be named
_MOST_RUNS_NAMED = 30


class SeveralRuns(ShapeLogError):
    """The filters select more than the one run that can be explained."""

    def __init__(self, runs: list[str]) -> None:
        named = "".join(f"\n  {run}" for run in sorted(runs)[:_MOST_RUNS_NAMED])
        more = f"\n  and {len(runs) - _MOST_RUNS_NAMED} more" * (len(runs) > _MOST_RUNS_NAMED)
        remedy = f"add filters, or name one with {setting('run')}"
        super().__init__(f"{len(runs)} runs match, and explain takes one; {remedy}:{named}{more}")


class Time(NamedTuple):
    """That of one line in one module and phase, in one step."""

    place: Place
    phase: str | None
    time_us: float


@dataclass(frozen=True)
class Explanation:
    """Each list has the greatest first."""

    estimate: Estimate
    basis: str  # what the times are
    times: list[Time]
    memory: list[Holding]
    advice: list[Finding]
    slow: list[tuple[Site, float]]  # measured calls far above their estimates, with those
    notes: list[str]

    @property
    def time_us(self) -> float:
        return sum(time.time_us for time in self.times)

    def records(self) -> Iterator[dict[str, Any]]:
        """The objects of `--json`."""
        for place, phase, time_us in self.times:
            yield {"section": "time", **place._asdict(), "phase": phase, "time_us": time_us}
        for holding in self.memory:
            yield {"section": "memory", **holding._asdict()}
        for found in self.advice:
            facts = {"kind": found.kind, "saving_us": found.saving_us, "text": found.text}
            yield {"section": "advice", **found.place._asdict(), **facts}


def explain_run(path: Path, selection: Selection, on: Card | None) -> Explanation:
    """Raises `ShapeLogError` unless the selection is one run."""
    selected = select(path, selection, without=_UNREAD)
    runs = selected.rows["run"].unique().to_pylist()
    if len(runs) != 1:
        raise SeveralRuns(runs) if runs else ShapeLogError("no run matches; loosen the filters")
    return explanation_of(selected, select_patterns(selected, selection), on)


def explanation_of(selected: Selected, patterns: Selected | None, on: Card | None) -> Explanation:
    """Both selections hold one run, with its origins."""
    card = on or card_named(selected.rows["gpu"][0].as_py())
    selected, patterns = replace(selected, card=card), patterns and replace(patterns, card=card)
    (estimate,), notes = estimate_runs(selected, [on] if on else [], {}, None)
    assert card is not None
    sites = sites_of(selected)
    computing = (site for site in sites if site.family != "collective" and site.us)
    lines = grouped(computing, lambda site: (site.place, site.phase))
    times = [Time(place, phase, total_us(own)) for (place, phase), own in lines.items()]
    if not any(site.place.source for site in sites):
        notes.append("this log has no source lines; harvest or record its run again to get them")
    return Explanation(
        estimate=estimate,
        basis=selected.times.basis,
        times=sorted(times, key=lambda time: -time.time_us),
        memory=_memory(selected, estimate.gpu_peak_bytes),
        advice=advise(Step(selected, patterns, card, sites)),
        slow=_far_from_estimates(selected, sites),
        notes=[*selected.notes, *notes],
    )


def _memory(selected: Selected, peak_bytes: int | None) -> list[Holding]:
    """What the recorder did not follow, such as a kernel's workspace, is `other`."""
    if peak_bytes is None:
        return []
    held = [
        Holding(**one) for some in selected.rows["memory"].drop_null().to_pylist() for one in some
    ]
    scale = min(peak_bytes / max(sum(one.bytes for one in held), 1), 1)
    sizes: Counter[tuple] = Counter()
    for *key, size in held:
        sizes[tuple(key)] += int(size * scale)
    sizes["other", None, None] += peak_bytes - sizes.total()
    return [Holding._make((*key, size)) for key, size in (+sizes).most_common()]


def _far_from_estimates(selected: Selected, sites: list[Site]) -> list[tuple[Site, float]]:
    times = selected.times
    is_judged = times.is_measured & ~selected.workload.unpriced & ~selected.workload.guessed
    pairs = ((s, s.count * times.estimated_us[s.row]) for s in sites if is_judged[s.row])
    far = [(site, float(us)) for site, us in pairs if site.us > _FAR * us]
    return [far[place] for place in np.argsort([us - site.us for site, us in far])]


def explain(
    logs: str | Path | None = None, *, on: str | Path | None = None, **filters: Any
) -> "pd.DataFrame":
    """Says where one run's time and memory go, and what to change, without importing torch.

    Args:
        logs: A log file or folder, or `"reference"`. Without it, `logs/local` is read if it holds
            logs, and otherwise the reference logs.
        on: The card to estimate on, such as `"h100"`. The default is the one that the run names.
        **filters: The command line's filters, which must select one run.

    Returns:
        The objects of `shapelog explain --json` as rows. Their `section` is `time`, `memory` or
        `advice`. `attrs["notes"]` holds the notes that the command would print.

    Raises:
        ShapeLogError: If a file cannot be read, or the filters do not select exactly one run.
    """
    import pandas as pd

    card = None if on is None else find_card(str(on))
    found = explain_run(locate(logs), selection_of(filters), card)
    frame = pd.DataFrame(found.records(), columns=COLUMNS).astype({"bytes": "Int64"})
    frame.attrs["notes"] = found.notes
    return frame
