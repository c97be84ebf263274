"""The dispatch mode that counts signatures."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from shapelog import torch_private
from shapelog.ops import family_of
from shapelog.record.describe import describe_inputs, describe_outputs, op_name
from shapelog.record.keys import argument_keys
from shapelog.record.origin import ModulePaths, OptimizerWatch
from shapelog.record.summary import Peek, readable, summarise
from shapelog.signature import Signature
from shapelog.store.run import Entry, main_device
from shapelog.torch_private import in_backward, in_fake_mode


@dataclass(slots=True)
class _Seen:
    signature: Signature
    phase: str
    module: str | None
    count: int = 0


@dataclass(slots=True)
class _OpLog:
    op: Any  # held so that its `id` stays its own
    wanted: bool
    composite: bool
    by_key: dict[tuple, _Seen]


class Recorder(torch_private.Mode):
    """Counts each call by phase and signature.

    `wanted` chooses ops by name. `peek` gives the values to summarise; without it none are read.
    """

    def __init__(
        self, wanted: Callable[[str], bool] | None = None, peek: Peek | None = readable
    ) -> None:
        super().__init__()
        self._wanted = wanted
        self._summarise = peek and functools.partial(summarise, peek=peek)
        self._ops: dict[int, _OpLog] = {}
        self._seen: dict[tuple[Signature, str], _Seen] = {}
        self._optimizer = OptimizerWatch()
        self._modules = ModulePaths()
        self._records_fakes = False
        self.latest: _Seen | None = None
        self.calls_seen = False  # whether anything ran at all, wanted or not

    def entries(self) -> list[Entry]:
        return [Entry(s.signature, s.phase, s.count, s.module) for s in self._seen.values()]

    @property
    def logs(self) -> dict[str, Counter[Signature]]:
        """The calls of each op so far, summed over phases."""
        logs: dict[str, Counter[Signature]] = {}
        entries = self.entries()
        on_gpu = main_device(entries) == "cuda"
        for entry in entries:
            signature = entry.signature
            if on_gpu and signature.device == "cpu":
                signature = replace(signature, host_side=True)
            logs.setdefault(signature.op, Counter())[signature] += entry.count
        return logs

    def __enter__(self) -> Self:
        self._records_fakes = in_fake_mode()
        self._optimizer.start()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._optimizer.stop()

    def __torch_dispatch__(
        self, op: Any, types: tuple, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        log = self._ops.get(id(op)) or self._meet(op)
        if in_fake_mode():
            # Libraries run fake tensors to work out shapes, as DTensor does; no kernel sees them.
            if not self._records_fakes:
                return op(*args, **kwargs)
        elif types and isinstance(op, torch_private.OpOverload):  # noqa: SIM102
            if any(map(torch_private.handles_dispatch, types)):
                return NotImplemented  # the subclass goes first, and we see the calls that it makes
        if log.composite and (kernel := torch_private.composite_kernel(op, args)):
            return self.run_inside(op, kernel, args, kwargs)
        if not log.wanted:
            return op(*args, **kwargs)

        if in_backward():
            phase = "backward"
        elif self._optimizer.step_frame is not None and self._optimizer.in_step():
            phase = "optimizer"
        else:
            phase = "forward"
        any_floats = phase == "optimizer"
        tensors: list[int] = []
        key: tuple = (phase, argument_keys(args, tensors, any_floats))
        if kwargs:
            key += (*kwargs, argument_keys(kwargs.values(), tensors, any_floats))
        if len(tensors) > 1 and len(set(tensors)) < len(tensors):
            key += tuple(map(tensors.index, tensors))

        seen = log.by_key.get(key)
        if seen is None:
            result, seen = self._first_call(op, args, kwargs, phase)
            log.by_key[key] = seen
        else:
            result = op(*args, **kwargs)
        seen.count += 1
        self.latest = seen
        return result

    def _meet(self, op: Any) -> _OpLog:
        name = op_name(op)
        is_work = not name.startswith(("profiler.", "prim."))
        self.calls_seen |= is_work
        wanted = is_work and (self._wanted is None or self._wanted(name))
        composite = isinstance(op, torch_private.OpOverload) and torch_private.has_kernel(
            op, "CompositeImplicitAutograd"
        )
        log = self._ops[id(op)] = _OpLog(op, wanted, composite, {})
        return log

    def _first_call(
        self, op: Any, args: tuple, kwargs: dict[str, Any], phase: str
    ) -> tuple[Any, _Seen]:
        name = op_name(op)
        reads_values = family_of(name) != "view" and not self._records_fakes
        # Inputs come first, because an in-place op may change their layout.
        with torch_private.without_modes():
            inputs = describe_inputs(op, args, kwargs, self._summarise if reads_values else None)
        result = op(*args, **kwargs)
        signature = Signature(name, inputs, describe_outputs(result), phase == "optimizer")
        module = self._modules.current() if phase == "forward" else None
        return result, self._seen.setdefault((signature, phase), _Seen(signature, phase, module))


torch_private.hide_from_compiler(Recorder.__torch_dispatch__)
