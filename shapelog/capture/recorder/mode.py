"""The dispatch mode that counts signatures."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from threading import RLock, get_ident
from typing import Any, Self

from shapelog._torch import higher_order, internals
from shapelog._torch.internals import fp32_precision, graph_task_id, in_fake_mode
from shapelog.capture.patterns.finder import PatternFinder
from shapelog.capture.recorder import tf32
from shapelog.capture.recorder.describe import (
    describe_inputs,
    describe_launch,
    describe_outputs,
    op_name,
)
from shapelog.capture.recorder.keys import argument_keys
from shapelog.capture.recorder.origin import ModulePaths, OptimizerWatch
from shapelog.capture.recorder.structure import find_mask, mask_argument
from shapelog.capture.recorder.summary import Peek, readable
from shapelog.capture.triton_launches import Launch, watching_launches
from shapelog.core.ops import family_of, user_costs_json
from shapelog.core.run import Entry, main_device
from shapelog.core.signature import PHASES, Mask, Signature
from shapelog.core.signature.logs import Logs

_COUNT_IT = object()


@dataclass(slots=True, eq=False)
class Row:
    """One signature in one phase, under one setting of TF32."""

    signature: Signature  # without outputs, until a call has returned
    phase: str
    module: str | None
    calls: Any  # two integers: how many have started, and how many of those have returned
    has_outputs: bool = False
    is_logged: bool = True  # if not, it is only followed for the patterns that it is part of
    tf32: bool | None = None
    costs: str | None = None  # of a Triton launch, as its kernel's source gives them

    def entry(self, calls_per_step: Mapping["Row", float] | None = None) -> Entry:
        costs = (user_costs_json(self.signature) or self.costs) if self.has_outputs else None
        return Entry(
            self.signature,
            self.phase,
            self.calls[1],
            self.module,
            user_costs=costs,
            tf32=self.tf32,
            count_per_step=None if calls_per_step is None else calls_per_step.get(self, 0.0),
        )


@dataclass(slots=True)
class _OpLog:
    op: Any  # held so that its `id` stays its own
    call: Callable
    wanted: bool
    followed: bool  # whether it gets rows: it is wanted, or patterns are being looked for
    special: bool  # whether every call needs `_pass_on`
    has_mask: bool  # whether every call's mask is read, since calls that differ in it get own rows
    tf32_setting: str | None  # the one that is read at every call, for the same reason
    by_phase: dict[str, dict[tuple, Row]]


class Recorder(internals.Mode):
    """Counts each call by phase and signature.

    `wanted` chooses ops by name. `peek` gives the values to summarise; without it none are read.
    With `fused`, patterns get rows too, whichever ops are wanted.
    """

    def __init__(
        self,
        wanted: Callable[[str], bool] | None = None,
        peek: Peek | None = readable,
        fused: bool = False,
    ) -> None:
        super().__init__()
        self._wanted = wanted
        self._peek = peek
        self._ops: dict[int, _OpLog] = {}
        self.rows: dict[tuple[Signature, str, bool | None], Row] = {}
        self.optimizer = OptimizerWatch()
        self._modules = ModulePaths()
        self._adding = RLock()
        self._records_fakes = False
        self._entered = ExitStack()
        self._launches: dict[tuple, Row] = {}
        self._finder = PatternFinder(self) if fused else None
        self.latest: Row | None = None
        self.after_call: Callable[[Row], None] | None = None  # runs on the call's own thread
        self.calls_seen = False  # whether anything ran at all, wanted or not

    def count_regions(self) -> None:
        """Patterns are counted some calls after they end, or when this is called."""
        if self._finder is not None:
            self._finder.match_waiting()

    def tally(self) -> dict[Row, int]:
        """Each row's calls so far."""
        self.count_regions()
        return {row: row.calls[1] for row in list(self.rows.values())}

    def entries(self, calls_per_step: Mapping[Row, float] | None = None) -> list[Entry]:
        self.count_regions()
        rows = [row for row in list(self.rows.values()) if row.calls[1]]
        entries = [row.entry(calls_per_step) for row in rows]
        if main_device(entries) == "cuda":  # libraries build models on `meta`, which is no work
            return [entry for entry in entries if not entry.signature.is_meta]
        return entries

    @property
    def logs(self) -> dict[str, Counter[Signature]]:
        """The calls of each op so far, summed over phases."""
        logs = Logs()
        entries = self.entries()
        on_gpu = main_device(entries) == "cuda"
        for entry in entries:
            signature = entry.signature
            if on_gpu and signature.device == "cpu":
                signature = replace(signature, host_side=True)
            logs.add(signature, entry.count)
        return logs

    def __enter__(self) -> Self:
        self._records_fakes = in_fake_mode()
        if self._records_fakes:  # their sizes may be symbols
            self._finder = None
        self.optimizer.start()
        self._entered.enter_context(watching_launches())
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._entered.close()
        self.optimizer.stop()
        if self._finder is not None:
            self._finder.close()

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
        elif self.optimizer.steps and get_ident() in self.optimizer.steps:
            phase = "optimizer"
        else:
            phase = "forward"
        values = (*args, *kwargs, *kwargs.values()) if kwargs else args
        key = argument_keys(values, phase == "optimizer", {})
        if log.has_mask and (mask := self._mask(op, args, kwargs or {})):
            key += (str(mask),)
        if log.tf32_setting:
            key += (fp32_precision("cuda", log.tf32_setting),)
        row = log.by_phase[phase].get(key)
        if row is None:
            if self._is_hypothetical():
                return op(*args, **kwargs or {})
            if phase == "optimizer" and not self.optimizer.in_step():  # the step must have raised
                return Recorder.__torch_dispatch__(self, op, types, args, kwargs)
            row = log.by_phase[phase][key] = self._find_row(log, args, kwargs or {}, phase)
        calls = row.calls
        calls[0] += 1
        try:
            result = log.call(*args, **kwargs) if kwargs else log.call(*args)
        except BaseException as error:
            calls[0] -= 1
            if row.is_logged:
                self.call_raised(error, row, op, args, kwargs or {})
            raise
        if not row.has_outputs:
            row.signature = replace(row.signature, outputs=describe_outputs(result))
            row.has_outputs = True
            if row.is_logged:
                self.row_changed(row)
        calls[1] += 1
        self.latest = row
        if self.after_call is not None:
            self.after_call(row)
        if self._finder is not None:
            self._finder.note(op, args, kwargs or {}, result, row)
        return result

    def triton_launch(self, launch: Launch, proceed: Callable[[], Any]) -> Any:
        """Counts it as a call of the op `triton.KERNEL_NAME`."""
        self.calls_seen = True
        if self._finder is not None:
            self._finder.overwritten(launch.written)
        if self._wanted is not None and not self._wanted(launch.op):
            return proceed()
        phase = "optimizer" if self.optimizer.steps and self.optimizer.in_step() else "forward"
        phase = "backward" if graph_task_id() != -1 else phase
        any_floats = phase == "optimizer"
        key = Signature(launch.op, describe_launch(launch, None), (), any_floats).id, phase
        if key not in self._launches:
            signature = Signature(launch.op, describe_launch(launch, self._peek), (), any_floats)
            module = self._modules.current() if phase == "forward" else None
            self._launches[key] = self.row_for(signature, phase, module)
            self._launches[key].costs = launch.costs
        row = self._launches[key]
        row.calls[0] += 1
        try:
            result = proceed()
        except BaseException:
            row.calls[0] -= 1
            raise
        if not row.has_outputs:  # a launch returns none
            row.has_outputs = True
            self.row_changed(row)
        row.calls[1] += 1
        if self.after_call is not None:
            self.after_call(row)
        return result

    def new_counters(self) -> Any:
        """Where a new row's two counts are kept."""
        return [0, 0]

    def row_changed(self, row: Row) -> None:
        """Called when a row is new, and again when its outputs are known."""

    def call_raised(
        self, error: BaseException, row: Row, op: Any, args: tuple, kwargs: dict[str, Any]
    ) -> None:
        """Called when a call raises. It is not counted."""

    def _is_hypothetical(self) -> bool:
        """Libraries run fake tensors to work out shapes, as DTensor does; no kernel sees them."""
        return not self._records_fakes and in_fake_mode()

    def _pass_on(self, log: _OpLog, types: tuple, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of a call that is not to be counted as it stands, or `_COUNT_IT`."""
        op = log.op
        if self._is_hypothetical():
            return op(*args, **kwargs)
        is_overload = isinstance(op, internals.OpOverload)
        if is_overload and any(map(internals.handles_dispatch, types)) and not in_fake_mode():
            return NotImplemented  # the subclass goes first, and we see the calls that it makes
        if is_overload and (kernel := internals.composite_kernel(op, args)):
            return self.run_inside(op, kernel, args, kwargs)
        if isinstance(op, internals.HigherOrderOperator) and higher_order.only_wraps(op):
            return self.run_inside(op, higher_order.eager_kernel(op), args, kwargs)
        return _COUNT_IT if log.followed else op(*args, **kwargs)

    def _meet(self, op: Any) -> _OpLog:
        name = op_name(op)
        is_work = not name.startswith(("profiler.", "prim."))
        self.calls_seen |= is_work
        wanted = is_work and (self._wanted is None or self._wanted(name))
        followed = wanted or (is_work and self._finder is not None)
        plain = followed and internals.is_plain_tensor_op(op)
        call = internals.direct_call(op) if plain else op
        has_mask = mask_argument(op) is not None
        by_phase: dict[str, dict[tuple, Row]] = {phase: {} for phase in PHASES}
        setting = tf32.setting_of(name)
        log = _OpLog(op, call, wanted, followed, not plain, has_mask, setting, by_phase)
        self._ops[id(op)] = log
        return log

    def _mask(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Mask | None:
        if self._peek is None or in_fake_mode():
            return None
        return find_mask(op, args, kwargs, self._peek)

    def describe_call(self, op: Any, args: tuple, kwargs: dict[str, Any], phase: str) -> Signature:
        """Before it runs, because an in-place op may change its inputs' layout."""
        name = op_name(op)
        reads_values = family_of(name) != "view" and not self._records_fakes
        with internals.without_modes():
            inputs = describe_inputs(op, args, kwargs, self._peek if reads_values else None)
        return Signature(name, inputs, (), phase == "optimizer")

    def _find_row(self, log: _OpLog, args: tuple, kwargs: dict[str, Any], phase: str) -> Row:
        signature = self.describe_call(log.op, args, kwargs, phase)
        module = self._modules.current() if phase == "forward" else None
        if not log.wanted:
            return Row(signature, phase, module, [0, 0], is_logged=False)
        return self.row_for(signature, phase, module)

    def row_for(self, signature: Signature, phase: str, module: str | None) -> Row:
        allowed = tf32.is_allowed(signature)
        key = signature, phase, allowed
        with self._adding:
            if key not in self.rows:
                self.rows[key] = Row(signature, phase, module, self.new_counters(), tf32=allowed)
                self.row_changed(self.rows[key])
        return self.rows[key]


internals.hide_from_compiler(Recorder.__torch_dispatch__)
