"""Fused patterns as the page holds them: like calls, with the least time of one fused kernel."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog.analysis.fusion import savings
from shapelog.costmodel.calls import Array
from shapelog.query.select import Selected
from shapelog.report.page.calls import Columns, pack_calls


def pack_patterns(
    patterns: Selected | None, run_names: Sequence[str]
) -> tuple[Columns | None, list[str]]:
    if patterns is None:
        return None, []
    # A filter on sizes can keep a run's patterns and none of its calls.
    is_listed = pc.is_in(patterns.rows["run"], pa.array(run_names, pa.string()))
    patterns = replace(patterns, rows=patterns.rows.filter(is_listed))
    if not patterns.rows.num_rows:
        return None, []
    columns, notes = pack_calls(patterns, run_names, fused_us=_fused_us(patterns))
    return columns, [f"Fused patterns: {note}" for note in notes]


def _fused_us(patterns: Selected) -> Array:
    """Of one call of each row, on its own run's device."""
    rows = patterns.rows
    devices = pc.coalesce(rows["gpu"], rows["device"], "cpu")
    least_us = {}
    for device in devices.unique().to_pylist():
        own = replace(patterns, rows=rows.filter(pc.equal(devices, device)))
        for saving in savings(own, list(own.call_stats())):
            least_us[device, saving.stats.signature.id] = saving.fused_us
    keys = zip(devices.to_pylist(), rows["id"].to_pylist(), strict=True)
    return np.minimum([least_us[key] for key in keys], patterns.times.estimated_us)
