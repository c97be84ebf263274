"""A whole step: its wall time, its tokens, and the FLOPs that count towards MFU."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from shapelog.core.ops.collective import kind_of
from shapelog.core.run import IN_GRAPH, OVERLAPPED
from shapelog.costmodel import collectives
from shapelog.costmodel.calls import Array, Calls, codes

# The host's time for a launch. Both are assumed.
EAGER_LAUNCH_US = 10  # with the Python and the views around it
_COMPILED_LAUNCH_US = 5


@dataclass(frozen=True)
class Steps:
    """What each row of some runs adds to its run's step, apart from its time on the GPU."""

    host_us: Array  # of one call
    communicates: Array
    overlaps: Array  # whether other kernels run while it communicates
    phases: Array  # a number for each
    is_forward: Array
    model_flops: Array  # of one call
    passes_between_stages: Array

    @classmethod
    def of(cls, calls: Calls, launches: Array) -> "Steps":
        host_us = np.where(calls.in_family("inductor"), _COMPILED_LAUNCH_US, EAGER_LAUNCH_US)
        communicates = calls.in_family("collective") & launches
        in_window = np.fmin(calls.number("window") / calls.number("kv_len").clip(1), 1)
        return cls(
            host_us=host_us * (launches & ~calls.test("launch", lambda how: how == IN_GRAPH)),
            communicates=communicates,
            overlaps=communicates & calls.test("launch", lambda how: how == OVERLAPPED),
            phases=codes(calls.rows["phase"].fill_null(""))[1],
            is_forward=calls.test("phase", lambda phase: phase == "forward"),
            model_flops=calls.number("flops", default=0) * in_window * launches,
            passes_between_stages=communicates
            & calls.test("op", lambda op: kind_of(op) == "point_to_point"),
        )

    def device_us(self, places: Array, times_us: Array) -> float:
        """A collective that overlaps is hidden behind the other work of its own phase."""
        phases, overlaps = self.phases[places], self.overlaps[places]
        in_line, aside = (np.bincount(phases, times_us * part) for part in (~overlaps, overlaps))
        return float(np.maximum(in_line, aside).sum())

    def useful_flops(self, places: Array, counts: Array) -> float:
        """Training counts as three forward passes at most, which leaves recomputation out."""
        flops = self.model_flops[places] * counts
        return float(min(flops.sum(), 3 * flops[self.is_forward[places]].sum() or np.inf))


def tokens_per_gpu(run: dict[str, Any], calls: Calls, places: Array, counts: Array) -> float | None:
    """In one step of the run whose rows are at `places`. None if it shows no tokens."""
    if run["mode"] is not None and run["batch_size"]:
        length = 1 if run["mode"] == "decode" else run["seq_len"]
        return run["batch_size"] * length / (run["tp"] or 1) if length else None
    calls = Calls(calls.rows.take(places), calls.parse)
    is_forward = calls.test("phase", lambda phase: phase in ("forward", None)) & (counts > 0)
    looks_up = calls.test("op", _looks_up_tokens) & is_forward
    tables = map(_table_and_ids, calls.where(looks_up).parsed())
    found = [(*table, count) for table, count in zip(tables, counts[looks_up], strict=True)]
    if not (found := [row for row in found if row[1]]):
        return None
    # Positions and attention biases have tables too, but none that is wider, or is asked more.
    width, _, rows, _ = max(found)
    tokens = sum(ids * count for w, ids, r, count in found if (w, r) == (width, rows))
    # Ranks that add up their activations in the forward pass all work on the same tokens.
    sums = calls.test("op", lambda op: kind_of(op) in ("all_reduce", "reduce_scatter"))
    sums &= calls.in_family("collective") & is_forward & (calls.number("bytes") >= max(found)[1])
    return tokens / np.nanmax([1, *collectives.group_sizes(calls.where(sums))])


def _looks_up_tokens(op: str) -> bool:
    return op == "aten.embedding.default" or (op.startswith("inductor.") and "_embedding" in op)


def _table_and_ids(call: Any) -> tuple[int, int, int]:
    """The width of its first table, the number of ids, and the table's rows."""
    tensors = call.signature.input_tensors
    tables = (t.shape for t in tensors if len(t.shape) == 2 and t.dtype not in ("i32", "i64"))
    rows, width = next(tables, (0, 0))
    return width, max((t.numel for t in tensors if t.dtype in ("i32", "i64")), default=0), rows
