"""Binding an implementation to a call's arguments."""

import contextlib
import functools
import inspect
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shapelog import torch_private
from shapelog.errors import ShapeLogError, unknown
from shapelog.ops import family_of
from shapelog.rebuild.call import Call
from shapelog.rebuild.devices import lacks_kernel
from shapelog.rebuild.resolve import CannotRebuild
from shapelog.replay.impls import Impl
from shapelog.replay.worker.attention import Attention
from shapelog.workers.imports import import_user_module


@dataclass(frozen=True)
class Kernel:
    run: Callable[[], Any]
    context: Callable[[], Any] = contextlib.nullcontext  # around each block of calls, untimed
    label: str | None = None  # how it differs from what was asked for


@functools.cache
def user_function(target: str | bytes) -> Callable:
    if isinstance(target, bytes):  # pickled by the calling process, never read from a file
        return pickle.loads(target)
    source, _, path = target.rpartition(":")
    found: Any = import_user_module(source)
    for name in path.split("."):
        if not hasattr(found, name):
            public = [k for k, v in vars(found).items() if callable(v) and not k.startswith("_")]
            raise unknown("function", name, public, f"in {source}")
        found = getattr(found, name)
    if not callable(found):
        raise ShapeLogError(f"{path} in {source} cannot be called; name a function")
    return found


def needs_translation(op: torch_private.OpOverload, device: str) -> bool:
    """Whether this is another device's attention op."""
    return family_of(str(op)) == "sdpa" and lacks_kernel(op, device)


def bind(impl: Impl, call: Call, device: str) -> Kernel:
    if impl.kind == "user":
        return _user_kernel(user_function(impl.target), call)
    if impl.kind == "sdpa":
        return Kernel(*Attention(call).on_backend(str(impl.target)))
    if needs_translation(call.op, device):
        attention = Attention(call)
        if impl.kind == "compile" and attention.is_backward:
            raise CannotRebuild(f"{call.op} has no {device} kernel to compile")
        run, label = attention.runner(), f"through scaled_dot_product_attention on {device}"
    else:
        args, kwargs = torch_private.split_arguments(call.op, call.arguments)
        run, label = functools.partial(call.op, *args, **kwargs), None
    return Kernel(_compiled(run) if impl.kind == "compile" else run, label=label)


def _compiled(run: Callable[[], Any]) -> Callable[[], Any]:
    def graph() -> Any:
        return run()

    return torch.compile(graph, dynamic=False, fullgraph=True)


def _user_kernel(function: Callable, call: Call) -> Kernel:
    """One that does not take an op's optional arguments still serves the calls that leave them."""
    args, kwargs = torch_private.split_arguments(call.op, call.arguments)
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        needed = torch_private.without_defaults(call.op, call.arguments, lambda p: p.default)
        args, kwargs = torch_private.split_arguments(call.op, needed)
    return Kernel(functools.partial(function, *args, **kwargs))
