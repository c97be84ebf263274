"""Binding an implementation to a call's arguments: a small class for each kind."""

import abc
import contextlib
import functools
import inspect
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from shapelog._torch import internals
from shapelog._torch.error_wordings import lacks_derivative
from shapelog._util.errors import ShapeLogError, first_line, unknown
from shapelog.bench.replay.impls import Impl
from shapelog.bench.replay.outcomes import Refused
from shapelog.bench.replay.worker import extensions
from shapelog.bench.replay.worker.attention import Attention
from shapelog.core.ops import family_of
from shapelog.core.signature import Signature
from shapelog.process.workers.imports import import_user_module
from shapelog.rebuild.bound import Call
from shapelog.rebuild.devices import lacks_kernel
from shapelog.rebuild.passes import Passes
from shapelog.rebuild.region_op import RegionOp, on_intermediates
from shapelog.rebuild.triton_op import TritonOp

_UNEXPECTED_KEYWORD = re.compile(r"unexpected keyword argument '(\w+)'")


@dataclass(frozen=True)
class Kernel:
    """An implementation that is bound to one call's arguments."""

    run: Callable[[], Any]
    context: Callable[[], Any] = contextlib.nullcontext  # around each block of calls, untimed
    label: str | None = None  # how it differs from what was asked for
    with_forward: bool = False  # whether it serves a backward call by making both passes
    passes: Passes | None = None  # if it goes through autograd

    @classmethod
    def of(cls, passes: Passes, context: Callable[[], Any] = contextlib.nullcontext) -> "Kernel":
        return cls(passes.run, context, with_forward=passes.gradient is not None, passes=passes)


class Implementation(abc.ABC):
    """Making one imports or builds its code."""

    def __init__(self, impl: Impl) -> None:
        self.target = impl.target
        self.files_read: list[str] = []  # beyond Python's modules
        # Whether it is compared with an attention function, whose backward call has both passes.
        self.matches_attention = False
        self.in_training = False  # whether a model made the current call as it trained
        self.overwrites = False  # whether it may destroy some inputs
        self.takes_out = True  # whether it can be given a tensor to write its result to

    def bind(self, call: Call, device: str) -> Kernel:
        """Raises `Refused` if it cannot serve this call."""
        kernel = self._bind(call, device)
        if kernel.with_forward or not (self.matches_attention and "backward" in str(call.op)):
            return kernel
        try:
            forward = Attention(call).logged_forward(device)
        except Refused:  # as the attention function is
            return kernel

        def both_passes() -> Any:
            forward()
            return kernel.run()

        return replace(kernel, run=both_passes, with_forward=True)

    @abc.abstractmethod
    def _bind(self, call: Call, device: str) -> Kernel: ...

    def choose(self, signature: Signature, problem: str) -> None:  # noqa: B027
        """Before each call is bound. `problem` names the logged one, which may be larger."""

    def obstacle(self) -> str | None:
        """Why it cannot serve the chosen call, if that is plain without any tensor."""
        return None

    def forget(self) -> None:  # noqa: B027
        """Drop what it kept for the previous signature."""

    def refusal(self, error: Exception) -> str | None:
        """Why the call is skipped, if this error from it is no failure."""
        return None


class RecordedOp(Implementation):
    """`aten`: the call as the model made it."""

    def _bind(self, call: Call, device: str) -> Kernel:
        if needs_translation(call.op, device):
            label = f"through scaled_dot_product_attention on {device}"
            return Kernel(Attention(call).translated(), label=label)
        if isinstance(call.op, RegionOp):
            return Kernel.of(call.op.passes(call.op.forward, call.arguments))
        args, kwargs = internals.split_arguments(call.op, call.arguments)
        run = functools.partial(call.op, *args, **kwargs)
        if isinstance(call.op, TritonOp) and call.op.is_interpreted:
            return Kernel(run, label="under Triton's interpreter")
        return Kernel(run)

    def refusal(self, error: Exception) -> str | None:
        if lacks_derivative(error):  # the model had an `autograd.Function` around it
            return f"its backward pass cannot be rebuilt: {first_line(error, 120)}"
        return None


class CompiledOp(RecordedOp):
    """`compile`: the same, under `torch.compile`."""

    def __init__(self, impl: Impl) -> None:
        super().__init__(impl)
        self.forget()  # imports the compiler, outside the budget

    def _bind(self, call: Call, device: str) -> Kernel:
        if needs_translation(call.op, device) and Attention(call).is_backward:
            raise Refused(f"{call.op} has no {device} kernel to compile")
        if isinstance(call.op, TritonOp):
            raise Refused("a Triton kernel is compiled already")
        if isinstance(call.op, RegionOp):
            compiled = torch.compile(call.op.forward, dynamic=False, fullgraph=True)
            return Kernel.of(call.op.passes(compiled, call.arguments))
        eager = super()._bind(call, device)
        run = eager.run

        def graph() -> Any:
            return run()

        return Kernel(torch.compile(graph, dynamic=False, fullgraph=True), label=eager.label)

    def forget(self) -> None:
        torch.compiler.reset()

    def refusal(self, error: Exception) -> str | None:
        if isinstance(error, RuntimeError) and internals.is_graph_break(error):
            return f"it does not compile: {first_line(error, 120)}"
        return None


class AttentionBackend(Implementation):
    """`sdpa:BACKEND`: one of torch's attention kernels."""

    def _bind(self, call: Call, device: str) -> Kernel:
        attention = Attention(call, self.in_training)
        return Kernel.of(attention.passes(), attention.on_backend(self.target))


class UserFunction(Implementation):
    """One that does not take an optional argument serves the calls that leave it alone."""

    def __init__(self, impl: Impl) -> None:
        super().__init__(impl)
        self.function = user_function(impl.target)
        self._keywords: set[str] = set()  # that the latest call sets
        self.takes_out = _may_take(self.function, "out")

    def _bind(self, call: Call, device: str) -> Kernel:
        if isinstance(call.op, RegionOp):
            self._keywords = set(call.op.keywords)
            function = on_intermediates(self.function) if self.overwrites else self.function
            return Kernel.of(call.op.passes(function, call.arguments))
        args, kwargs = internals.split_arguments(call.op, call.arguments)
        if not _accepts(self.function, *args, **kwargs):
            args, kwargs = internals.split_arguments(call.op, _without_defaults(call))
            given = internals.parameters(call.op)[: len(args)]
            taken = [n for n in range(len(args) + 1) if _accepts(self.function, *args[:n])]
            left_out = given[max(taken, default=len(args)) :]
            if left_out and not any(parameter.required for parameter in left_out):
                raise Refused(_lacks(left_out[-1].name))
        optional = {p.name for p in internals.parameters(call.op) if not p.required}
        self._keywords = optional & set(kwargs)
        return Kernel(functools.partial(self.function, *args, **kwargs))

    def refusal(self, error: Exception) -> str | None:
        """Only the call shows what a built-in takes, or a wrapper that passes its keywords on."""
        if not isinstance(error, TypeError) or not self._keywords:
            return None
        if "takes no keyword arguments" in str(error):
            return _lacks(min(self._keywords))
        match = _UNEXPECTED_KEYWORD.search(str(error))
        return _lacks(match[1]) if match and match[1] in self._keywords else None


class UserAttention(UserFunction):
    """A function that is called as `scaled_dot_product_attention` is."""

    def _bind(self, call: Call, device: str) -> Kernel:
        attention = Attention(call, self.in_training)
        self._keywords = {name for name in attention.options if not attention.is_default(name)}
        options = attention.options
        if not _accepts(self.function, "query", "key", "value", **options):
            wanted = self._keywords | _parameter_names(self.function)
            options = {name: value for name, value in options.items() if name in wanted}
        return Kernel.of(attention.passes(functools.partial(self.function, **options)))


class ExtensionFunction(Implementation):
    """A C++ function has no names or defaults, so it takes the op's first arguments in order."""

    def __init__(self, impl: Impl) -> None:
        super().__init__(impl)
        self.source, name = impl.target
        self.extension = extensions.load(self.source, name)
        self.files_read = self.extension.files

    def _bind(self, call: Call, device: str) -> Kernel:
        if self.source.suffix == ".cu" and device != "cuda":
            raise Refused(f"{self.source.name} was built, and needs a GPU to run")
        if isinstance(call.op, RegionOp) and call.op.is_backward:
            raise Refused("autograd cannot differentiate a plain C++ function")
        parameters, arity = internals.parameters(call.op), self.extension.arity
        needed = _without_defaults(call)
        left_out = [p for p in parameters[arity:] if p.name in needed]
        if arity > len(parameters) or any(p.required for p in left_out):
            names = ", ".join(p.name for p in parameters)
            raise TypeError(f"its parameters number {arity}, and {call.op} passes ({names})")
        if left_out:
            raise Refused(_lacks(left_out[0].name))
        args = [call.arguments.get(p.name, p.default) for p in parameters[:arity]]
        return Kernel(functools.partial(self.extension.function, *args))


def _lacks(argument: str) -> str:
    return f"the call sets `{argument}`, which the function does not take"


def needs_translation(op: internals.Op, device: str) -> bool:
    """Whether this is another device's attention op."""
    return family_of(str(op)) == "sdpa" and lacks_kernel(op, device)


def user_function(target: str | bytes | Callable) -> Callable:
    if callable(target):
        return target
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


def _accepts(function: Callable, /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):  # a built-in may have no signature
        return False
    return True


def _may_take(function: Callable, keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # a built-in may have no signature
    return True


def _parameter_names(function: Callable) -> set[str]:
    try:
        return set(inspect.signature(function).parameters)
    except ValueError:
        return set()


def _without_defaults(call: Call) -> dict[str, Any]:
    return internals.without_defaults(call.op, call.arguments, lambda p: p.default)
