"""torch's higher-order ops, which take functions or other ops among their arguments."""

import importlib
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch._ops import HigherOrderOperator

_EAGER = "CompositeExplicitAutograd"
# Their fake kernels allocate just what the compiled ones return.
_FUSED_ATTENTION = {
    "flex_attention": "flex_attention_fake_impl",
    "flex_attention_backward": "flex_attention_backward_fake_tensor_mode",
}


def eager_kernel(op: HigherOrderOperator) -> str:
    """The dispatch key under which the op runs without a compiler."""
    return "BackendSelect" if only_wraps(op) else _EAGER


def only_wraps(op: HigherOrderOperator) -> bool:
    """Whether it just makes one call in some random state, as DTensor's random ops do."""
    keys = torch._C.DispatchKey
    return keys.BackendSelect in op.py_kernels and getattr(keys, _EAGER) not in op.py_kernels


def allowing_modes(op: HigherOrderOperator) -> AbstractContextManager:
    """The eager kernels of `cond`, `scan` and others refuse to run under any dispatch mode."""
    kernel = op.py_kernels[getattr(torch._C.DispatchKey, eager_kernel(op))]
    if "_get_current_dispatch_mode" not in kernel.__code__.co_names:
        return nullcontext()
    return mock.patch(f"{kernel.__module__}._get_current_dispatch_mode", lambda: None)


def is_flex_attention(op: HigherOrderOperator) -> bool:
    """Whether it is either pass of flex attention."""
    return op.name() in _FUSED_ATTENTION


def flex_attention_results(op: HigherOrderOperator, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Uninitialised, and without the matrix of scores that the eager kernel holds."""
    module = importlib.import_module("torch._higher_order_ops.flex_attention")
    return getattr(module, _FUSED_ATTENTION[op.name()])(*args, **kwargs)
