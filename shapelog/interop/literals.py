"""Python-like argument text, read through its syntax tree and never run."""

import ast
import functools
import inspect
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

from shapelog._util.limits import MAX_NESTING
from shapelog.core.signature import DTYPES, Symbol, Value, enum_symbol
from shapelog.interop.source import expect

_CONSTANTS: dict[str, Value] = {
    "inf": math.inf,
    "nan": math.nan,
    **{short: Symbol("dtype", dtype.torch_name) for short, dtype in DTYPES.items()},
}
_TORCH_NAMES = {
    symbol.name: symbol
    for kind in ("ScalarType", "Layout", "MemoryFormat")
    for number in range(64)
    if (symbol := enum_symbol(kind, number))
}
_DEVICE = re.compile(r"(?:(?:torch\.)?device\((?:type=)?['\"])?([a-z]+)(?::\d+)?(?:['\"].*\))?")

_signature = functools.cache(inspect.signature)

Constructors = dict[str, Callable[..., Value]]


def device_symbol(text: str) -> Symbol:
    """From `cuda`, `cuda:0` or `torch.device('cuda')`."""
    if not (match := _DEVICE.fullmatch(text)):
        raise ValueError(f"{text!r} is not a device")
    return Symbol("device", match[1])


def _device(type: str, index: int | None = None) -> Symbol:
    return device_symbol(expect(type, str, "a device"))


def parse_literal(text: str, constructors: Constructors) -> Any:
    """Lists and tuples become tuples. Only the given `constructors` may be called."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about odd escapes in strings
            tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, RecursionError, MemoryError) as error:  # the last two are deep nesting
        raise ValueError(str(error) or "it is nested too deeply") from error
    return _value(tree.body, {"device": _device, **constructors}, 0)


def _value(node: ast.expr | None, constructors: Constructors, depth: int) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(f"lists nest more than {MAX_NESTING} deep")

    def inner(child: ast.expr | None) -> Any:
        return _value(child, constructors, depth + 1)

    match node:
        case ast.Constant(None | bool() | int() | float() | complex() | str() as constant):
            return constant
        case ast.List(items) | ast.Tuple(items):
            return tuple(map(inner, items))
        case ast.Dict(keys, values):
            names = [expect(inner(key), str, "a key") for key in keys]
            return dict(zip(names, map(inner, values), strict=True))
        case ast.UnaryOp(ast.USub(), operand):
            return -_number(inner(operand))
        case ast.BinOp(real, ast.Add(), ast.Constant(complex() as imaginary)):
            return _number(inner(real)) + imaginary
        case ast.BinOp(real, ast.Sub(), ast.Constant(complex() as imaginary)):
            return _number(inner(real)) - imaginary
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.Attribute(ast.Name("torch" | "th"), "nan" | "inf" as name):
            return _CONSTANTS[name]
        case ast.Attribute(ast.Name("torch" | "th"), name) if name in _TORCH_NAMES:
            return _TORCH_NAMES[name]
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("torch"), name), args, keywords) if (
            name in constructors
        ):
            named = {str(keyword.arg): inner(keyword.value) for keyword in keywords}
            return _construct(name, constructors[name], list(map(inner, args)), named)
    kind = type(node).__name__ if node else "**"
    raise ValueError(f"it holds a Python expression ({kind}) where a log holds a value")


def _number(value: Any) -> Any:
    is_too_wide = isinstance(value, int) and abs(value) >= 2**64
    if is_too_wide or not isinstance(value, int | float | complex):
        raise ValueError(f"{value!r:.40} is not a number of up to 64 bits")
    return value


def _construct(name: str, constructor: Callable[..., Value], args: list, named: dict) -> Value:
    try:
        _signature(constructor).bind(*args, **named)
    except TypeError as error:
        raise ValueError(f"{name}(): {error}") from error
    return constructor(*args, **named)
