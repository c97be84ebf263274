"""tritonbench's JSON inputs: for each op, a list of `count`, `duration_ms` and `inputs`.

An aten op's inputs are operatorbench's text. A product's are its sizes, as text within text:
((), {'dtype': 'bf16', 'strides': '[[16, 1], [4, 1]]', 'M': '8', 'N': '4', 'K': '16'})
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shapelog._util.text import plural
from shapelog.core.run import Entry
from shapelog.core.signature import DTYPES, Signature, TensorSpec, short_dtype
from shapelog.interop import operatorbench
from shapelog.interop.binding import benchmarked, bind
from shapelog.interop.literals import parse_literal
from shapelog.interop.source import (
    BadItem,
    NotExpressible,
    Parsed,
    expect,
    list_of,
    shape_and_strides,
)
from shapelog.query.calls import CallStats

# For each of its products, the op and the sizes of each operand.
_PRODUCTS = {
    "gemm": ("aten.mm.default", ("MK", "KN")),
    "mm": ("aten.mm.default", ("MK", "KN")),
    "addmm": ("aten.addmm.default", ("MN", "MK", "KN")),
    "bmm": ("aten.bmm.default", ("BMK", "BKN")),
}
_NAMES = {"aten.mm.default": "gemm", "aten.addmm.default": "addmm", "aten.bmm.default": "bmm"}
_THEIR_DTYPES = {"bf16": "bf16", "f16": "fp16", "f32": "fp32"}
_MARK = re.compile(r'"tritonbench_(ops|loader)"|"inputs"\s*:\s*"\(')


def recognises(text: str) -> bool:
    return _MARK.search(text, 0, 4096) is not None


def read(document: Any) -> Parsed:
    entries, left_out = [], []
    for name, items in expect(document, dict, "the file").items():
        if name == "metadata":
            continue
        items = list_of(items, dict, name[:40])
        if name not in _PRODUCTS and name.count(".") != 2:
            left_out.append(f"{plural(len(items), 'input')} of {name[:40]}")
            continue
        for number, item in enumerate(items, start=1):
            try:
                entries.append(_entry(name, item))
            except ValueError as error:
                raise BadItem(f"input {number} of {name[:40]}", error) from error
    known = f"only {', '.join(_PRODUCTS)} and overloads such as aten.mm.default are read"
    notes = (f"left out {', '.join(left_out)}; {known}",) if left_out else ()
    if notes and not entries:
        raise ValueError(notes[0])
    return Parsed("tritonbench", entries, operatorbench.CAVEATS, notes=notes)


def _entry(name: str, item: dict[str, Any]) -> Entry:
    text, count = expect(item.get("inputs"), str, "its inputs"), item.get("count", 1)
    if name in _PRODUCTS:
        entry = _product(name, text, count)
    else:
        entry = operatorbench.read_call(name, text, count)
    return benchmarked(entry, item.get("duration_ms"))


def _product(name: str, text: str, count: int) -> Entry:
    match parse_literal(text, {}):
        case ((), dict(fields)):
            op, operands = _PRODUCTS[name]
        case _:
            raise ValueError("expected no arguments, and the product's sizes by keyword")
    dtype = _dtype(expect(fields.get("dtype"), str, "its dtype"))
    shapes = [[_field(fields, size) for size in operand] for operand in operands]
    has_strides = "strides" in fields
    strides: list[Any] = [None] * len(shapes)
    if has_strides:
        strides = list_of(_field(fields, "strides"), tuple, "its strides")
    if name == "addmm" and "bias" in fields:  # it is then contiguous, and of this shape
        shapes[0], strides = _field(fields, "bias"), [None, *strides[-2:]]
    if len(strides) != len(shapes):
        raise ValueError(f"it has strides for {len(strides)} operands instead of {len(shapes)}")
    layouts = map(shape_and_strides, shapes, strides)
    args = [TensorSpec(shape, dtype, steps, "cuda") for shape, steps in layouts]
    return bind(op, args, {}, count, caveats=() if has_strides else ("strides",))


def _field(fields: dict[str, Any], name: str) -> Any:
    if name not in fields:
        raise ValueError(f"it lacks {name}")
    value = fields[name]
    return parse_literal(value, {}) if isinstance(value, str) else value


def _dtype(name: str) -> str:
    dtype = "f32" if name == "tf32" else short_dtype(name.replace("fp", "f"))
    if dtype not in DTYPES:
        raise ValueError(f"{name[:20]!r} is not a dtype such as bf16, fp16 or fp32")
    return dtype


def convert(stats: CallStats) -> tuple[str, str]:
    """The name that tritonbench's `--op` takes for it, and its item as JSON."""
    signature = stats.signature
    if "embedding" in signature.op:
        raise NotExpressible("tritonbench refuses the inputs of embedding ops")
    if not signature.op.startswith("aten."):
        raise NotExpressible("tritonbench loads the inputs of aten ops only")
    if fields := _product_fields(signature):
        name, inputs = _NAMES[signature.op], str(((), fields))
    else:
        name, inputs = signature.op, operatorbench.call_text(signature)
    item: dict[str, Any] = {"count": stats.count, "inputs": inputs}
    if stats.measured_us:
        item["duration_ms"] = stats.measured_us / 1000
    return name, json.dumps(item)


def _product_fields(signature: Signature) -> dict[str, str] | None:
    """None unless tritonbench's own `gemm`, `addmm` or `bmm` would make these very operands."""
    if signature.op not in _NAMES:
        return None
    tensors, arguments = signature.input_tensors, signature.arguments
    *biases, left, right = tensors
    is_plain = arguments.get("alpha", 1) == arguments.get("beta", 1) == 1
    if not is_plain or left.dtype not in _THEIR_DTYPES or not all(t.numel for t in tensors):
        return None
    # Its loaders allocate too little for a matrix with gaps in both directions.
    if not all(t.strides and min(t.strides[-2:]) <= 1 for t in (left, right)):
        return None
    if not all(bias.is_contiguous for bias in biases):
        return None
    strides = [_broadcast_strides(bias) for bias in biases]
    strides += [list(matrix.strides or ()) for matrix in (left, right)]
    sizes = dict(zip("KMB", reversed(left.shape), strict=False)) | {"N": right.shape[-1]}
    fields = {"dtype": _THEIR_DTYPES[left.dtype], "strides": str(strides)}
    fields |= {name: str(sizes[name]) for name in "BMNK" if name in sizes}
    if biases:
        fields["bias"] = str(list(biases[0].shape))
    return fields


def _broadcast_strides(bias: TensorSpec) -> list[int]:
    """Of a contiguous bias as an M × N matrix, for the releases that do not read its shape."""
    rows, columns = (1, 1, *bias.shape)[-2:]
    return [columns if rows > 1 else 0, 1 if columns > 1 else 0]


def write(path: Path, items: Iterable[tuple[CallStats, tuple[str, str]]]) -> None:
    by_name = defaultdict(list)
    for _, (name, item) in items:
        by_name[name].append(item)
    with path.open("w", encoding="utf-8") as file:
        opening = "{"
        if set(by_name) <= set(_PRODUCTS):  # its loader of aten ops would misread this member
            metadata = {"tritonbench_ops": sorted(by_name), "tritonbench_loader": "builtin"}
            opening += f'\n "metadata": {json.dumps(metadata)},'
        for name in sorted(by_name):
            file.write(f"{opening}\n {json.dumps(name)}: [\n  ")
            file.write(",\n  ".join(by_name[name]))
            opening = "\n ],"
        file.write("\n ]\n}\n")
