"""Where in a program a call comes from: its phase, and its module."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shapelog import torch_private


class OptimizerWatch:
    """Knows whether an optimizer's `step` is running, apart from the closure that it calls."""

    def __init__(self) -> None:
        self.step_frame: FrameType | None = None
        self._hooks: list[Any] = []

    def start(self) -> None:
        self._hooks = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.step_frame = None

    def in_step(self) -> bool:
        # A step that raises never reaches its post hook, so look for its frame.
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.step_frame:
            frame = frame.f_back
        self.step_frame = frame
        return frame is not None

    def _before_step(self, optimizer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or self.in_step():  # optimizers can wrap each other
            return None
        self.step_frame = sys._getframe(1)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._outside_step(kwargs["closure"])}
        if len(args) == 2 and type(args[1]) is type(lambda: None):
            return (args[0], self._outside_step(args[1])), kwargs
        return None

    def _after_step(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self.step_frame is sys._getframe(1):
            self.step_frame = None

    def _outside_step(self, closure: Callable) -> Callable:
        def run(*args: Any, **kwargs: Any) -> Any:
            frame, self.step_frame = self.step_frame, None
            try:
                return closure(*args, **kwargs)
            finally:
                self.step_frame = frame

        return run


class ModulePaths:
    """Finds the running module on the Python stack: no hooks, so autograd's graph is untouched."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[weakref.ref, dict[int, str]]] = {}

    def current(self) -> str | None:
        running = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code is torch_private.MODULE_CALL:
                running.append(frame.f_locals["self"])
            frame = frame.f_back
        if not running:
            return None
        names = self._names_under(running[-1])
        return next(names[id(module)] for module in running if id(module) in names)

    def _names_under(self, root: torch.nn.Module) -> dict[int, str]:
        known = self._names.get(id(root))
        if known is None or known[0]() is not root:
            names = {id(m): name for name, m in root.named_modules(prefix=type(root).__name__)}
            known = self._names[id(root)] = weakref.ref(root), names
        return known[1]
