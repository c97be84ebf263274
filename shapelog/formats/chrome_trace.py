"""`torch.profiler`'s Chrome traces, made with `record_shapes=True`."""

import functools
import json
from collections import defaultdict
from typing import Any

from shapelog import torch_private
from shapelog.formats.binding import bind
from shapelog.formats.events import Event, dispatched_calls, dtype_of, is_dispatched
from shapelog.formats.literals import parse_literal
from shapelog.formats.source import Parsed
from shapelog.rebuild.resolve import overloads_of
from shapelog.record.describe import default_value
from shapelog.signature import Opaque, TensorSpec, Value, contiguous_strides
from shapelog.store.run import Entry
from shapelog.torch_private import OpOverload, Parameter

_LOST = Opaque("value that the trace left out")


def read(document: Any) -> Parsed:
    records = document["traceEvents"] if isinstance(document, dict) else document
    categories = {str(record.get("cat")).lower() for record in records}
    device = "cuda" if categories & {"kernel", "cuda_runtime", "gpu_memcpy"} else "cpu"
    if not any("Input type" in (record.get("args") or {}) for record in records):
        raise ValueError("the trace has no shapes; profile with record_shapes=True")
    cache: dict[str, Entry | None] = {}

    def read_event(event: Event, phase: str) -> Entry | None:
        if "Input type" not in event.data:
            return None
        described = [event.data.get(f"Input {part}") for part in ("type", "Dims", "Strides")]
        key = json.dumps([event.name, phase, described, event.data.get("Concrete Inputs")])
        if key not in cache:
            cache[key] = _Reader(event, device).entry(phase)
        return cache[key]

    entries = list(dispatched_calls(_nest(records), read_event))
    return Parsed("profiler", entries, ("aliasing", "device", "outputs"))


def _nest(records: list[dict]) -> list[Event]:
    """Within a thread, an event is the child of the one whose span holds it."""
    threads = defaultdict(list)
    for number, record in enumerate(records, start=1):
        if record.get("ph") == "X" and record.get("cat") in (
            "cpu_op",
            "user_annotation",
            "Operator",
        ):
            start, length = float(record["ts"]), float(record["dur"])
            threads[record.get("pid"), record.get("tid")].append((start, -length, number, record))
    roots: list[Event] = []
    for spans in threads.values():
        open_events: list[tuple[float, Event]] = []
        for start, negative_length, number, record in sorted(spans):
            # By its middle, since rounding can push a child's end just past its parent's.
            while open_events and open_events[-1][0] <= start - negative_length / 2:
                open_events.pop()
            data = record.get("args") or {}
            form = [dtype_of(kind) is None for kind in data.get("Input type", ())]
            event = Event(str(record["name"]), number, data, form)
            (open_events[-1][1].children if open_events else roots).append(event)
            open_events.append((start - negative_length, event))
    return roots


def _accepts(parameter: Parameter, kind: str) -> bool:
    wanted = parameter.type.removeprefix("Optional[")
    if dtype_of(kind):
        return wanted.startswith("Tensor")
    if kind in ("TensorList", "ScalarList"):
        return wanted.startswith("List[") and (kind == "TensorList") == ("Tensor" in wanted)
    return kind != "Scalar" or not wanted.startswith(("Tensor", "List[", "str", "Device"))


@functools.cache
def _overload(name: str, kinds: tuple[str, ...]) -> OpOverload | None:
    """The trace names only the op. Of the overloads that fit, take the one with fewest gaps."""

    def gaps(op: OpOverload) -> int:
        pairs = zip(torch_private.parameters(op), kinds, strict=True)
        return sum(not kind and not p.type.startswith("Optional") for p, kind in pairs)

    sized = [op for op in overloads_of(name) if len(torch_private.parameters(op)) == len(kinds)]
    fitting = [op for op in sized if all(map(_accepts, torch_private.parameters(op), kinds))]
    return min(fitting, key=gaps, default=None)


class _Reader:
    def __init__(self, event: Event, device: str) -> None:
        self.event, self.device = event, device
        self.kinds: list[str] = event.data["Input type"]
        self.caveats: set[str] = set()
        if "Input Strides" not in event.data:
            self.caveats.add("strides")

    def entry(self, phase: str) -> Entry | None:
        op = _overload(self.event.name, tuple(self.kinds))
        unknown_wrapper = (
            op is None and self.event.name.startswith("aten::") and self.event.children
        )
        if unknown_wrapper or not is_dispatched(op, self.device):
            return None
        parameters = torch_private.parameters(op) if op else [None] * len(self.kinds)
        args = [self.argument(index, parameter) for index, parameter in enumerate(parameters)]
        name = str(op or f"{self.event.name.replace('::', '.')}.default")
        return bind(name, args, {}, 1, phase=phase, caveats=self.caveats)

    def field(self, name: str, index: int) -> Any:
        return self.event.data[name][index] if name in self.event.data else None

    def tensor(self, shape: list, dtype: str, strides: list | None) -> TensorSpec:
        wrapped_number = not shape and dtype in ("f64", "i64")
        if wrapped_number:
            self.caveats.add("scalars")
        known = strides is not None and len(strides) == len(shape)
        steps = tuple(strides) if strides and known else contiguous_strides(tuple(shape))
        return TensorSpec(tuple(shape), dtype, steps, "cpu" if wrapped_number else self.device)

    def argument(self, index: int, parameter: Parameter | None) -> Value:
        kind, text = self.kinds[index], self.field("Concrete Inputs", index)
        shape, strides = self.field("Input Dims", index), self.field("Input Strides", index)
        if dtype := dtype_of(kind):
            return self.tensor(shape, dtype, strides)
        if kind == "TensorList" and shape:
            self.caveats.add("dtypes")  # a list's are not in the trace
            dtype = next(filter(None, map(dtype_of, self.kinds)), None) or self.nested_dtype()
            pairs = zip(shape, strides or [None] * len(shape), strict=True)
            return tuple(self.tensor(sizes, dtype, steps) for sizes, steps in pairs)
        if text:
            return parse_literal(text, {})
        wanted = parameter.type if parameter else ""
        if (
            any(word in wanted for word in ("str", "Device"))
            and parameter
            and not parameter.required
        ):
            self.caveats.add("arguments")
            return default_value(parameter)
        if not kind and (wanted == "Tensor" or wanted.startswith("Optional")):
            return None
        if not kind and wanted == "List[int]":
            return ()
        self.caveats.add("arguments")
        return _LOST

    def nested_dtype(self) -> str:
        """The calls that an op makes on its list's tensors give their dtype away."""
        kinds = (kind for child in self.event.children for kind in child.data.get("Input type", ()))
        return next(filter(None, map(dtype_of, kinds)), "f32")
