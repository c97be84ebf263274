"""What a region's step calls on a CPU, where its op has a kernel only for a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog.core.ops import family_of
from shapelog.rebuild.attention import is_plain, portable_attention
from shapelog.rebuild.bound import Call
from shapelog.rebuild.devices import lacks_kernel

aten = torch.ops.aten


def _attention(op: Any, *args: Any, **kwargs: Any) -> Any:
    names = (parameter.name for parameter in internals.parameters(op))
    call = Call(op, dict(zip(names, args, strict=False), **kwargs))
    return portable_attention(call) if is_plain(call) else op(*args, **kwargs)


def _histogram(op: Any, values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return op(values.double(), *args, **kwargs).to(values.dtype)


_STAND_INS: dict[Any, Callable[..., Any]] = {
    aten.cudnn_batch_norm.default: lambda _, *args: aten.native_batch_norm.default(*args),
    aten.histc.default: _histogram,
}


def on_any_device(op: Any) -> Callable[..., Any]:
    """The op itself, unless it needs a stand-in for CPU tensors."""
    is_attention = family_of(str(op)) == "sdpa" and lacks_kernel(op, "cpu")
    if (stand_in := _attention if is_attention else _STAND_INS.get(op)) is None:
        return op

    def call(*args: Any, **kwargs: Any) -> Any:
        return stand_in(op, *args, **kwargs) if args[0].is_cpu else op(*args, **kwargs)

    return call
