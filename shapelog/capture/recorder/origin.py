"""What a thread is in the middle of: an optimizer's step, or some modules."""

import sys
from collections.abc import Callable, Hashable, Iterator
from threading import get_ident
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shapelog._torch import internals


class OptimizerWatch:
    """Knows in which threads an optimizer's `step` is running, apart from its closure."""

    def __init__(self) -> None:
        self.steps: dict[int, FrameType] = {}  # by thread
        # Is given the optimizer's key, and the backward pass in whose hook it ran, or -1.
        self.after_step: Callable[[Hashable, int], None] | None = None
        self.around_step: Callable[[Any], None] | None = None  # before it, and again after it
        self._hooks: list[Any] = []

    def start(self) -> None:
        self._hooks = [
            register_optimizer_step_pre_hook(internals.never_compiled(self._before_step)),
            register_optimizer_step_post_hook(internals.never_compiled(self._after_step)),
        ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.steps.clear()

    def in_step(self) -> bool:
        # A step that raises never reaches its post hook, so look for its frame.
        step = self.steps.get(get_ident())
        if any(frame is step for frame in _stack()):
            return True
        self.steps.pop(get_ident(), None)
        return False

    def _before_step(self, optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.in_step():  # optimizers can wrap each other
            return None
        self.steps[get_ident()] = _step_frame()
        if self.around_step is not None:
            self.around_step(optimizer)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._outside_step(kwargs["closure"])}
        if len(args) == 2 and isinstance(args[1], FunctionType):
            return (args[0], self._outside_step(args[1])), kwargs
        return None

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self.steps.get(get_ident()) is _step_frame():
            del self.steps[get_ident()]
            if self.around_step is not None:
                self.around_step(optimizer)
            if self.after_step is not None:
                self.after_step(optimizer_key(optimizer), internals.graph_task_id())

    def _outside_step(self, closure: Callable) -> Callable:
        def run(*args: Any, **kwargs: Any) -> Any:
            step = self.steps.pop(get_ident(), None)
            try:
                return closure(*args, **kwargs)
            finally:
                if step is not None:
                    self.steps[get_ident()] = step

        return run


def optimizer_key(optimizer: torch.optim.Optimizer) -> Hashable:
    """Goes by what it updates, so that one which is made anew in each step stays the same."""
    groups = getattr(optimizer, "param_groups", ())
    first = next((parameter for group in groups for parameter in group["params"]), None)
    return id(type(optimizer)), id(first)


def _step_frame() -> FrameType:
    """That of the function which calls an optimizer's hooks."""
    return next(f for f in _stack() if f.f_globals.get("__name__") == "torch.optim.optimizer")


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def running_modules() -> list[torch.nn.Module]:
    """Those that this thread is inside, the innermost first."""
    return [f.f_locals["self"] for f in _stack() if f.f_code is internals.MODULE_CALL]
