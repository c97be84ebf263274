"""What two logs do differently, ranked by estimated time."""

import dataclasses
import functools
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util.text import plural
from shapelog.analysis.meanings import without_backend, without_layout
from shapelog.core.cards import Card, card_named, find_card
from shapelog.core.caveats import Bearing, Caveat, bearing_on
from shapelog.core.ops import packet_of
from shapelog.core.run import OPS_MARK
from shapelog.core.signature import Signature
from shapelog.costmodel.calls import Array, allow_tf32, codes
from shapelog.query.calls import greatest_first, masks_of, signature_of
from shapelog.query.notes import caveat_notes, caveats_by_run, runs_of, unpriced_notes
from shapelog.query.select import DETAILS, Selected, Selection, select, selection_of
from shapelog.query.statuses import failed_runs, failure_notes
from shapelog.store.columns import lists_hold, take_rows
from shapelog.store.places import locate

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = (
    *("id", "op", "signature", "mask", "change", "old_count", "new_count", "paired_with"),
    *("estimated_us", "change_us", "card", "tf32", "unpriced"),
)
_COUNT_DIGITS = 6  # of a count for one step, which is a quotient


class StepTotals(NamedTuple):
    """Of one run's selected calls, as estimated."""

    busy_us: float  # in kernels and collectives
    wall_us: float
    peak_bytes: int | None


@dataclass(frozen=True)
class Side:
    """What is kept of one log, so that the two are never in memory together."""

    path: Path
    notes: list[str]
    runs: int
    caveats: set[str]
    recorded_ops: set[str]  # what `--ops` kept of each run; "" is all
    failures: int  # the selected runs that left no log
    has_unpriced: bool
    estimated_us: float  # of one step of each run
    steps: dict[str, StepTotals]  # by run, in the order of their names
    cards: set[str | None]
    suspects: pa.Table  # a row for each signature and setting that may differ


@dataclass(slots=True)
class Change:
    """One signature whose count differs."""

    side: Side
    place: int  # in its suspects
    id: str
    mask: str
    op: str
    estimated_us: float  # of one call; if it is unpriced, of its traffic
    old_count: float  # in one step
    new_count: float
    partner: "Change | None" = None  # the same work, by another backend or in another layout

    @property
    def signature(self) -> Signature:
        """Parsed on each use, since there may be too many to keep."""
        return signature_of(self.side.path, self.op, self._cell("args"), self._cell("device"))

    @property
    def family(self) -> str:
        return self._cell("family")

    @property
    def tf32(self) -> bool | None:
        """Whether it may multiply in TF32, or None if that makes no difference to it."""
        return self._cell("tf32")

    @property
    def is_unpriced(self) -> bool:
        """Whether its time, or its partner's, is unknown."""
        return any(change._cell("unpriced") for change in (self, self.partner) if change)

    def _cell(self, column: str) -> Any:
        return self.side.suspects[column][self.place].as_py()

    @property
    def kind(self) -> str:
        if self.old_count and self.new_count:
            return "count"
        return "added" if self.new_count else "removed"

    @property
    def change_us(self) -> float:
        return (self.new_count - self.old_count) * self.estimated_us

    @property
    def net_us(self) -> float:
        """Together with its partner."""
        return self.change_us + (self.partner.change_us if self.partner else 0)

    def record(self) -> dict[str, Any]:
        unpriced = self._cell("unpriced")
        values = (
            *(self.id, self.op, str(self.signature), self.mask or None, self.kind),
            *(self.old_count, self.new_count, self.partner and self.partner.id),
            *((None, None) if unpriced else (self.estimated_us, self.change_us)),
            *(self._cell("card"), self.tf32, unpriced),
        )
        return dict(zip(COLUMNS, values, strict=True))


@dataclass(frozen=True)
class LogDiff:
    """Two logs, and the calls in which they differ."""

    old: Side
    new: Side
    changes: list[Change]  # the greatest first, with partners side by side

    @property
    def notes(self) -> list[str]:
        sides = {"OLD": self.old, "NEW": self.new}
        return [f"{name}: {text}" for name, side in sides.items() for text in side.notes]

    @property
    def is_same(self) -> bool:
        """Whether there were calls to compare, every run ended well, and nothing differs."""
        sides = self.old, self.new
        is_cut_short = any(side.failures or Caveat.PARTIAL in side.caveats for side in sides)
        return bool(self.old.runs) and not is_cut_short and not self.changes

    @property
    def why_no_total(self) -> str | None:
        """What makes the difference between the two sides' times unknown, if anything does."""
        old, new = self.old, self.new
        if lossy := bearing_on(old.caveats | new.caveats, Bearing.LACKS_CALLS):
            return f"a log lacks some of its run's calls ({', '.join(lossy)})"
        if any(change.is_unpriced for change in self.changes):
            return "some of the changed calls are unpriced"
        if old.failures or new.failures:
            return "a run failed"
        if old.runs and new.runs and old.runs != new.runs:
            return f"OLD has {plural(old.runs, 'run')} and NEW has {new.runs:,}"
        if old.runs and new.runs and old.recorded_ops != new.recorded_ops:
            return "the logs were recorded with different filters of ops"
        return None


def compare_logs(old_path: Path, new_path: Path, selection: Selection, on: Card | None) -> LogDiff:
    """Compares the selected calls of two logs, as estimated on one card."""
    read_old = functools.partial(select, old_path, selection, new_path, DETAILS)
    read_new = functools.partial(select, new_path, selection, old_path, DETAILS)
    (old_gpus, old_totals), (new_gpus, new_totals) = _outline(read_old()), _outline(read_new())
    card = on or _common_card(old_gpus, new_gpus)
    ids = _differing_ids(old_totals, new_totals)
    old, new = (_side(read(), selection, card, ids) for read in (read_old, read_new))
    pa.default_memory_pool().release_unused()

    changes = _changes(old, new)
    _pair(changes, lambda change: packet_of(change.op), without_layout)
    _pair(changes, operator.attrgetter("family"), without_backend)
    return LogDiff(old, new, sorted(changes, key=_listing_order))


def _outline(selected: Selected) -> tuple[list[str | None], pa.Table]:
    """The GPUs that a log names, and each id's calls in one step: all, and those in TF32."""
    counts = selected.counts_per_step
    in_tf32 = counts * _tf32(selected.rows).fill_null(False).to_numpy(zero_copy_only=False)
    calls = pa.table({"id": selected.rows["id"], "count": counts, "in_tf32": in_tf32})
    totals = calls.group_by("id", use_threads=False).aggregate(
        [("count", "sum"), ("in_tf32", "sum")]
    )
    return selected.rows["gpu"].unique().to_pylist(), totals


def _tf32(rows: pa.Table) -> pa.Array:
    """Whether each row may multiply in TF32. It is null for calls with no fp32 products."""
    applies = pc.greater(rows["flops"], 0).fill_null(False).to_numpy()
    applies = applies & lists_hold(rows["input_dtypes"], ["f32", "c64"])
    applies &= ~lists_hold(rows["input_dtypes"], ["bf16", "f16", "f8e4m3fn", "f8e5m2"])
    return pa.array(allow_tf32(rows), pa.bool_(), mask=~applies)


def _common_card(old_gpus: list[str | None], new_gpus: list[str | None]) -> Card | None:
    """If the logs name different GPUs, both go on one, so that only their calls differ."""
    if set(old_gpus) == set(new_gpus):
        return None
    return next(filter(None, map(card_named, [*new_gpus, *old_gpus])), None)


def _differing_ids(old_totals: pa.Table, new_totals: pa.Table) -> pa.Array:
    both = old_totals.join(new_totals, "id", join_type="full outer", right_suffix="_new")
    differs = np.zeros(both.num_rows, bool)
    for name in ("count_sum", "in_tf32_sum"):
        old, new = (both[column].fill_null(0).to_numpy() for column in (name, f"{name}_new"))
        differs |= old != new
    return both["id"].filter(differs).combine_chunks()


def _side(selected: Selected, selection: Selection, card: Card | None, ids: pa.Array) -> Side:
    """Its suspects are `ids`, and all attention calls, since a mask can change under one id."""
    selected = dataclasses.replace(selected, card=card)
    rows, times, counts = selected.rows, selected.times, selected.counts_per_step
    is_suspect = pc.or_(pc.is_in(rows["id"], ids), pc.equal(rows["family"], "sdpa")).to_numpy()
    is_unpriced = selected.workload.unpriced & (counts > 0)
    failed = failed_runs(selected, selection)
    runs = runs_of(rows)
    notes = [*selected.notes, *times.notes, *caveat_notes(rows, Bearing.TIME)]
    notes += unpriced_notes(rows, is_unpriced) + failure_notes(failed)
    if (rows["count"].to_numpy() > 0)[counts == 0].any():
        notes.append("the calls outside its steps, such as set-up, are not compared")
    if not runs:
        notes.append("no call matches these ops and filters")
    return Side(
        path=selected.path,
        notes=notes,
        runs=len(runs),
        caveats=set().union(*caveats_by_run(rows).values()),
        recorded_ops={run["run"].partition(OPS_MARK)[2] for run in runs},
        failures=len(failed),
        has_unpriced=bool(is_unpriced.any()),
        estimated_us=float((times.estimated_us * counts).sum()),
        steps=_step_totals(selected),
        cards=set(times.cards),
        suspects=_suspects(selected, np.flatnonzero(is_suspect & (counts > 0))),
    )


def _step_totals(selected: Selected) -> dict[str, StepTotals]:
    counts, steps = selected.counts_per_step, selected.workload.steps
    names, owners = codes(selected.rows["run"])
    peaks = {run["run"]: run["gpu_peak_bytes"] for run in runs_of(selected.rows, "gpu_peak_bytes")}
    totals = {}
    for name in sorted(names):
        places = np.flatnonzero(owners == names.index(name))
        times_us = selected.times.estimated_us[places] * counts[places]
        wall_us = max(steps.host_us[places] @ counts[places], steps.device_us(places, times_us))
        totals[name] = StepTotals(float(times_us.sum()), float(wall_us), peaks[name])
    return totals


def _suspects(selected: Selected, places: Array) -> pa.Table:
    """These rows added up by signature and setting. Each is described by its costliest row."""
    times, counts = selected.times, selected.counts_per_step
    places = places[greatest_first((times.estimated_us * counts)[places])]
    rows = take_rows(selected.rows.select(["id", "op", "args", "device", "family"]), places)
    keys = {"id": rows["id"], "mask": masks_of(selected.path, rows)}
    keys["tf32"] = _tf32(selected.rows).take(places)
    amounts = {"count": counts[places], "place": np.arange(len(places))}
    groups = pa.table(keys | amounts).group_by(list(keys), use_threads=False)
    sums = groups.aggregate([("count", "sum"), ("place", "min")])
    first = sums["place_min"].to_numpy()
    shown, main = take_rows(rows, first), places[first]
    return pa.table(
        {
            **dict(zip(shown.column_names, shown.columns, strict=True)),
            "mask": sums["mask"],
            "tf32": sums["tf32"],
            "count": sums["count_sum"].to_numpy().round(_COUNT_DIGITS),
            "estimated_us": times.estimated_us[main],
            "unpriced": selected.workload.unpriced[main],
            "card": pa.array(times.cards[main], pa.string()),
        }
    )


def _changes(old: Side, new: Side) -> list[Change]:
    """A signature that both sides have is described by the new one."""
    found: dict[tuple[str, str, bool | None], Change] = {}
    for side in (old, new):
        names = ("id", "mask", "tf32", "op", "estimated_us", "count")
        rows = zip(*(side.suspects[name].to_pylist() for name in names), strict=True)
        for place, (id_, mask, tf32, op, us, count) in enumerate(rows):
            key, count = (id_, mask, tf32), int(count) if count.is_integer() else count
            counts = count, 0
            if side is new:
                counts = found[key].old_count if key in found else 0, count
            found[key] = Change(side, place, id_, mask, sys.intern(op), us, *counts)
    return [change for change in found.values() if change.old_count != change.new_count]


def _pair(
    changes: list[Change], kin: Callable[[Change], str], meaning: Callable[[Signature], Hashable]
) -> None:
    """Joins removed and added calls of one meaning. Among several, the most called go together.

    Only calls of one `kin` can share a meaning, so the others need not be parsed or held.
    """
    kindred: dict[str, dict[str, list[Change]]] = defaultdict(lambda: defaultdict(list))
    for change in sorted(changes, key=lambda change: -change.old_count - change.new_count):
        if change.partner is None:
            kindred[kin(change)][change.kind].append(change)
    for by_kind in kindred.values():
        if not (by_kind["removed"] and by_kind["added"]):
            continue
        waiting = defaultdict(list)
        for removed in reversed(by_kind["removed"]):
            waiting[meaning(removed.signature)].append(removed)
        waiting.pop(None, None)
        for added in by_kind["added"] if waiting else ():
            if alike := waiting.get(meaning(added.signature)):
                added.partner = alike.pop()
                added.partner.partner = added


def _listing_order(change: Change) -> tuple:
    first = change.partner if change.partner and change.kind == "added" else change
    calls = abs(first.new_count - first.old_count)
    size = not first.is_unpriced, -abs(first.net_us), -calls  # an unknown one may be the greatest
    return *size, first.id, first.mask, bool(first.tf32), change is not first


def diff(
    old: str | Path, new: str | Path, *, on: str | Path | None = None, **filters: Any
) -> "pd.DataFrame":
    """Compares the calls of two logs, without importing torch.

    Args:
        old: A log file or folder, or `"reference"`. Its runs are added together.
        new: The same, for the other side.
        on: The card to estimate times on, such as `"h100"` or a TOML file of datasheet rates. The
            default is the card that the logs name.
        **filters: `ops` and the command line's filters, such as `ops="gemm", phase="forward"`.

    Returns:
        One row for each signature whose count differs, with the keys of `shapelog diff --json` as
        columns. Counts and times are for one step. Unpriced calls, which have no times, come
        first, and then the greatest change in estimated time. It is empty if none differs.
        `attrs["notes"]` holds the notes that the command would print.

    Raises:
        ShapeLogError: If a file cannot be read, or a name is in neither log.
    """
    import pandas as pd

    card = None if on is None else find_card(str(on))
    comparison = compare_logs(locate(old), locate(new), selection_of(filters), card)
    frame = pd.DataFrame([change.record() for change in comparison.changes], columns=COLUMNS)
    frame.attrs["notes"] = comparison.notes
    return frame
