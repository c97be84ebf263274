"""How the simulator handles one signature. It is worked out once, as meta kernels are slow."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog._util.trees import leaves, map_leaves
from shapelog.capture.infer import infer
from shapelog.capture.simulator import host_code
from shapelog.capture.simulator.dtypes import check_dtypes
from shapelog.capture.simulator.layout import CPU, Layout
from shapelog.core.ops import family_of, traits

aten = torch.ops.aten

# Sizes in elements.
MAX_COMPUTED = 1 << 24  # of any tensor in a call that is computed when its values are read
_MAX_HEAVY = 1 << 16  # likewise for products and convolutions, and for floats made from nothing
HEAVY_FAMILIES = {"gemm", "conv", "sdpa", "rnn"}
# Results that a CUDA kernel leaves on the CPU, by position.
HOST_RESULTS = {
    aten._pack_padded_sequence.default: (1,),
}


@dataclass(frozen=True, slots=True)
class Plan:
    """What the simulator does for each call of one signature."""

    results: tuple  # for each: the name of the argument handed back, or its `Layout`s or value
    written: tuple[str, ...]
    resized: dict[str, tuple[int, ...]]  # `out=` arguments that need another shape
    overwrites: bool  # whether what the written arguments held is of no account
    computable: bool
    heavy: bool
    noisy: bool  # it makes values that stand for weights: random or uninitialised floats
    eager: bool  # it runs at once if its inputs are exact
    by_host_code: bool  # torch's own CUDA code makes its results, each time


@dataclass(frozen=True, slots=True)
class Returned:
    """A result that is one of the call's own arguments."""

    name: str


def place_results(op: Any, result: Any, device: torch.device, convert: Any) -> tuple:
    """Each result with its tensors passed through `convert(tensor, device)`."""
    names = internals.returned_arguments(op)
    results = result if len(names) > 1 else (result,)[: len(names)]
    placed = []
    for index, (name, value) in enumerate(zip(names, results, strict=True)):
        place = CPU if index in HOST_RESULTS.get(op, ()) else device
        converted = map_leaves(Tensor, lambda t, place=place: convert(t, place), value)  # type: ignore[misc]
        placed.append(Returned(name) if name else converted)
    return tuple(placed)


def _find_results(op: Any, arguments: dict[str, Any], device: torch.device) -> tuple[Any, bool]:
    """A call's results, and whether torch's CUDA code made them. It raises as a GPU would."""
    if device.type == "cuda":
        with contextlib.suppress(host_code.CannotPlan):
            return host_code.try_call(op, arguments), True
    if family_of(str(op)) == "foreach" and not internals.returned_arguments(op):
        return None, False  # nothing to infer, and these calls hold hundreds of tensors
    if device.type == "cpu" and all(tensor.is_cpu for tensor in leaves(Tensor, arguments)):
        check_dtypes(op, arguments)
        return infer(op, arguments, "cpu"), False
    return infer(op, arguments, "cuda"), False


def make_plan(op: Any, arguments: dict[str, Any], device: torch.device) -> Plan:
    family = family_of(str(op))
    parameters = internals.parameters(op)
    written = tuple(p.name for p in parameters if p.written and arguments.get(p.name) is not None)
    inputs = leaves(Tensor, arguments)
    names = internals.returned_arguments(op)
    result, by_host_code = _find_results(op, arguments, device)

    def layout(tensor: Tensor, place: torch.device) -> Layout:
        return replace(Layout.of(tensor), offset=0, device=tensor.device if by_host_code else place)

    results = place_results(op, result, device, layout)
    resized = {
        name: tuple(value.shape)
        for name, value in zip(names, result if len(names) > 1 else (result,), strict=False)
        if name and isinstance(value, Tensor) and value.shape != arguments[name].shape
    }

    if by_host_code:
        made = leaves(Tensor, place_results(op, result, device, lambda tensor, _: tensor))
        by_host_code = not host_code.shares_memory(made, inputs)
    fresh = tuple(leaves(Layout, results))
    targets = leaves(Tensor, [arguments[key] for key in written])
    outputs = [*fresh, *map(Layout.of, targets)]
    largest = max((x.numel for x in (*outputs, *map(Layout.of, inputs))), default=0)
    floats = max((x.numel for x in outputs if x.dtype.is_floating_point), default=0)
    heavy = family in HEAVY_FAMILIES
    computable = largest <= (_MAX_HEAVY if heavy else MAX_COMPUTED)
    has_out = any(p.written and p.keyword_only for p in parameters)
    overwrites = has_out or op in traits.OVERWRITES_SELF
    from_nothing = family in ("factory", "random")
    is_empty = op in traits.ALLOCATES_ONLY
    noisy = floats > 1 and (is_empty or torch.Tag.nondeterministic_seeded in op.tags)
    on_cpu = device.type == "cpu" and all(tensor.is_cpu for tensor in inputs)
    if from_nothing:
        affordable = floats <= _MAX_HEAVY
    else:
        affordable = computable or not (floats or heavy)
    eager = on_cpu and affordable and (is_empty or not noisy)
    return Plan(
        results, written, resized, overwrites, computable, heavy, noisy, eager, by_host_code
    )
