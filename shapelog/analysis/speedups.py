"""The speed-up of each call that `estimate` is asked about: supposed, or measured by a replay."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util.errors import ShapeLogError
from shapelog._util.spelling import setting
from shapelog._util.text import plural
from shapelog.core.ops.regions import REGION_FAMILIES, is_backward
from shapelog.costmodel.calls import Array
from shapelog.query.select import Selected
from shapelog.store.derive import parse_call
from shapelog.store.read import read_regions

if TYPE_CHECKING:
    from shapelog.bench.replay.results import Result


def parse_speedups(texts: Iterable[str]) -> dict[str, float]:
    """`gemm=1.2` gives the factor 1.2 for the OPS `gemm`."""
    factors: dict[str, float] = {}
    for text in texts:
        ops, _, factor = text.partition("=")
        factors.pop(ops, None)  # so that the later one also comes later
        try:
            factors[ops] = float(factor)
        except ValueError:
            remedy = "give one OPS=FACTOR at a time, such as gemm=1.2"
            raise ShapeLogError(f"cannot read {setting('speedup')} {text!r}; {remedy}") from None
    return factors


def row_speedups(
    selected: Selected, factors: Mapping[str, float], results: Path | None
) -> tuple[Array | None, list[str]]:
    """None if none was asked about. A supposed factor takes the place of a measured one."""
    if not factors and results is None:
        return None, []
    calls = selected.rows
    regions = read_regions(selected.path).select(calls.column_names)
    for column in ("run", "phase"):
        regions = regions.filter(pc.is_in(regions[column], calls[column].unique()))
    both = replace(selected, rows=pa.concat_tables([calls, regions]))
    speedups, notes = _asked_for(both, factors, results)
    of_calls, of_regions = np.split(speedups, [calls.num_rows])
    if (is_changed := of_regions != 1).any():
        of_calls = _with_fused(
            selected, of_calls, regions.filter(is_changed), of_regions[is_changed]
        )
    return of_calls, notes


def _with_fused(selected: Selected, speedups: Array, regions: pa.Table, factors: Array) -> Array:
    """A region's factor goes to those of a row's calls that are its members."""
    fused_calls: Counter[tuple[str, str]] = Counter()  # by run and id
    fused_time: dict[tuple[str, str], float] = defaultdict(float)  # where an eager call takes 1
    for row, factor in zip(regions.to_pylist(), factors, strict=True):
        for member in parse_call(selected.path, row["op"], row["args"], None).signature.members:
            fused_calls[row["run"], member.id] += row["count"]
            fused_time[row["run"], member.id] += row["count"] / factor
    rows = selected.rows
    keys = list(zip(rows["run"].to_pylist(), rows["id"].to_pylist(), strict=True))
    all_calls: Counter[tuple[str, str]] = Counter()
    for key, count in zip(keys, rows["count"].to_pylist(), strict=True):
        all_calls[key] += count
    times = 1 / speedups
    for place, key in enumerate(keys):
        if fused_calls[key] and all_calls[key]:
            share = min(fused_calls[key] / all_calls[key], 1)  # the cross-entropy regions overlap
            times[place] = share * fused_time[key] / fused_calls[key] + (1 - share) * times[place]
    return 1 / times


def _asked_for(
    selected: Selected, factors: Mapping[str, float], results: Path | None
) -> tuple[Array, list[str]]:
    speedups = np.ones(selected.rows.num_rows)
    notes: list[str] = []
    if results is not None:
        speedups, notes = _measured(selected, results)
    for ops, factor in factors.items():
        if not 0 < factor < math.inf:
            raise ShapeLogError(f"the speed-up of {ops} is {factor:g}; give a factor above 0")
        if not selected.rows.num_rows:
            continue
        named = selected.named_by(ops).to_numpy()
        speedups[named] = factor
        if not named.any():
            notes.append(f"no selected call is among {ops}, so its speed-up changes nothing")
    return speedups, notes


def _measured(selected: Selected, path: Path) -> tuple[Array, list[str]]:
    from shapelog.bench.replay.credit import read_credit

    credit = read_credit(path)
    by_key = {result.key: result for result in credit.results}
    calls = selected.keys()
    # An older file names no masks.
    found = [by_key.get((key, mask)) or by_key.get((key, None)) for key, mask in calls]
    times = np.array([1 / ((result and result.speedup) or 1) for result in found], float)
    _add_forward_passes(selected, found, times)
    matched = {call for call, result in zip(calls, found, strict=True) if result}
    applied = (
        f"applied the speed-ups of {credit.results[0].impl}, as measured on {credit.device_name}, "
        f"to {plural(len(matched), 'signature')}; all other calls keep their time"
    )
    return 1 / times, [applied, *credit.notes]


def _add_forward_passes(selected: Selected, found: Sequence["Result | None"], times: Array) -> None:
    """A speed-up of both passes also goes to one forward call for each backward one.

    `times` has each row's new time as a share of its old one, and is changed in place.
    """
    from shapelog.bench.replay.passes import training_id

    rows = selected.rows
    runs, counts = rows["run"].to_pylist(), rows["count"].to_pylist()
    calls: Counter[tuple[str, str | None]] = Counter()  # by run and training id
    spent: dict[tuple[str, str | None], float] = defaultdict(float)
    for place, result in enumerate(found):
        if result and result.with_forward and result.training_id:
            calls[runs[place], result.training_id] += counts[place]
            spent[runs[place], result.training_id] += counts[place] * times[place]
    if not calls:
        return
    spare = calls.copy()
    may_train = pc.is_in(rows["family"], pa.array(["sdpa", *REGION_FAMILIES]))
    for place in np.flatnonzero(may_train.to_numpy()).tolist():
        op, args = rows["op"][place].as_py(), rows["args"][place].as_py()
        signature = parse_call(selected.path, op, args, None).signature
        if "backward" in op or is_backward(signature):
            continue
        key = runs[place], training_id(signature)
        if taken := min(spare[key], counts[place]):
            spare[key] -= taken
            times[place] += taken / counts[place] * (spent[key] / calls[key] - times[place])
