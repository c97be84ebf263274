"""Finding the regions that are calls of the modules of some classes."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch

from shapelog._torch import internals
from shapelog.capture.recorder.summary import Peek
from shapelog.capture.regions.counting import RegionCounter
from shapelog.capture.regions.trace import ModuleTrace
from shapelog.core.run import Place


class ModuleFinder(threading.local):
    """A region is a module's `forward`, without the hooks around it."""

    def __init__(
        self,
        classes: Sequence[str],
        counter: RegionCounter,
        peek: Peek | None,
        place_now: Callable[[], Place],
    ) -> None:
        """`classes` are names or globs."""
        self._classes, self._counter, self._peek, self._place = classes, counter, peek, place_now
        self._summaries: dict[tuple, Any] = {}
        self._name_of: Any = functools.cache(self._matching_name)
        self.traces: list[ModuleTrace] = []  # of the modules that this thread is inside

    def _matching_name(self, kind: type) -> str | None:
        """FSDP and others give a module a new subclass of its own class."""
        names = (base.__name__ for base in kind.__mro__)
        return next((n for n in names if any(fnmatchcase(n, c) for c in self._classes)), None)

    @contextmanager
    def watching(self, is_recording: Callable[[], bool]) -> Iterator[None]:
        def call(proceed: Callable, module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not (name := self._name_of(type(module))):
                return proceed(module, *args, **kwargs)
            if not is_recording() or internals.in_fake_mode():
                return proceed(module, *args, **kwargs)
            own = vars(module).get("forward")
            vars(module)["forward"] = functools.partial(self._forward, name, module, module.forward)
            try:
                return proceed(module, *args, **kwargs)
            finally:
                vars(module).pop("forward", None)
                vars(module).update({"forward": own} if own else {})

        with internals.around_module_calls(call):
            yield

    def _forward(
        self, name: str, module: Any, forward: Callable, /, *args: Any, **kwargs: Any
    ) -> Any:
        with internals.without_modes():
            trace = ModuleTrace(f"region.{name}", module, args, kwargs, self._peek, self._summaries)
        self.traces.append(trace)
        try:
            result = forward(*args, **kwargs)
        finally:
            self.traces.pop()
        with internals.without_modes():
            signature = trace.signature(result)
        if signature is not None:
            assert signature.region is not None
            nodes = trace.nodes() if signature.region.requires_grad else ()
            additions = trace.accumulations()
            self._counter.count(signature, lambda: trace.members, self._place(), nodes, additions)
        return result
