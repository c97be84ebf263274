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
from shapelog.signature import PHASES, Signature
from shapelog.store.run import Entry, main_device
from shapelog.torch_private import graph_task_id, in_fake_mode

_COUNT_IT = object()


@dataclass(slots=True)
class _Seen:
    signature: Signature
    phase: str
    module: str | None
    count: int = 0


@dataclass(slots=True)
class _OpLog:
    op: Any  # held so that its `id` stays its own
    call: Callable
    wanted: bool
    special: bool  # whether every call needs `_pass_on`
    by_phase: dict[str, dict[tuple, _Seen]]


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
        log = self._ops.get(id(op)) or self._meet(op)
        if types or log.special:
            result = self._pass_on(log, types, args, kwargs or {})
            if result is not _COUNT_IT:
                return result

        if graph_task_id() != -1:
            phase = "backward"
        else:
            phase = "forward" if self._optimizer.step_frame is None else "optimizer"
        values = (*args, *kwargs, *kwargs.values()) if kwargs else args
        key = argument_keys(values, phase == "optimizer", {})
        seen = log.by_phase[phase].get(key)
        if seen is not None:
            result = log.call(*args, **kwargs) if kwargs else log.call(*args)
        elif self._is_hypothetical():
            return op(*args, **kwargs or {})
        elif phase == "optimizer" and not self._optimizer.in_step():  # the step must have raised
            return Recorder.__torch_dispatch__(self, op, types, args, kwargs)
        else:
            result, seen = self._first_call(op, args, kwargs or {}, phase)
            log.by_phase[phase][key] = seen
        seen.count += 1
        self.latest = seen
        return result

    def _is_hypothetical(self) -> bool:
        """Libraries run fake tensors to work out shapes, as DTensor does; no kernel sees them."""
        return not self._records_fakes and in_fake_mode()

    def _pass_on(self, log: _OpLog, types: tuple, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of a call that is not to be counted as it stands, or `_COUNT_IT`."""
        op = log.op
        if self._is_hypothetical():
            return op(*args, **kwargs)
        is_overload = isinstance(op, torch_private.OpOverload)
        if is_overload and any(map(torch_private.handles_dispatch, types)) and not in_fake_mode():
            return NotImplemented  # the subclass goes first, and we see the calls that it makes
        if is_overload and (kernel := torch_private.composite_kernel(op, args)):
            return self.run_inside(op, kernel, args, kwargs)
        return _COUNT_IT if log.wanted else op(*args, **kwargs)

    def _meet(self, op: Any) -> _OpLog:
        name = op_name(op)
        is_work = not name.startswith(("profiler.", "prim."))
        self.calls_seen |= is_work
        wanted = is_work and (self._wanted is None or self._wanted(name))
        plain = wanted and torch_private.is_plain_tensor_op(op)
        call = torch_private.direct_call(op) if plain else op
        log = self._ops[id(op)] = _OpLog(op, call, wanted, not plain, {p: {} for p in PHASES})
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
