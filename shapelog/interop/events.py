"""What the two kinds of profiler trace share: nested events, of which a mode sees one level."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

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
    children: list["Event"] = field(default_factory=list)
    kernels: list[TracedKernel] = field(default_factory=list)  # those that it launched itself
    launches: int = 0  # of kernels, whether or not the trace saw them run

    @property
    def is_call(self) -> bool:
        if self.is_triton:
            return self.name.isascii() and self.name.isidentifier()
        namespace, _, name = self.name.partition("::")
        if not (namespace.isidentifier() and name.isidentifier()):
            return False
        # Autocast and vmap call the op again with other tensors, and that call is the real one.
        is_repeated = any((c.name, c.form) == (self.name, self.form) for c in self.children)
        return namespace not in ("profiler", "prim") and not is_repeated

    def walk(self, into_calls: bool = True) -> Iterator["Event"]:
        """Itself and the events in it, in their order."""
        pending = [self]
        while pending:
            event = pending.pop()
            yield event
            pending += [c for c in reversed(event.children) if into_calls or not c.is_call]


def count_steps(root: Event) -> int | None:
    """The whole iterations in a trace, by the profiler's marks or else by its optimizers' steps."""
    marks = [event for event in root.walk() if event.name.startswith("ProfilerStep#")]
    # With accumulated gradients, a script may mark each batch, and only some of those end a step.
    updating = sum(any(map(_is_optimizer_step, mark.walk())) for mark in marks)
    if marked := updating or sum(any(event.is_call for event in mark.walk()) for mark in marks):
        return marked
    steps_by_optimizer = Counter(
        (step.name, repr([event.data.get("Input Dims") for event in step.children[-1:]]))
        for step in filter(_is_optimizer_step, root.walk())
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


class CallFinder:
    """Finds each call once, at the level that a dispatch mode sees, and each kernel's one call."""

    def __init__(self, read: Callable[[Event], EventCall | None], is_timed: bool = False) -> None:
        self.read, self.is_timed = read, is_timed
        self.entries: list[Entry] = []
        self.left_over: list[TracedKernel] = []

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
        if self.is_timed and not is_unseen:
            entry = _with_time(entry, kernels)
        self.entries.append(entry)

    def _add_loose(self, kernels: list[TracedKernel], phase: str) -> None:
        """Of the kernels that no call launched, Triton's are calls in their own right."""
        for kernel in kernels:
            if kernel.is_like_triton:
                entry = bind_triton(kernel.name, (), phase, ("arguments", "kernel-only"))
                self.entries.append(_with_time(entry, [kernel]))
            else:
                self.left_over.append(kernel)


def _with_time(entry: Entry, kernels: list[TracedKernel]) -> Entry:
    names = tuple(dict.fromkeys(kernel.name for kernel in kernels))
    return replace(entry, measured_us=sum((kernel.us for kernel in kernels), 0.0), kernels=names)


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
