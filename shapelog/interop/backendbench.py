"""BackendBench's Parquet: one row per call, with operatorbench's argument text."""

import hashlib
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shapelog._util import limits
from shapelog.core.ops import family_of
from shapelog.core.ops.members import OpSet
from shapelog.core.signature import Signature, TensorSpec
from shapelog.interop import operatorbench
from shapelog.interop.source import BadItem, Parsed, expect
from shapelog.query.calls import CallStats
from shapelog.rebuild import rules  # noqa: F401  (registers them)
from shapelog.rebuild.inputs import rules_for

_ROWS_AT_ONCE = 16_384
_COLUMNS = ["op_name", "args", "count"]
# BackendBench's own data set marks these as not runnable, and the next as not in its benchmark.
_UNSUPPORTED = OpSet(
    """embedding scatter gather index.Tensor* nll_loss im2col_backward col2im_backward _fft_c2c
    native_layer_norm_backward upsample_nearest2d_backward upsample_bilinear2d_backward
    _cudnn_rnn _cudnn_rnn_backward"""
)
_UNJUDGED = OpSet(
    """cat clone copy_ elu_backward masked_fill_ new_* empty* nonzero repeat split.Tensor
    split_with_sizes unsqueeze_"""
)
_CHECKS_VALUES = OpSet("*_assert_async masked_scatter _nested_tensor_from_mask* *index_put*")
_KEEPS_STATE = OpSet("_fused_moving_avg_obs_fq_helper")
_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("uuid", "op_name", "args"), pa.string()),
        "count": pa.int64(),
        **dict.fromkeys(("is_synthetic", "included_in_benchmark", "runnable"), pa.bool_()),
        "is_overhead_dominated_op": pa.bool_(),
        "why_excluded": pa.list_(pa.string()),
        **dict.fromkeys(("runtime_ms", "relative_runtime_to_kernel_launch"), pa.float64()),
    }
)


def read(data: bytes) -> Parsed:
    try:
        owned = pa.BufferOutputStream()  # Arrow's own memory, for the reason in `open_parquet`
        owned.write(data)
        source = pa.BufferReader(owned.getvalue())
        file = pq.ParquetFile(source)
        if b"shapelog" in (file.metadata.metadata or {}):
            raise ValueError("it is shapelog's own file; pass it to --logs, or to `compare`")
        if missing := [name for name in _COLUMNS if name not in file.schema_arrow.names]:
            raise ValueError(f"it is Parquet, but lacks BackendBench's column {missing[0]!r}")
        limits.check_parquet_size(source)
        rows = file.read(_COLUMNS).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"damaged Parquet: {error}") from error
    entries = []
    for number, row in enumerate(rows, start=1):
        try:
            op, args = expect(row["op_name"], str, "op_name"), expect(row["args"], str, "args")
            entries.append(operatorbench.read_call(op, args, row["count"]))
        except ValueError as error:
            raise BadItem(f"row {number}", error) from error
    return Parsed("backendbench", entries, operatorbench.CAVEATS)


def convert(stats: CallStats) -> dict[str, Any]:
    """Timings are null, as nothing was timed."""
    op, args = stats.signature.op, operatorbench.call_text(stats.signature)
    is_synthetic = "synthetic" in stats.caveats
    obstacle = "it is synthetic" if is_synthetic else _why_not_runnable(stats.signature)
    reason = obstacle or _why_not_judged(op)
    return {
        "uuid": hashlib.sha256((args + op).encode()).hexdigest(),
        "op_name": op,
        "args": args,
        "count": stats.count,
        "is_synthetic": is_synthetic,
        "included_in_benchmark": reason is None,
        "runnable": obstacle is None,
        "is_overhead_dominated_op": family_of(op) == "view",
        "why_excluded": [reason] if reason else [],
    }


def _why_not_runnable(signature: Signature) -> str | None:
    """Its evaluator fills tensors at random, and stops at the first call that torch refuses."""
    op = signature.op
    if op in _UNSUPPORTED:
        return "BackendBench does not support this op"
    if not op.startswith("aten."):
        return "BackendBench does not import the library that defines this op"
    if any(tensor.dtype not in operatorbench.THEIR_DTYPES for tensor in signature.input_tensors):
        return "BackendBench has no name for one of its dtypes"
    has_integers = any(tensor.dtype in ("i32", "i64") for tensor in signature.input_tensors)
    has_indices = has_integers and bool(rules_for(op))
    if has_indices or op in _CHECKS_VALUES or (family_of(op) == "sdpa" and "backward" in op):
        return "its inputs must hold valid values, and BackendBench draws them at random"
    if op.startswith("aten.as_strided") and _reaches_past_its_input(signature):
        return "it views memory outside its input, which BackendBench does not allocate"
    return None


def _reaches_past_its_input(signature: Signature) -> bool:
    arguments = signature.arguments
    view = TensorSpec(arguments["size"], "u8", arguments["stride"] or None, "cpu")
    return view.extent + (arguments["storage_offset"] or 0) > arguments["self"].extent


def _why_not_judged(op: str) -> str | None:
    if family_of(op) == "random":
        return "BackendBench cannot check a random op"
    if op in _KEEPS_STATE:
        return "BackendBench runs it twice on the same inputs, which its first run changes"
    if op in _UNJUDGED:
        return "BackendBench does not check ops that only make or rearrange tensors"
    return None


def write(path: Path, items: Iterable[tuple[CallStats, dict[str, Any]]]) -> None:
    rows = (row for _, row in items)
    with pq.ParquetWriter(path, _SCHEMA) as writer:
        while group := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            writer.write_table(pa.Table.from_pylist(group, _SCHEMA))
