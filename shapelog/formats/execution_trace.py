"""The execution traces of `torch.profiler.ExecutionTraceObserver`."""

import re
from dataclasses import replace
from typing import Any

from shapelog.formats.binding import bind
from shapelog.formats.events import Event, dispatched_calls, dtype_of, is_dispatched
from shapelog.formats.source import Parsed
from shapelog.rebuild.resolve import find_op
from shapelog.signature import (
    Opaque,
    TensorSpec,
    Value,
    contiguous_strides,
    short_dtype,
    tensors_in,
)
from shapelog.store.run import Entry


def read(document: dict[str, Any]) -> Parsed:
    events, parents = {}, {}
    for number, node in enumerate(document["nodes"], start=1):
        form = [kind.startswith("Tensor") for kind in _side(node, "input")["types"]]
        events[node["id"]] = Event(str(node["name"]), number, node, form)
        parents[node["id"]] = node.get("ctrl_deps", node.get("parent"))
    roots: list[Event] = []
    for key in sorted(events):
        has_parent = parents[key] in events and parents[key] != key
        (events[parents[key]].children if has_parent else roots).append(events[key])
    # Its floats are printed to six digits.
    return Parsed("execution-trace", list(dispatched_calls(roots, _entry)), ("rounded",))


def _side(node: dict[str, Any], side: str) -> dict[str, Any]:
    """Before schema 1.0.2 these were separate keys of the node."""
    if isinstance(node[f"{side}s"], dict):
        return node[f"{side}s"]
    return {"values": node[f"{side}s"], **{k: node[f"{side}_{k}"] for k in ("shapes", "types")}}


def _entry(event: Event, phase: str) -> Entry | None:
    attributes = {item["name"]: item["value"] for item in event.data.get("attrs", ())}
    schema = attributes.get("op_schema") or event.data.get("op_schema")
    if not schema:
        return None
    name = schema.partition("(")[0]
    name = (name if "." in name else f"{name}.default").replace("::", ".")
    reader = _Reader()
    args = reader.values(_side(event.data, "input"))
    device = next((t.device for t in tensors_in(args) if t.device != "cpu"), "cpu")
    if not is_dispatched(find_op(name), "cuda" if device == "cuda" else "cpu"):
        return None
    outputs = tuple(
        Opaque(type(value).__name__) if isinstance(value, int | float) else value
        for value in _Reader(track_aliases=False).values(_side(event.data, "output"))
    )
    return bind(name, args, {}, 1, outputs, phase, reader.caveats)


def _item_types(list_type: str) -> list[str]:
    return re.findall(r"(?:[^,(]|\((?:[^()]|\([^()]*\))*\))+", list_type.partition("[")[2][:-1])


class _Reader:
    def __init__(self, track_aliases: bool = True) -> None:
        self.caveats: set[str] = set()
        self.tensor_ids: list[int] | None = [] if track_aliases else None

    def values(self, side: dict[str, Any]) -> tuple[Value, ...]:
        strides = side.get("strides") or [None] * len(side["types"])
        return tuple(map(self.value, side["types"], side["values"], side["shapes"], strides))

    def value(self, kind: str, value: Any, shape: Any, strides: Any) -> Value:
        if kind == "None" or kind.startswith("Tensor(nullptr"):
            return None
        if kind.startswith("Tensor("):
            return self.tensor(kind[7:-1], value, tuple(shape), strides)
        if kind.startswith(("GenericList[", "Tuple[")):
            items = {
                "types": _item_types(kind),
                "values": value,
                "shapes": shape,
                "strides": strides,
            }
            return self.values(items)
        if kind == "Double":
            return float(value)
        if kind in ("Int", "SymInt", "Bool", "String", "Device"):
            return value
        return Opaque(kind)

    def tensor(self, c_type: str, value: list, shape: tuple, strides: list | None) -> TensorSpec:
        identity, _, offset, _, itemsize, device = value
        if strides is None or len(strides) != len(shape):
            self.caveats.add("strides")
            strides = list(contiguous_strides(shape))
        dtype = dtype_of(c_type) or short_dtype(c_type)
        if not shape and dtype in ("f64", "i64"):  # perhaps a number, wrapped as a tensor
            self.caveats.add("scalars")
        place = device.partition(":")[0] or "cpu"
        spec = TensorSpec(shape, dtype, tuple(strides), place, offset * itemsize % 16)
        if self.tensor_ids is None:
            return spec
        first = self.tensor_ids.index(identity) if identity in self.tensor_ids else None
        self.tensor_ids.append(identity)
        return replace(spec, same_as=first)
