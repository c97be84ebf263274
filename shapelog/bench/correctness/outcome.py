"""Calling a kernel once, and noting all that it did."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shapelog._torch.tensors import distinct_part
from shapelog._util.trees import leaves
from shapelog.bench.correctness.allocations import WatchedAllocations
from shapelog.bench.correctness.memory import Arena, laid_out_like, same_bits
from shapelog.bench.correctness.patches import Patches
from shapelog.bench.correctness.results import Values, named_outputs
from shapelog.core.ops import family_of, traits
from shapelog.core.ops.members import OpSet
from shapelog.core.signature import Signature

_JOIN_SECONDS = 0.25  # for a thread that a call started; a pool's threads never end
_LATE = "it is still at work on another thread or stream after it returns"
_MAY_RETURN_ITS_INPUT = OpSet("_to_copy")  # a copy between devices, replayed on one of them


class Outcome(NamedTuple):
    """All that one call of a kernel did."""

    values: Values  # copies of its outputs, and of the inputs that it changed
    fault: str | None = None  # what it did that no kernel may, whatever the values


class Observation:
    """Made just before a call of a kernel that is bound to the arena's tensors."""

    def __init__(self, signature: Signature, arena: Arena, patches: Patches | None) -> None:
        self._signature, self._arena, self._patches = signature, arena, patches
        self._threads = set(threading.enumerate())
        arena.delay_inputs()

    def outcome(self, result: Any) -> Outcome:
        """To be asked the moment that the call returns. The inputs are left as they were."""
        arena = self._arena
        outputs = named_outputs(self._signature, arena.call, result)
        live = outputs | {name: arena.slots[name].tensor for name in arena.written}
        lazy = [name for name, value in outputs.items() if _is_stand_in(value)]
        dense = [] if lazy else [value for value in live.values() if _is_dense(value)]
        # Work that is still under way reaches the last element last, and this copy takes no time.
        ends = [_last_element(tensor) for tensor in dense[:1] + dense[-1:]]
        looks = [(end.clone(), end) for end in ends]
        patch = self._patches.undo() if self._patches else None
        if lazy:
            arena.restore()
            kind = type(outputs[lazy[0]]).__name__
            return Outcome({}, f"{lazy[0]} is a {kind}, not a plain tensor")
        values = {name: _copy(value) for name, value in live.items()}

        started = [thread for thread in threading.enumerate() if thread not in self._threads]
        for thread in started:
            thread.join(_JOIN_SECONDS / len(started))
        if started:
            looks += [(values[name], value) for name, value in live.items() if _is_dense(value)]
        if any(tensor.is_cuda for tensor in dense):
            torch.cuda.synchronize()
        is_late = not all(same_bits(then, now.detach()) for then, now in looks)

        faults = [
            patch,
            _LATE if is_late else None,
            _false_copy(self._signature, arena, outputs),
            _note_inputs(arena, values),
        ]
        poison(arena, result)
        return Outcome(values, next(filter(None, faults), None))


def observe(
    signature: Signature,
    arena: Arena,
    run: Callable[[], Any],
    patches: Patches | None,
    watch_allocations: bool = False,
) -> Outcome:
    """Call a kernel once."""
    sizes = [spec.extent * spec.itemsize for spec in signature.output_tensors]
    allocations = WatchedAllocations(sizes)
    observation = Observation(signature, arena, patches)
    with allocations if watch_allocations else contextlib.nullcontext():
        result = run()
    outcome = observation.outcome(result)
    if allocations.has_overrun():
        return Outcome(outcome.values, "it writes outside an output")
    return outcome


def _is_stand_in(value: Any) -> bool:
    """Such a tensor could put off its work until it is read."""
    return isinstance(value, Tensor) and type(value) not in (Tensor, torch.nn.Parameter)


def _is_dense(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    is_special = value.is_meta or value.is_quantized or value.is_conj() or value.is_neg()
    return not is_special and value.numel() > 0


def _last_element(tensor: Tensor) -> Tensor:
    return tensor.detach()[(-1,) * tensor.dim()]


def _copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.is_quantized:
        return value.dequantize()
    if value.layout != torch.strided:
        return value.detach().to_dense()
    return value.detach().clone(memory_format=torch.contiguous_format)


def _false_copy(signature: Signature, arena: Arena, outputs: Values) -> str | None:
    if family_of(signature.op) != "copy" or signature.op in _MAY_RETURN_ITS_INPUT:
        return None
    for name, value in outputs.items():
        if _is_dense(value) and arena.holds(value):
            return f"{name} is a view of an input, and the op makes a copy"
    return None


def _note_inputs(arena: Arena, values: Values) -> str | None:
    """Adds the inputs that changed to `values`, and restores them. Names any write beside one."""
    fault = None
    for name, slot in arena.slots.items():
        if slot.has_overrun():
            fault = f"it writes outside {name}"
        if not slot.has_changed():
            values.pop(name, None)
            continue
        if slot.has_changed_padding() and arena.call.op not in traits.REBINDS_SELF:
            fault = f"it writes into the padding of {name}"
        if name not in values and name not in arena.spare:
            values[name] = _copy(slot.tensor)
        slot.restore()
    return fault


def poison(arena: Arena, result: Any) -> None:
    """Then a kernel that hands an output back, or finds it in freed memory, returns NaNs."""
    for value in leaves(Tensor, result):
        if not _is_stand_in(value) and _is_dense(value) and not arena.holds(value):
            # Through an alias, as a tensor that was made in inference mode refuses writes.
            alias = distinct_part(laid_out_like(value, value.untyped_storage()))
            if value.is_floating_point() or value.is_complex():
                alias.fill_(torch.nan)
            else:
                alias.fill_(1)
