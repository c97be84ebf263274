"""A region as an op, which makes the calls that the model made."""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shapelog._torch.internals import Parameter, PythonOp, parameters, split_arguments
from shapelog._util.trees import leaves, map_leaves
from shapelog.core.ops.regions import PACK, PICK, READ, STEP_FUNCTIONS, is_backward
from shapelog.core.signature import Opaque, Signature, Symbol, Value
from shapelog.core.signature.region import GRAD_OUTPUT, Step
from shapelog.rebuild.passes import Passes
from shapelog.rebuild.resolve import CannotRebuild, resolve_op, resolve_symbol
from shapelog.rebuild.stand_ins import on_any_device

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
    """A log only picks among harmless functions and gives them numbers, so it adds no code."""

    def __init__(self, signature: Signature) -> None:
        assert signature.region is not None
        region = signature.region
        self.is_backward = is_backward(signature)
        self.keywords, self.requires_grad = region.keywords, region.requires_grad
        self._written = written = region.written
        by_name = (*self.keywords, GRAD_OUTPUT)
        inputs = [
            Parameter(name, "Any", name not in by_name, None, name in by_name, name in written)
            for name, _ in signature.inputs
        ]
        super().__init__(
            signature.op,
            inputs,
            len(self.requires_grad) if self.is_backward else len(signature.outputs),
        )
        self._positional = [p.name for p in inputs if not p.keyword_only]
        _check(signature)
        self._steps = _resolved(region.steps)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        values = dict(zip(self._positional, args, strict=True)) | kwargs
        for result, function, operands, options, last_uses in self._steps:
            keywords = dict(zip(options, _filled(options.values(), values), strict=True))
            values[result] = function(*_filled(operands, values), **keywords)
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
        function = on_intermediates(function) if self._written else function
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


def on_intermediates(function: Callable) -> Callable:
    """Autograd lets nobody overwrite a leaf, and a model's activations are none."""

    def intermediate(tensor: Tensor) -> Tensor:
        alias = torch.ops.aten._unsafe_view.default
        return alias(tensor, tensor.shape) if tensor.requires_grad else tensor

    return lambda *args, **kwargs: function(*map_leaves(Tensor, intermediate, args), **kwargs)


def _filled(operands: Iterable[Any], values: dict[str, Any]) -> list[Any]:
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
        symbols = leaves(Symbol, (step.args, step.kwargs))
        faults |= {symbol.name for symbol in symbols if symbol.kind == "variable"} - set(names)
        if step.function == READ:
            raise CannotRebuild("its calls depend on values that the module read as it ran")
        if opaque := leaves(Opaque, (step.args, step.kwargs)):
            raise CannotRebuild(
                f"{step.function} takes a {opaque[0].type_name}, which no log holds"
            )
        least = 2 if step.function == PICK else 1
        keywords: Iterable[str] = _STEP_KEYWORDS
        if "." in step.function:
            keywords = [parameter.name for parameter in parameters(resolve_op(step.function))]
        elif step.function not in (*STEP_FUNCTIONS, PICK, PACK) or len(step.args) < least:
            faults.add(step.function)
        faults |= {name for name, _ in step.kwargs if name not in keywords}
        names.append(step.result)
    faults |= {name for name, count in Counter(names).items() if count > 1}
    faults |= {name for name in names if not f"_{name}".isidentifier()}
    if faults or not region.steps:
        unknown = ascii(min(faults, default="nothing"))
        raise CannotRebuild(f"the steps of {signature.op} name {unknown}; upgrade shapelog")


def _resolved(steps: tuple[Step, ...]) -> list[_Step]:
    resolved = []
    used_later: set[str] = set()
    for step in reversed(steps):
        args = list(map(_constant, step.args))
        kwargs = {name: _constant(value) for name, value in step.kwargs}
        used = {variable.name for variable in leaves(_Variable, (args, kwargs))}
        function = _function(step.function)
        resolved.append(_Step(step.result, function, args, kwargs, sorted(used - used_later)))
        used_later |= used
    return resolved[::-1]


def _function(name: str) -> Callable[..., Any]:
    if name == PICK:
        return lambda results, index: results[index]
    if name == PACK:
        return lambda *results: results
    if name not in STEP_FUNCTIONS:
        return on_any_device(resolve_op(name))
    return functools.reduce(getattr, STEP_FUNCTIONS[name].split("."), torch)  # type: ignore[return-value]


def _constant(value: Value) -> Any:
    if isinstance(value, tuple):
        return list(map(_constant, value))
    if isinstance(value, Symbol):
        return _Variable(value.name) if value.kind == "variable" else resolve_symbol(value)
    return value
