"""What the two kinds of profiler trace share: nested events, of which a mode sees one level."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from shapelog._torch import internals
from shapelog._torch.internals import OpOverload
from shapelog.core.ops import family_of
from shapelog.core.ops.cost import launches_kernel
from shapelog.core.run import Entry
from shapelog.core.signature import short_dtype
from shapelog.interop.binding import bind_triton
from shapelog.interop.gpu_time import TracedKernel
from shapelog.interop.source import BadItem
from shapelog.rebuild.resolve import overloads_of

T = TypeVar("T")

_C_TYPES = {
    "float": "f32",
    "double": "f64",
    "c10::Half": "f16",
    "c10::BFloat16": "bf16",
    "long int": "i64",
    "long": "i64",
    "long long": "i64",
    "__int64": "i64",
    "int": "i32",
    "short int": "i16",
    "short": "i16",
    "signed char": "i8",
    "unsigned char": "u8",
    "long unsigned int": "u64",
    "unsigned int": "u32",
    "short unsigned int": "u16",
    "bool": "b8",
    "c10::complex<float>": "c64",
    "c10::complex<double>": "c128",
    "c10::complex<c10::Half>": "c32",
}


@functools.lru_cache(maxsize=256)
def dtype_of(c_type: str) -> str | None:
    if c_type.startswith(("c10::Float8", "c10::Float4")):
        return short_dtype(c_type.removeprefix("c10::").lower())
    return _C_TYPES.get(c_type)


@dataclass(slots=True)
class Event:
    """A span of a trace on the host, with those inside it."""

    name: str
    number: int  # its place in the file
    data: dict[str, Any]
    form: Any  # equal for events with as many arguments, and tensors in the same places
    is_triton: bool = False
    # Most events have neither, and a trace has millions. See `grown`.
    children: Sequence["Event"] = ()
    kernels: Sequence[TracedKernel] = ()  # those that it launched itself
    launches: int = 0  # of kernels, whether or not the trace saw them run

    @property
    def is_call(self) -> bool:
        if self.is_triton:
            return self.name.isascii() and self.name.isidentifier()
        if not _names_an_op(self.name):
            return False
        # Autocast and vmap call the op again with other tensors, and that call is the real one.
        return not any(c.name == self.name and c.form == self.form for c in self.children)

    def walk(self, into_calls: bool = True) -> Iterator["Event"]:
        """Itself and the events in it, in their order."""
        pending = [self]
        while pending:
            event = pending.pop()
            yield event
            if event.children:
                pending += [c for c in reversed(event.children) if into_calls or not c.is_call]


@functools.lru_cache(maxsize=4096)
def _names_an_op(name: str) -> bool:
    namespace, _, op = name.partition("::")
    return namespace.isidentifier() and op.isidentifier() and namespace not in ("profiler", "prim")


def grown(items: Sequence[T], item: T) -> list[T]:
    """An event's children or kernels, with one more."""
    if not isinstance(items, list):
        return [item]
    items.append(item)
    return items


def count_steps(root: Event) -> int | None:
    """The whole iterations in a trace, by the profiler's marks or else by its optimizers' steps."""
    ends = [e for e in root.walk() if e.name.startswith(("ProfilerStep#", "Optimizer.step#"))]
    marks = [event for event in ends if not _is_optimizer_step(event)]
    # With accumulated gradients, a script may mark each batch, and only some of those end a step.
    updating = sum(any(map(_is_optimizer_step, mark.walk())) for mark in marks)
    if marked := updating or sum(any(event.is_call for event in mark.walk()) for mark in marks):
        return marked
    steps_by_optimizer = Counter(
        (step.name, repr([event.data.get("Input Dims") for event in step.children[-1:]]))
        for step in filter(_is_optimizer_step, ends)
    )
    return min(steps_by_optimizer.values(), default=None)


def _is_optimizer_step(event: Event) -> bool:
    return event.name.startswith("Optimizer.step#")


@dataclass(frozen=True)
class EventCall:
    """What a format makes of an event."""

    op: OpOverload | None  # None if this torch has no such overload
    device: str
    entry: Callable[[str], Entry]  # given the phase


@dataclass(slots=True)
class _Tally:
    """The calls of one entry that launched the same kernels."""

    entry: Entry
    kernels: tuple[str, ...] | None  # None if they were not timed
    calls: int = 0
    us: float = 0.0

    def summed(self) -> Entry:
        entry = replace(self.entry, count=self.calls)
        if self.kernels is None:
            return entry
        return replace(entry, measured_us=self.us / self.calls, kernels=self.kernels)


class CallFinder:
    """Finds each call once, at the level that a dispatch mode sees, and each kernel's one call."""

    def __init__(self, read: Callable[[Event], EventCall | None], is_timed: bool = False) -> None:
        self.read, self.is_timed = read, is_timed
        self.left_over: list[TracedKernel] = []
        self._tallies: dict[tuple, _Tally] = {}

    @property
    def entries(self) -> list[Entry]:
        return [tally.summed() for tally in self._tallies.values()]

    def search(self, root: Event) -> None:
        pending = [(root, "forward", False)]
        while pending:
            event, phase, is_counted = pending.pop()
            if event.name.startswith("autograd::engine::evaluate_function"):
                phase = "backward"
            elif event.name.startswith("Optimizer.step#"):
                phase = "optimizer"
            try:
                reading = self.read(event) if event.is_call else None
                if reading is None:
                    if event.is_call or not is_counted:
                        self._add_loose(event.kernels, phase)
                        is_counted = False
                elif _is_wrapper(event, reading, self.is_timed):
                    own = list(event.walk(into_calls=False))
                    is_counted = any(part.kernels for part in own)
                    if is_counted:
                        self._add(reading.entry(phase), own)
                else:
                    self._add(reading.entry(phase), list(event.walk()))
                    continue
            except ValueError as error:
                raise BadItem(f"event {event.number}", error) from error
            pending += [(child, phase, is_counted) for child in reversed(event.children)]

    def _add(self, entry: Entry, events: list[Event]) -> None:
        kernels = [kernel for event in events for kernel in event.kernels]
        # As while a graph is captured, or when the trace ends before the GPU catches up.
        is_unseen = not kernels and any(event.launches for event in events)
        self._count(entry, kernels if self.is_timed and not is_unseen else None)

    def _count(self, entry: Entry, kernels: list[TracedKernel] | None) -> None:
        """`kernels` is None if the call was not timed."""
        names = None if kernels is None else tuple(dict.fromkeys(k.name for k in kernels))
        if (key := (id(entry), names)) not in self._tallies:
            self._tallies[key] = _Tally(entry, names)
        tally = self._tallies[key]
        tally.calls += 1
        for kernel in kernels or ():
            tally.us += kernel.us

    def _add_loose(self, kernels: Sequence[TracedKernel], phase: str) -> None:
        """Of the kernels that no call launched, Triton's are calls in their own right."""
        for kernel in kernels:
            if kernel.is_like_triton:
                self._count(_lone_launch(kernel.name, phase), [kernel])
            else:
                self.left_over.append(kernel)


@functools.lru_cache(maxsize=4096)
def _lone_launch(name: str, phase: str) -> Entry:
    return bind_triton(name, (), phase, ("arguments", "kernel-only"))


def _is_wrapper(event: Event, reading: EventCall, is_timed: bool) -> bool:
    """Whether the calls inside it are the ones to count."""
    if event.is_triton:
        return False
    overloads = [reading.op] if reading.op else overloads_of(event.name)
    if overloads:
        composite = [internals.is_composite(op, reading.device.upper()) for op in overloads]
        if reading.op or all(composite):
            return all(composite)
    inner = [inside for inside in event.walk() if inside is not event and inside.is_call]
    if is_timed and any(part.kernels or part.launches for part in event.walk()):
        return any(part.kernels or part.launches for call in inner for part in call.walk())
    return any(map(_computes, inner))


def _computes(call: Event) -> bool:
    """False for what any op does around its own kernel: allocating, viewing and copying."""
    if call.is_triton:
        return True
    op = f"{call.name.replace('::', '.')}.default"
    overloads = overloads_of(call.name)
    if overloads and all(internals.is_composite(known, "CPU") for known in overloads):
        return False  # the calls inside it will tell
    return launches_kernel(op) and family_of(op) not in ("factory", "copy")
