"""Giving another tool's arguments their schema names, so that its calls get our ids."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from shapelog._torch import internals
from shapelog._torch.internals import Parameter
from shapelog.capture.recorder.describe import default_value
from shapelog.core.ops.inductor import is_inductors, launch_of
from shapelog.core.run import Entry
from shapelog.core.signature import Signature, TensorSpec, Value, enum_symbol, tensors_in
from shapelog.interop.literals import device_symbol
from shapelog.rebuild.resolve import RENAMED, find_op

_OP_NAME = re.compile(r"\w+\.\w+\.\w+", re.ASCII)
_OLD_UPSAMPLE = re.compile(r"(aten\.upsample_\w+_backward)\.vec")
_MAX_COUNT = 1 << 53


def bind(
    op_name: str,
    args: Sequence[Value],
    kwargs: Mapping[str, Value],
    count: int,
    outputs: tuple[Value, ...] = (),
    phase: str | None = None,
    caveats: Iterable[str] = (),
) -> Entry:
    """A call that this torch cannot bind is kept as it stands, with the caveat `schema`."""
    if not _OP_NAME.fullmatch(op_name):
        raise ValueError(f"{op_name[:60]!r} is not an overload such as aten.mm.default")
    if type(count) is not int or not 0 <= count < _MAX_COUNT:
        raise ValueError(f"{count!r} is not a count of calls")
    for value in (*args, *kwargs.values(), *outputs):
        _check_value(value)
    op_name, args = _modernised(op_name, args)
    op = find_op(op_name)
    inputs = _by_schema(internals.parameters(op), args, kwargs) if op else None
    if inputs is None:
        inputs = (*_by_position(args), *kwargs.items())
        caveats = (*caveats, "schema")
    draft = Signature(op_name, inputs, outputs, any_floats=phase == "optimizer")
    return _entry(draft, phase, count, caveats)


def bind_triton(kernel: str, args: Sequence[Value], phase: str, caveats: Iterable[str]) -> Entry:
    """One launch. A trace does not name a kernel's arguments, so they go by position."""
    _check_value(tuple(args))
    if is_inductors(kernel):
        sizes = [value for value in args if type(value) is int]
        op, given = launch_of(kernel, tensors_in(tuple(args)), sizes, internals.fusable_ops())
        return _entry(
            Signature(op, tuple(given.items()), (), phase == "optimizer"), phase, 1, caveats
        )
    draft = Signature(f"triton.{kernel}", _by_position(args), any_floats=phase == "optimizer")
    return _entry(draft, phase, 1, (*caveats, "schema"))


def benchmarked(entry: Entry, milliseconds: object) -> Entry:
    """The entry with the time, if any, that another tool's benchmark took for one call."""
    if milliseconds is None:
        return entry
    if not isinstance(milliseconds, int | float) or not 0 <= milliseconds < _MAX_COUNT:
        raise ValueError(f"{milliseconds!r:.40} is not a time in milliseconds")
    if milliseconds == 0:  # as these tools write for a call that they did not time
        return entry
    caveats = tuple(sorted({*entry.caveats, "benchmarked"}))
    return replace(entry, measured_us=round(milliseconds * 1000.0, 6), caveats=caveats)


def _by_position(args: Sequence[Value]) -> tuple[tuple[str, Value], ...]:
    return tuple((f"arg{index}", value) for index, value in enumerate(args))


def _entry(draft: Signature, phase: str | None, count: int, caveats: Iterable[str]) -> Entry:
    # Through the stored form, which checks every value, so that what we write can be read.
    signature = Signature.parse(draft.op, draft.to_json())
    return Entry(signature, phase, count, caveats=tuple(sorted(set(caveats))))


def _check_value(value: object) -> None:
    if isinstance(value, dict | list):
        raise ValueError(f"{value!r:.40} is not an argument that an op takes")
    if isinstance(value, int) and abs(value) >= 2**64:
        raise ValueError("an integer is wider than 64 bits")
    if isinstance(value, tuple):
        for item in value:
            _check_value(item)


def _modernised(op_name: str, args: Sequence[Value]) -> tuple[str, Sequence[Value]]:
    if old := _OLD_UPSAMPLE.fullmatch(op_name):
        match args:
            case [TensorSpec() as gradient, _, input_size, *flags, tuple() | None as scales]:
                modern = (gradient, gradient.shape[2:], input_size, *flags, *(scales or ()))
                return f"{old[1]}.default", modern
    return RENAMED.get(op_name, op_name), args


def _by_schema(
    parameters: Sequence[Parameter], args: Sequence[Value], kwargs: Mapping[str, Value]
) -> tuple[tuple[str, Value], ...] | None:
    names = [parameter.name for parameter in parameters]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    required = {parameter.name for parameter in parameters if parameter.required}
    if len(args) > len(names) or not required <= set(given) <= set(names):
        return None
    return tuple(
        (p.name, _typed(given[p.name], p) if p.name in given else default_value(p))
        for p in parameters
    )


def _typed(value: Value, parameter: Parameter) -> Value:
    """Other tools write enums as numbers, devices as strings and whole floats as integers."""
    if isinstance(value, str) and "Device" in parameter.type:
        return device_symbol(value)
    if type(value) is int:
        if parameter.type in ("float", "Optional[float]"):
            return float(value)
        return enum_symbol(parameter.type, value) or value
    return value


def merged(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each signature and phase."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.signature, entry.phase].append(entry)
    return list(map(_summed, groups.values()))


def _summed(entries: list[Entry]) -> Entry:
    """The time is the mean over the calls that have one."""
    count = min(sum(entry.count for entry in entries), _MAX_COUNT)
    caveats = {caveat for entry in entries for caveat in entry.caveats}
    if any(entry.count for entry in entries):
        caveats.discard("synthetic")
    summed = replace(entries[0], count=count, caveats=tuple(sorted(caveats)))
    times = [entry.measured_us for entry in entries if entry.measured_us is not None]
    if not times:
        return summed
    if len(times) < len(entries):
        caveats.add("partly-timed")
    weights = [max(entry.count, 1) for entry in entries if entry.measured_us is not None]
    return replace(
        summed,
        caveats=tuple(sorted(caveats)),
        measured_us=statistics.fmean(times, weights),
        kernels=tuple(dict.fromkeys(name for entry in entries for name in entry.kernels)),
    )
