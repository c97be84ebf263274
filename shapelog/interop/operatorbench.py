"""The text logs of PyTorch's operatorbench and of tritonbench.

Operator: aten.mm.default
cnt: 12, ((T([2048, 768], f16), T([768, 768], f16, stride=(1, 768))), {})
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from shapelog._torch import internals
from shapelog.capture.recorder.describe import default_value
from shapelog.core.ops.triton import is_launch
from shapelog.core.run import Entry
from shapelog.core.signature import Signature, Symbol, TensorSpec, Value, short_dtype
from shapelog.interop.binding import bind
from shapelog.interop.literals import parse_literal
from shapelog.interop.source import BadItem, NotExpressible, Parsed, expect, shape_and_strides
from shapelog.query.calls import CallStats
from shapelog.rebuild.resolve import resolve_op

# These logs are recorded on GPUs, but do not say which tensors were on the CPU.
CAVEATS = ("aliasing", "device")
_HEADER = re.compile(r"Operator:\s*(\S+)")
_CALL = re.compile(r"cnt:\s*(\d+)\s*,(.*)")
THEIR_DTYPES = {
    *("bf16", "f16", "f32", "f64", "c32", "c64", "c128"),
    *("i8", "i16", "i32", "i64", "b8", "u8"),
}


def recognises(text: str) -> bool:
    return re.search(r"^\s*(Operator:|cnt:)", text[:4096], re.MULTILINE) is not None


def read(text: str) -> Parsed:
    entries, op = [], None
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        try:
            if header := _HEADER.fullmatch(line):
                op = header[1]
            elif (call := _CALL.fullmatch(line)) and op is not None:
                entries.append(read_call(op, call[2], int(call[1])))
            elif line:
                raise ValueError("expected `Operator: NAME`, or `cnt: N, (ARGS, KWARGS)` below one")
        except ValueError as error:
            raise BadItem(number, error) from error
    return Parsed("operatorbench", entries, CAVEATS)


def read_call(op: str, text: str, count: int) -> Entry:
    match parse_literal(text.strip().strip("'"), {"T": _tensor, "ST": _sparse_tensor}):
        case (tuple(args), dict(kwargs)):
            # BackendBench counts the calls that it made up as 0.
            return bind(op, args, kwargs, count, caveats=() if count else ("synthetic",))
    raise ValueError("expected a pair of arguments and keyword arguments")


def _dtype(dtype: Symbol | str) -> str:
    return dtype if isinstance(dtype, str) else short_dtype(expect(dtype, Symbol, "a dtype").name)


def _tensor(size: tuple, dtype: Symbol | str, stride: tuple | None = None) -> TensorSpec:
    shape, strides = shape_and_strides(size, stride)
    return TensorSpec(shape, _dtype(dtype), strides, "cuda")


def _sparse_tensor(
    size: tuple, dtype: Symbol | str, layout: Symbol, is_coalesced: bool, nnz: int | None = None
) -> TensorSpec:
    shape, _ = shape_and_strides(size, None)
    sparsity = None if nnz is None else (expect(nnz, int, "nnz"), 0)
    layout_name = expect(layout, Symbol, "a layout").name
    return TensorSpec(shape, _dtype(dtype), None, "cuda", layout=layout_name, sparsity=sparsity)


def call_text(signature: Signature) -> str:
    """As their recorders write it: defaults are left off the end."""
    if signature.region or is_launch(signature.op):
        raise NotExpressible("this format holds torch's ops, and no fused pattern or Triton launch")
    op = resolve_op(signature.op)
    arguments = internals.without_defaults(op, signature.arguments, default_value)
    args, kwargs = internals.split_arguments(op, arguments)
    positional = ", ".join(map(_text, args)) + ("," if len(args) == 1 else "")
    keywords = ", ".join(f"{name!r}: {_text(value)}" for name, value in kwargs.items())
    return f"(({positional}), {{{keywords}}})"


def _text(value: Value) -> str:
    match value:
        case TensorSpec(layout="strided"):
            dtype = value.dtype if value.dtype in THEIR_DTYPES else f"torch.{value.torch_dtype}"
            strides = "" if value.is_contiguous else f", stride={value.strides}"
            return f"T({list(value.shape)}, {dtype}{strides})"
        case tuple():
            return f"[{', '.join(map(_text, value))}]"
        case Symbol("device", name):
            return repr(name)
        case Symbol(kind, name):
            known = kind == "dtype" and short_dtype(name) in THEIR_DTYPES
            return short_dtype(name) if known else str(value)
        case float() if math.isnan(value):
            return "torch.nan"  # their readers define `inf`, but not `nan`
        case None | bool() | int() | float() | complex() | str():
            return repr(value)
    raise NotExpressible("sparse and nested tensors, and opaque objects, have no text form")


def convert(stats: CallStats) -> str:
    return f"cnt: {stats.count}, {call_text(stats.signature)}"


def write(path: Path, items: Iterable[tuple[CallStats, str]]) -> None:
    by_op = defaultdict(list)
    for stats, line in items:
        by_op[stats.signature.op].append(f"{line}\n")
    with path.open("w", encoding="utf-8") as file:
        for op in sorted(by_op):
            file.writelines([f"Operator: {op}\n", *by_op[op]])
