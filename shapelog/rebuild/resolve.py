"""From names in a log to torch's objects. A log is data, so only harmless ops are found."""

import contextlib
import functools
import importlib
import importlib.util
import re
from typing import Any

import torch

from shapelog._torch import internals
from shapelog._torch.internals import OpOverload
from shapelog._util.errors import ShapeLogError
from shapelog._util.spelling import setting
from shapelog.core.ops import packet_of
from shapelog.core.signature import DTYPES, Symbol

RENAMED = {"aten.sum.SymInt": "aten.sum.dim_IntList"}
_NAME = re.compile(r"(\w+)\.(\w+)\.(\w+)", re.ASCII)
_OUTSIDE_NAMESPACES = re.compile(r".*c10d.*|symm_mem|_dtensor|fsdp|debugprims|image|video_reader")
_OUTSIDE_WORDS = re.compile(r"(?:^|_)(?:file|filename|filepath|path|url|uri|socket|print)(?:_|$)")
_SYMBOL_TYPES = {
    "dtype": torch.dtype,
    "layout": torch.layout,
    "memory_format": torch.memory_format,
    "qscheme": torch.qscheme,
}


class CannotRebuild(ShapeLogError):
    """The call is in the log, but cannot be made again here."""


def find_op(name: str) -> OpOverload | None:
    """The overload of this name, if this process has it."""
    match = _NAME.fullmatch(RENAMED.get(name, name))
    if match is None:
        return None
    if match[1] == "torchvision":
        with contextlib.suppress(ImportError):
            importlib.import_module("torchvision")
    try:
        op = functools.reduce(getattr, match.groups(), torch.ops)
    except (AttributeError, RuntimeError):
        return None
    return op if isinstance(op, OpOverload) else None


def overloads_of(name: str) -> list[OpOverload]:
    """Those that the dispatcher has of an op such as `aten::mul`."""
    found = (find_op(op) for op in _ops_by_packet().get(name.replace("::", "."), ()))
    return [op for op in found if op is not None]


@functools.cache
def _ops_by_packet() -> dict[str, list[str]]:
    packets: dict[str, list[str]] = {}
    for op in sorted(internals.registered_ops(), key=lambda op: (len(op), op)):
        packets.setdefault(packet_of(op), []).append(op)
    return packets


def resolve_op(name: str) -> OpOverload:
    """The overload of this name. Raises `CannotRebuild` if it is absent or could do harm."""
    namespace, _, rest = name.partition(".")
    if namespace == "higher_order":
        raise CannotRebuild(f"{name} takes functions, which a log does not hold")
    op = find_op(name)
    if op is None and namespace == "aten":
        raise CannotRebuild(f"torch {torch.__version__} has no {name}")
    if op is None:
        raise CannotRebuild(f"{name} is not defined; name its module in {setting('imports')}")
    words = [rest.partition(".")[0]]
    words += [p.name for p in internals.parameters(op) if "str" in p.type]
    reaches_out = _OUTSIDE_NAMESPACES.fullmatch(namespace) or any(map(_OUTSIDE_WORDS.search, words))
    if reaches_out or not internals.is_dispatched(op):
        raise CannotRebuild(f"{name} is refused: it may touch files, the network or the terminal")
    return op


def resolve_symbol(symbol: Symbol) -> Any:
    if symbol.kind == "device":
        with contextlib.suppress(RuntimeError):
            return torch.device(symbol.name)
    elif isinstance(found := vars(torch).get(symbol.name), _SYMBOL_TYPES.get(symbol.kind, ())):
        return found
    raise CannotRebuild(f"torch {torch.__version__} has no {symbol.kind} {symbol.name!r}")


def resolve_dtype(short: str) -> torch.dtype:
    """`bf16` gives `torch.bfloat16`."""
    return resolve_symbol(Symbol("dtype", DTYPES[short].torch_name if short in DTYPES else short))
