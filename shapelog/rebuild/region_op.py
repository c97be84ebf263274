"""A region as an op, which makes the calls that the model made."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shapelog._torch.internals import Parameter, PythonOp, split_arguments
from shapelog._util.trees import leaves, map_leaves
from shapelog.core.ops.regions import PICK, STEP_FUNCTIONS, is_backward
from shapelog.core.signature import Signature, Symbol, Value
from shapelog.core.signature.region import GRAD_OUTPUT, Step
from shapelog.rebuild.passes import Passes
from shapelog.rebuild.resolve import CannotRebuild, resolve_symbol

_STEP_KEYWORDS = ("dtype", "approximate", "memory_format", "sparse_grad", "implicit")


class _Variable:
    def __init__(self, name: str) -> None:
        self.name = name


class _Step(NamedTuple):
    result: str
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    last_uses: list[str]  # freed after it, as they are in the model


class RegionOp(PythonOp):
    """A log only picks among `STEP_FUNCTIONS` and gives them numbers, so it cannot add code."""

    def __init__(self, signature: Signature) -> None:
        assert signature.region is not None
        region = signature.region
        self.is_backward = is_backward(signature)
        self.keywords, self.requires_grad = region.keywords, region.requires_grad
        by_name = (*self.keywords, GRAD_OUTPUT)
        parameters = [
            Parameter(name, "Any", name not in by_name, None, name in by_name, False)
            for name, _ in signature.inputs
        ]
        super().__init__(
            signature.op, parameters, len(self.requires_grad) if self.is_backward else 1
        )
        self._positional = [p.name for p in parameters if not p.keyword_only]
        _check(signature)
        self._steps = _resolved(region.steps)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        values = dict(zip(self._positional, args, strict=True)) | kwargs
        for result, function, operands, options, last_uses in self._steps:
            values[result] = function(*_filled(operands, values), **options)
            for name in last_uses:
                del values[name]
        return values[self._steps[-1].result]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_backward:
            return self.forward(*args, **kwargs)
        arguments = dict(zip(self._positional, args, strict=False)) | kwargs
        return self.passes(self.forward, arguments).run()

    def passes(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Passes:
        """`function` in the region's place. Inputs require gradients where the model's did."""
        tracked = {name: arguments[name].detach().requires_grad_() for name in self.requires_grad}
        given = {**arguments, **tracked}
        gradient = given.pop(GRAD_OUTPUT, None)
        args, kwargs = split_arguments(self, given)
        return Passes(functools.partial(function, *args, **kwargs), [*tracked.values()], gradient)

    def with_dtypes(self, change: Callable[[torch.dtype], torch.dtype]) -> "RegionOp":
        changed = copy.copy(self)
        changed._steps = [
            step._replace(
                args=map_leaves(torch.dtype, change, step.args),
                kwargs=map_leaves(torch.dtype, change, step.kwargs),
            )
            for step in self._steps
        ]
        return changed


def _filled(operands: list[Any], values: dict[str, Any]) -> list[Any]:
    filled = []
    for operand in operands:
        if isinstance(operand, _Variable):
            operand = values[operand.name]
        elif isinstance(operand, list):
            operand = _filled(operand, values)
        filled.append(operand)
    return filled


def _check(signature: Signature) -> None:
    """Whether the steps are such as shapelog records. Exports rely on this too."""
    assert signature.region is not None
    region, names = signature.region, [name for name, _ in signature.inputs]
    faults = set(region.keywords + region.requires_grad) - set(names)
    for step in region.steps:
        used = [symbol.name for symbol in leaves(Symbol, step.args) if symbol.kind == "variable"]
        faults |= set(used) - set(names)
        faults |= {step.function} - {*STEP_FUNCTIONS, PICK}
        faults |= {name for name, _ in step.kwargs if name not in _STEP_KEYWORDS}
        names.append(step.result)
    faults |= {
        step.function for step in region.steps if len(step.args) < 1 + (step.function == PICK)
    }
    faults |= {name for name in names if not name.isidentifier() or names.count(name) > 1}
    if faults or not region.steps:
        unknown = ascii(min(faults, default="nothing"))
        raise CannotRebuild(f"the steps of {signature.op} name {unknown}; upgrade shapelog")


def _resolved(steps: tuple[Step, ...]) -> list[_Step]:
    resolved = []
    used_later: set[str] = set()
    for step in reversed(steps):
        args = list(map(_constant, step.args))
        used = {variable.name for variable in leaves(_Variable, args)}
        kwargs = {name: _constant(value) for name, value in step.kwargs}
        function = _function(step.function)
        resolved.append(_Step(step.result, function, args, kwargs, sorted(used - used_later)))
        used_later |= used
    return resolved[::-1]


def _function(name: str) -> Callable[..., Any]:
    if name == PICK:
        return lambda results, index: results[index]
    return functools.reduce(getattr, STEP_FUNCTIONS[name].split("."), torch)  # type: ignore[return-value]


def _constant(value: Value) -> Any:
    if isinstance(value, tuple):
        return list(map(_constant, value))
    if isinstance(value, Symbol):
        return _Variable(value.name) if value.kind == "variable" else resolve_symbol(value)
    return value
