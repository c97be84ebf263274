"""`torch.profiler`'s Chrome traces, made with `record_shapes=True`."""

import functools
import math
from collections import Counter
from typing import Any

from shapelog._torch import internals
from shapelog._torch.internals import OpOverload, Parameter
from shapelog.capture.recorder.describe import default_value
from shapelog.core.caveats import Caveat
from shapelog.core.run import Entry
from shapelog.core.signature import Opaque, TensorSpec, Value
from shapelog.interop.binding import bind, bind_triton
from shapelog.interop.events import CallFinder, Event, EventCall, count_steps, dtype_of
from shapelog.interop.gpu_time import GpuTime
from shapelog.interop.inferring import with_outputs
from shapelog.interop.literals import parse_literal
from shapelog.interop.source import Parsed, expect, list_of, shape_and_strides
from shapelog.interop.timeline import Timeline
from shapelog.rebuild.resolve import overloads_of

_LOST = Opaque("value that the trace left out")
_NEVER_TRACED = ("str", "Device", "Generator")


def read(timeline: Timeline, cards: Any) -> Parsed:
    """`cards` are the trace's `deviceProperties`."""
    if not any("Input type" in event.data for event in timeline.root.walk()):
        remedy = "profile with record_shapes=True"
        if any(kernel.is_from_graph for kernel in timeline.kernels):
            remedy += ", and with CUDA or HIP graphs off"
        raise ValueError(f"the trace has no shapes; {remedy}")
    calls = _Calls("cuda" if timeline.uses_gpu else "cpu")
    finder = CallFinder(calls.read, is_timed=bool(timeline.kernels))
    finder.search(timeline.root)
    gpu_time = GpuTime.of(timeline.kernels, finder.left_over) if timeline.kernels else None
    gpu = _card_name(cards, timeline)
    caveats = Caveat.ALIASING, Caveat.DEVICE
    return Parsed(
        "profiler", finder.entries, caveats, gpu, gpu_time, steps=count_steps(timeline.root)
    )


def _card_name(cards: Any, timeline: Timeline) -> str | None:
    """A trace lists every card of its machine, so this names the one that worked longest."""
    if not timeline.uses_gpu or not isinstance(cards, list):
        return None
    names = {
        str(card.get("id", index)): " ".join(card["name"].split())
        for index, card in enumerate(cards)
        if isinstance(card, dict) and isinstance(card.get("name"), str)
    }
    used = [names[device] for device, _ in timeline.us_by_device.most_common() if device in names]
    if not used and len(set(names.values())) == 1:
        used = list(names.values())
    return used[0] if used and used[0] and used[0].isprintable() else None


class _Calls:
    """Reads events in the order in which they ran, since earlier ones give lists their dtypes."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.entries: dict[tuple, Entry] = {}
        self.latest_dtypes: dict[tuple[int, ...], str] = {}  # by shape

    def read(self, event: Event) -> EventCall | None:
        if "Input type" not in event.data and not event.is_triton:
            return None
        op = _overload(event.name, tuple(event.data.get("Input type", ())))
        return EventCall(op, self.device, functools.partial(self.entry, event, op))

    def entry(self, event: Event, op: OpOverload | None, phase: str) -> Entry:
        reader = _Reader(event, self.device, self.latest_dtypes)
        # The timeline gives equal descriptions one object.
        key = event.name, phase, id(event.data), *reader.list_dtypes.values()
        if key not in self.entries:
            self.entries[key] = with_outputs(reader.entry(op, phase))
        signature = self.entries[key].signature
        for tensor in (*signature.input_tensors, *signature.output_tensors):
            if tensor.shape:  # one with no dimensions may be a number
                self.latest_dtypes[tensor.shape] = tensor.dtype
        return self.entries[key]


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

    def gaps(op: OpOverload) -> tuple[int, int]:
        pairs = zip(internals.parameters(op), kinds, strict=True)
        blanks = [p.type for p, kind in pairs if not kind and not p.type.startswith("Optional")]
        # A trace leaves out a long list, but never a single number or tensor.
        return len(blanks), sum(not wanted.startswith("List") for wanted in blanks)

    sized = [op for op in overloads_of(name) if len(internals.parameters(op)) == len(kinds)]
    fitting = [op for op in sized if all(map(_accepts, internals.parameters(op), kinds))]
    return min(fitting, key=gaps, default=None)


class _Reader:
    def __init__(self, event: Event, device: str, latest_dtypes: dict[tuple, str]) -> None:
        self.event, self.device = event, device
        self.kinds: list[str] = event.data.get("Input type", [])
        self.caveats: set[str] = set()
        if "Input type" not in event.data:
            self.caveats.add("arguments")
        elif "Input Strides" not in event.data:
            self.caveats.add("strides")
        self.list_dtypes = {
            index: self.list_dtype(index, latest_dtypes)
            for index, kind in enumerate(self.kinds)
            if kind == "TensorList"
        }

    def entry(self, op: OpOverload | None, phase: str) -> Entry:
        parameters = internals.parameters(op) if op else [None] * len(self.kinds)
        args = [self.argument(index, parameter) for index, parameter in enumerate(parameters)]
        if self.event.is_triton:
            return bind_triton(self.event.name, args, phase, self.caveats)
        name = str(op or f"{self.event.name.replace('::', '.')}.default")
        return bind(name, args, {}, 1, phase=phase, caveats=self.caveats)

    def field(self, name: str, index: int) -> Any:
        if name not in self.event.data:
            return None
        values = expect(self.event.data[name], list, f"its {name}")
        if index >= len(values):
            raise ValueError(f"its {name} has fewer entries than its Input type")
        return values[index]

    def tensor(self, shape: Any, dtype: str, strides: Any) -> TensorSpec:
        sizes, steps = shape_and_strides(shape, strides)
        if len(steps) != len(sizes):
            sizes, steps = shape_and_strides(shape, None)
        if not sizes and dtype in ("f64", "i64"):  # perhaps a number, wrapped as a tensor
            self.caveats.add("scalars")
            return TensorSpec(sizes, dtype, steps, "cpu")
        return TensorSpec(sizes, dtype, steps, self.device)

    def argument(self, index: int, parameter: Parameter | None) -> Value:
        kind, text = self.kinds[index], self.field("Concrete Inputs", index)
        shape, strides = self.field("Input Dims", index), self.field("Input Strides", index)
        if dtype := dtype_of(kind):
            return self.tensor(shape, dtype, strides)
        if kind == "TensorList" and shape:
            strides = expect(strides or [None] * len(shape), list, "a list's strides")
            self.caveats.add("dtypes")
            pairs = zip(shape, strides, strict=True)
            return tuple(self.tensor(size, self.list_dtypes[index], step) for size, step in pairs)
        if text:
            return parse_literal(expect(text, str, "a concrete input"), {})
        wanted = parameter.type if parameter else ""
        if not kind and self.shows_when_given(wanted):
            return None
        self.caveats.add("arguments")
        if parameter and any(name in wanted for name in _NEVER_TRACED):
            if not parameter.required:
                return default_value(parameter)
            if not kind and wanted.startswith("Optional"):
                return None
        return _LOST

    def shows_when_given(self, wanted: str) -> bool:
        """Whether a blank in the trace can only mean None for an argument of this type."""
        if any(name in wanted for name in _NEVER_TRACED):
            return False
        if wanted.startswith("Optional[List"):  # lists of numbers are traced since torch 2.1
            return "Concrete Inputs" in self.event.data
        return wanted == "Tensor" or wanted.startswith("Optional")

    def list_dtype(self, index: int, latest_dtypes: dict[tuple, str]) -> str:
        """A trace leaves it out, but other calls on tensors of the same shapes give it away."""
        listed = expect(self.field("Input Dims", index) or [], list, "a list's shapes")
        shapes = [tuple(list_of(shape, int, "a shape")) for shape in listed]
        inner = [tensor for child in self.event.children for tensor in _tensors_of(child)]
        for known in (dict(reversed(inner)), latest_dtypes):
            votes: Counter[str] = Counter()
            for shape in shapes:
                if shape and shape in known:
                    votes[known[shape]] += math.prod(shape) + 1
            if votes:
                return votes.most_common(1)[0][0]
        return next((dtype for _, dtype in (*_tensors_of(self.event), *inner)), "f32")


def _tensors_of(event: Event) -> list[tuple[tuple[int, ...], str]]:
    """The shapes and dtypes of the tensors that it takes outside any list."""
    shapes = expect(event.data.get("Input Dims", []), list, "its Input Dims")
    pairs = zip(shapes, map(dtype_of, event.data.get("Input type", ())), strict=False)
    return [(tuple(list_of(shape, int, "a shape")), dtype) for shape, dtype in pairs if dtype]
