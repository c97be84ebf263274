"""Format 3: the columns of a log file, and how a run's counts become rows."""

import functools
import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from shapelog.core.ops import family_of, user_costs_json
from shapelog.core.ops.cost import Costs
from shapelog.core.ops.user_rules import STORED_SIZES, parse_user_costs
from shapelog.core.run import Entry, Run
from shapelog.core.signature import Signature

FORMAT = 3
_SHAPES = pa.list_(pa.list_(pa.int64()))
_PLACE = {"module": pa.string(), "source": pa.string()}
FORMAT_1 = {
    "id": pa.string(),
    "run": pa.string(),
    "op": pa.string(),
    "family": pa.string(),
    "signature": pa.string(),
    "count": pa.int64(),
    "phase": pa.string(),
    "model": pa.string(),
    "suite": pa.string(),
    "mode": pa.string(),
    "device": pa.string(),
    "gpu": pa.string(),
    "execution": pa.string(),
    "dtype": pa.string(),
    "precision": pa.string(),
    "batch_size": pa.int64(),
    "seq_len": pa.int64(),
    "caveats": pa.list_(pa.string()),
    "module": pa.string(),
    "input_shapes": _SHAPES,
    "input_strides": _SHAPES,
    "input_dtypes": pa.list_(pa.string()),
    "output_shapes": _SHAPES,
    "args": pa.string(),
    "flops": pa.int64(),
    "bytes": pa.int64(),
    "versions": pa.string(),
}
ADDED_IN_FORMAT_2 = {
    **dict.fromkeys(STORED_SIZES, pa.int64()),
    "tp": pa.int64(),
    "measured_us": pa.float64(),
    "kernels": pa.list_(pa.string()),
    "user_costs": pa.string(),
}
ADDED_IN_FORMAT_3 = {
    "region_count": pa.int64(),  # in a file, a region's `count` is 0, so that no sum sees it
    "source_digest": pa.string(),
    "steps": pa.int64(),
    "gpu_peak_bytes": pa.int64(),
    "gpu_reserved_bytes": pa.int64(),
    "logged_share": pa.float64(),
    "compile_seconds": pa.float64(),
    "graph_breaks": pa.int64(),
    "recompiles": pa.int64(),
    "launch": pa.string(),
    "tf32": pa.bool_(),
    "count_per_step": pa.float64(),
    "origins": pa.list_(pa.struct({**_PLACE, "count": pa.int64(), "count_per_step": pa.float64()})),
    # Only a run's first call has it.
    "memory": pa.list_(pa.struct({"kind": pa.string(), **_PLACE, "bytes": pa.int64()})),
}
SCHEMA = pa.schema(FORMAT_1 | ADDED_IN_FORMAT_2 | ADDED_IN_FORMAT_3)

# These follow from `op` and `args`, and never change.
DESCRIPTIVE_COLUMNS = (
    *("id", "signature"),
    *("input_shapes", "input_strides", "input_dtypes", "output_shapes"),
)
# These follow from `op`, `args` and `user_costs` by the rules in `ops/`, which do change.
COST_COLUMNS = ("family", "flops", "bytes", *STORED_SIZES)
_RUN_COLUMNS = (
    *("model", "suite", "mode", "device", "gpu", "execution"),
    *("dtype", "precision", "batch_size", "seq_len", "tp"),
    *("steps", "gpu_peak_bytes", "gpu_reserved_bytes", "logged_share"),
)


def to_table(run: Run, entries: Iterable[Entry]) -> pa.Table:
    """A run's rows as a reader gets them, with each region's own count in `count`."""
    shared = {column: getattr(run, column) for column in _RUN_COLUMNS}
    shared |= {"run": run.name, "versions": json.dumps(dict(run.versions), sort_keys=True)}
    shared["source_digest"] = run.source
    shared |= run.compilation._asdict() if run.compilation else {}
    rows = [shared | _row(entry, run) for entry in entries]
    first_call = next((row for row in rows if row["region_count"] is None), {})
    first_call["memory"] = [holding._asdict() for holding in run.memory] or None
    return pa.Table.from_pylist(rows, schema=SCHEMA)


def _row(entry: Entry, run: Run) -> dict[str, Any]:
    signature = entry.signature
    user_costs = entry.user_costs or user_costs_json(signature)
    return {
        "op": signature.op,
        "args": signature.to_json(),
        "count": entry.count,
        "region_count": entry.count if entry.is_region else None,
        "phase": entry.phase,
        "caveats": sorted({*run.caveats, *entry.caveats}),
        "module": entry.module,
        "measured_us": entry.measured_us,
        "kernels": entry.kernels or ([] if entry.measured_us == 0 else None),
        "user_costs": user_costs,
        "launch": entry.launch,
        "tf32": entry.tf32,
        "count_per_step": entry.count_per_step,
        "origins": [vars(origin) for origin in entry.origins] or None,
        **descriptive_cells(signature),
        **cost_cells(Costs(signature, parse_user_costs(user_costs))),
    }


def descriptive_cells(signature: Signature) -> dict[str, Any]:
    inputs = signature.input_tensors
    return {
        "id": signature.id,
        "signature": str(signature),
        "input_shapes": [tensor.shape for tensor in inputs],
        "input_strides": [tensor.strides or () for tensor in inputs],
        "input_dtypes": [tensor.dtype for tensor in inputs],
        "output_shapes": [tensor.shape for tensor in signature.output_tensors],
    }


def cost_cells(costs: Costs) -> dict[str, Any]:
    sizes = costs.sizes
    return {
        "family": family_of(costs.signature.op),
        "flops": _int64(costs.flops),
        "bytes": _int64(costs.bytes),
        **{name: _int64(sizes.get(name)) for name in STORED_SIZES},
    }


def _int64(number: int | None) -> int | None:
    return int(number) if number is not None and 0 <= number < 2**63 else None


@functools.cache
def pandas_metadata(schema: pa.Schema = SCHEMA) -> dict[bytes, bytes]:
    """What tells pandas to keep the types of integer and boolean columns with nulls."""
    import pandas as pd

    def dtype(column: pa.Field) -> str:
        if column.type == pa.int64():
            return "Int64" if column.nullable and column.name != "count" else "int64"
        if column.name == "tf32":
            return "boolean"
        return {pa.float64(): "float64", pa.bool_(): "bool"}.get(column.type, "object")

    empty = pd.DataFrame({column.name: pd.Series(dtype=dtype(column)) for column in schema})
    return pa.Table.from_pandas(empty, schema=schema, preserve_index=False).schema.metadata
