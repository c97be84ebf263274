"""Showing Inductor's launches to the dispatch modes, and hiding its compiling from them."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from shapelog._torch import inductor, internals
from shapelog._torch.modes import dispatch_modes
from shapelog._util.trees import leaves
from shapelog.capture.compiled.costs import launch_costs
from shapelog.capture.triton_launches.watch import Launch, announce
from shapelog.core.ops.inductor import launch_of
from shapelog.core.run import Compilation


class CompilerWatch:
    """There is one for the process. It is at work for as long as anybody is watching."""

    def __init__(self) -> None:
        self._watchers = self._depth = 0
        self.hooks = inductor.Hooks()
        self.while_compiling: list[Callable[[], AbstractContextManager]] = []
        self._begin()

    def _begin(self) -> None:
        self._seconds, self._recompiles, self._earlier_breaks = 0.0, 0, inductor.graph_breaks()
        self._has_used_inductor = False
        self.misfit: str | None = None  # why this torch's kernels cannot be followed

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if not self._watchers:
            self._begin()
            self.hooks = inductor.Hooks()
            self.hooks.around_compiling(self._compiling)
            self.hooks.around_launches(self._launch)
            self.hooks.instead_of_cuda_graphs(_in_graph)
            self.hooks.on_misfit(functools.partial(setattr, self, "misfit"))
        self._watchers += 1
        try:
            yield
        finally:
            self._watchers -= 1
            if not self._watchers:
                self.hooks.close()

    def compilation(self) -> Compilation | None:
        """None if none of Inductor's code has run."""
        if not self._has_used_inductor:
            return None
        breaks = max(inductor.graph_breaks() - self._earlier_breaks, 0)
        return Compilation(round(self._seconds, 2), breaks, self._recompiles)

    @contextlib.contextmanager
    def _compiling(self, is_again: bool) -> Iterator[None]:
        self._recompiles += is_again
        self._depth += 1
        start = time.monotonic()
        try:
            with internals.without_modes(), contextlib.ExitStack() as stack:
                for context in self.while_compiling if self._depth == 1 else ():
                    stack.enter_context(context())
                yield
        finally:
            self._depth -= 1
            self._seconds += 0 if self._depth else time.monotonic() - start

    def _launch(self, call: inductor.KernelCall, proceed: Callable[[], Any]) -> Any:
        self._has_used_inductor = True
        values = list(call.arguments.values())
        sizes = [value for value in values if type(value) is int]
        op, arguments = launch_of(call.name, leaves(Tensor, values), sizes, internals.fusable_ops())
        written = leaves(Tensor, [call.arguments[name] for name in call.written])
        costs = functools.partial(launch_costs, call)
        return announce(lambda: Launch(op, arguments, written, costs), proceed)


@contextlib.contextmanager
def _in_graph() -> Iterator[None]:
    recorders: list[Any] = [mode for mode in dispatch_modes() if hasattr(mode, "in_graph")]
    for recorder in recorders:
        recorder.in_graph += 1
    try:
        yield
    finally:
        for recorder in recorders:
            recorder.in_graph -= 1


COMPILER = CompilerWatch()
