"""Live arguments as signature values. This runs once per signature."""

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from shapelog._torch import internals
from shapelog._torch.internals import OpOverload, Parameter
from shapelog.capture.recorder.structure import find_mask, group_sizes, mask_argument
from shapelog.capture.recorder.summary import Peek, summarise
from shapelog.capture.triton_launches import Launch, triton_dtype_name
from shapelog.core.ops import family_of, traits
from shapelog.core.signature import Opaque, Symbol, TensorSpec, Value, enum_symbol, short_dtype

_SYMBOL_KINDS = {
    torch.dtype: "dtype",
    torch.layout: "layout",
    torch.memory_format: "memory_format",
    torch.qscheme: "qscheme",
}


def op_name(op: Any) -> str:
    return str(op) if isinstance(op, OpOverload) else f"{op.namespace}.{op.name()}"


def tensor_spec(tensor: torch.Tensor) -> TensorSpec:
    dtype, device = short_dtype(str(tensor.dtype)), tensor.device.type
    if tensor.is_nested and tensor.layout == torch.strided:
        longest = map(max, zip(*internals.nested_shapes(tensor), strict=True))
        return TensorSpec((tensor.size(0), *longest), dtype, None, device, layout="nested")
    shape = tuple(size if isinstance(size, int) else 0 for size in tensor.shape)
    if tensor.layout == torch.strided:
        strides = tuple(stride if isinstance(stride, int) else 0 for stride in tensor.stride())
        offset = int(tensor.storage_offset()) * tensor.itemsize % 16
        return TensorSpec(shape, dtype, strides, device, offset)
    layout = str(tensor.layout).removeprefix("torch.")
    sparsity = None
    if layout.startswith("sparse"):
        sparsity = internals.stored_entries(tensor), tensor.dense_dim()
    return TensorSpec(shape, dtype, None, device, layout=layout, sparsity=sparsity)


def describe(value: Any, on_tensor: Callable[[torch.Tensor], Value] = tensor_spec) -> Value:
    if isinstance(value, torch.Tensor):
        return on_tensor(value)
    if isinstance(value, list | tuple):
        return tuple(describe(item, on_tensor) for item in value)
    if value is None or type(value) in (bool, int, float, complex, str):
        return value
    if isinstance(value, torch.device):
        return Symbol("device", value.type)
    if type(value) in _SYMBOL_KINDS:
        return Symbol(_SYMBOL_KINDS[type(value)], str(value).removeprefix("torch."))
    return Opaque(type(value).__name__)


def default_value(parameter: Parameter) -> Value:
    """An argument's default, as a signature holds it."""
    if type(parameter.default) is int:  # a schema gives its enum defaults as numbers
        return enum_symbol(parameter.type, parameter.default) or parameter.default
    return describe(parameter.default)


def describe_inputs(
    op: Any,
    args: tuple,
    kwargs: dict[str, Any],
    peek: Peek | None = None,
) -> tuple[tuple[str, Value], ...]:
    """Every argument by its schema name, with defaults filled in. `peek` reads values."""
    parameters = _parameters(op, args, kwargs)
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    overwrites_self = op_name(op) in traits.OVERWRITES_SELF or op_name(op) in traits.REBINDS_SELF
    seen: dict[int, tuple[int, TensorSpec]] = {}
    position = -1

    def on_tensor(tensor: torch.Tensor, is_read: bool) -> TensorSpec:
        nonlocal position
        position += 1
        if id(tensor) in seen:
            first, spec = seen[id(tensor)]
            return replace(spec, same_as=first)
        spec = replace(
            tensor_spec(tensor), summary=summarise(tensor, peek) if peek and is_read else None
        )
        seen[id(tensor)] = position, spec
        return spec

    inputs: list[tuple[str, Value]] = []
    for parameter in parameters:
        name = parameter.name
        is_read = not (parameter.written and (parameter.keyword_only or overwrites_self))
        if name in given:
            value = describe(given[name], functools.partial(on_tensor, is_read=is_read))
        else:
            value = default_value(parameter)
        if peek is not None and isinstance(value, TensorSpec):
            if mask_argument(op) == (len(inputs), name):
                value = replace(value, mask=find_mask(op, args, kwargs, peek))
            elif name == "offs" and family_of(op_name(op)) == "gemm":
                value = replace(value, groups=group_sizes(given[name], peek))
        inputs.append((name, value))
    return tuple(inputs)


def describe_launch(launch: Launch, peek: Peek | None) -> tuple[tuple[str, Value], ...]:
    """A kernel's arguments by name."""
    seen: dict[int, int] = {}
    positions = itertools.count()
    is_tritons = launch.op.startswith("triton.")  # a trace cannot tell which of Inductor's repeat

    def on_tensor(tensor: torch.Tensor) -> TensorSpec:
        position = next(positions)
        if (first := seen.setdefault(id(tensor), position)) != position and is_tritons:
            return replace(tensor_spec(tensor), same_as=first)
        if peek is None or any(tensor is other for other in launch.written):
            return tensor_spec(tensor)
        return replace(tensor_spec(tensor), summary=summarise(tensor, peek))

    def value(argument: Any) -> Value:
        if name := triton_dtype_name(argument):
            return Symbol("triton_dtype", name)
        return describe(argument, on_tensor)

    return tuple((name, value(argument)) for name, argument in launch.arguments.items())


def _parameters(op: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Parameter, ...]:
    if isinstance(op, OpOverload):
        return internals.parameters(op)
    # A higher-order op has no schema, but its `__call__` names its arguments.
    declared = inspect.signature(op.__call__).parameters.values()
    names = [p.name for p in declared if p.kind is p.POSITIONAL_OR_KEYWORD][: len(args)]
    names += [f"arg{index}" for index in range(len(names), len(args))]
    return tuple(Parameter(name, "Any", True, None, False, False) for name in (*names, *kwargs))


def describe_outputs(result: Any) -> tuple[Value, ...]:
    """A number that an op returns is data, so only its type is kept."""

    def output(value: Any) -> Value:
        if isinstance(value, list | tuple):
            return tuple(map(output, value))
        if isinstance(value, torch.Tensor):
            return tensor_spec(value)
        return None if value is None else Opaque(type(value).__name__)

    if result is None:
        return ()
    return tuple(map(output, result)) if isinstance(result, tuple) else (output(result),)
