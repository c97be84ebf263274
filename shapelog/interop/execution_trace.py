"""The execution traces of `torch.profiler.ExecutionTraceObserver`."""

import functools
import json
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shapelog.core.caveats import Caveat
from shapelog.core.run import Entry
from shapelog.core.signature import Opaque, TensorSpec, Value, short_dtype, tensors_in
from shapelog.interop.binding import bind, bind_triton
from shapelog.interop.events import CallFinder, Event, EventCall, count_steps, dtype_of, grown
from shapelog.interop.source import BadItem, Parsed, expect, list_of, shape_and_strides
from shapelog.rebuild.resolve import find_op


def tree_of(nodes: Iterable[Any]) -> Event:
    """The root of all nodes. Each keeps its values as JSON, a tenth the size of Python's lists."""
    events: dict[int, Event] = {}
    parents: dict[int, Any] = {}
    for number, node in enumerate(nodes, start=1):
        try:
            expect(node, dict, "it")
            key = expect(node.get("id"), int, "its id")
            kinds = list_of(_side(node, "input").get("types"), str, "its input types")
            name = expect(node.get("name"), str, "its name")
            is_triton = _attribute(node, "kernel_backend") == "triton"
        except ValueError as error:
            raise BadItem(f"event {number}", error) from error
        form = bytes(kind.startswith("Tensor") for kind in kinds)
        data = {}
        if (schema := _attribute(node, "op_schema")) or is_triton:
            sides = json.dumps([_side(node, "input"), _side(node, "output")], separators=(",", ":"))
            data = {
                "schema": sys.intern(schema) if isinstance(schema, str) else schema,
                "sides": sides,
            }
        events[key] = Event(sys.intern(name), number, data, form, is_triton)
        parents[key] = node.get("ctrl_deps", node.get("parent"))
    root = Event("", 0, {}, None)
    for key in sorted(events):
        parent = parents[key]
        has_parent = isinstance(parent, int) and parent in events and parent != key
        holder = events[parent] if has_parent else root
        holder.children = grown(holder.children, events[key])
    return root


def read(root: Event) -> Parsed:
    finder = CallFinder(functools.partial(_read_event, {}))
    finder.search(root)
    # Its floats are printed to six digits.
    return Parsed("execution-trace", finder.entries, (Caveat.ROUNDED,), steps=count_steps(root))


def _side(node: dict[str, Any], side: str) -> dict[str, Any]:
    """Before schema 1.0.2 these were separate keys of the node."""
    values = node.get(f"{side}s")
    if isinstance(values, dict):
        return values
    return {
        "values": values,
        "shapes": node.get(f"{side}_shapes"),
        "types": node.get(f"{side}_types"),
    }


def _attribute(node: dict[str, Any], name: str) -> Any:
    for attribute in list_of(node.get("attrs", ()), dict, "its attrs"):
        if attribute.get("name") == name and attribute.get("value"):
            return attribute["value"]
    return node.get(name)


def _read_event(seen: dict[Entry, Entry], event: Event) -> EventCall | None:
    """Calls that are alike share the entry in `seen`, to save memory."""
    if not event.data:
        return None
    schema, (inputs, results) = event.data["schema"], json.loads(event.data["sides"])
    reader = _Reader()
    args = reader.values(inputs)
    device = "cuda" if any(t.device == "cuda" for t in tensors_in(args)) else "cpu"
    if event.is_triton:
        return EventCall(
            None, device, lambda phase: bind_triton(event.name, args, phase, reader.caveats)
        )
    name = expect(schema, str, "its schema").partition("(")[0]
    name = (name if "." in name else f"{name}.default").replace("::", ".")

    def entry(phase: str) -> Entry:
        outputs = tuple(
            Opaque(type(value).__name__) if isinstance(value, int | float) else value
            for value in _Reader(track_aliases=False).values(results)
        )
        found = bind(name, args, {}, 1, outputs, phase, reader.caveats)
        return seen.setdefault(found, found)

    return EventCall(find_op(name), device, entry)


def _item_types(list_type: str) -> list[str]:
    return re.findall(r"(?:[^,(]|\((?:[^()]|\([^()]*\))*\))+", list_type.partition("[")[2][:-1])


class _Reader:
    def __init__(self, track_aliases: bool = True) -> None:
        self.caveats: set[str] = set()
        self.tensor_ids: list[int] | None = [] if track_aliases else None

    def values(self, side: dict[str, Any]) -> tuple[Value, ...]:
        kinds = list_of(side.get("types"), str, "a list of types")
        values = expect(side.get("values"), list, "a list of values")
        shapes = expect(side.get("shapes"), list, "a list of shapes")
        strides = expect(side.get("strides") or [None] * len(kinds), list, "a list of strides")
        return tuple(map(self.value, kinds, values, shapes, strides))

    def value(self, kind: str, value: Any, shape: Any, strides: Any) -> Value:
        if kind == "None" or kind.startswith("Tensor(nullptr"):
            return None
        if kind.startswith("Tensor("):
            return self.tensor(kind[7:-1], value, shape, strides)
        if kind.startswith(("GenericList[", "Tuple[")):
            items = {
                "types": _item_types(kind),
                "values": value,
                "shapes": shape,
                "strides": strides,
            }
            return self.values(items)
        if kind == "Double":
            return float(str(value))
        if kind in ("Int", "SymInt", "Bool", "String", "Device"):
            return value
        return Opaque(kind)

    def tensor(self, c_type: str, value: Any, sizes: Any, steps: Any) -> TensorSpec:
        match value:
            case [int(identity), _, int(offset), _, int(itemsize), str(device)]:
                shape, strides = shape_and_strides(sizes, steps)
            case _:
                raise ValueError(f"{value!r:.60} does not describe a tensor")
        if steps is None or len(strides) != len(shape) or (shape and not steps):
            self.caveats.add("strides")
            shape, strides = shape_and_strides(sizes, None)
        dtype = dtype_of(c_type) or short_dtype(c_type)
        if not shape and dtype in ("f64", "i64"):  # perhaps a number, wrapped as a tensor
            self.caveats.add("scalars")
        place = device.partition(":")[0] or "cpu"
        spec = TensorSpec(shape, dtype, strides, place, offset * itemsize % 16)
        if self.tensor_ids is None:
            return spec
        first = self.tensor_ids.index(identity) if identity in self.tensor_ids else None
        self.tensor_ids.append(identity)
        return replace(spec, same_as=first)
