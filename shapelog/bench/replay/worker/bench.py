"""One signature's tensors, and each implementation bound to them."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from shapelog._torch.error_wordings import card_lacks_op, is_device_limit
from shapelog._util.errors import ShapeLogError, first_line
from shapelog.bench.correctness.outcome import Outcome
from shapelog.bench.correctness.patches import Patches
from shapelog.bench.interpreter.faults import BadAccess, LaunchFault
from shapelog.bench.interpreter.rehearsal import rehearse
from shapelog.bench.interpreter.session import Session
from shapelog.bench.replay.impls import Impl
from shapelog.bench.replay.outcomes import (
    FirstCall,
    Judgement,
    Launches,
    Reason,
    Refused,
    Scope,
    Started,
    Status,
    Wrong,
)
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.worker import environment, instructions, kernels
from shapelog.bench.replay.worker.case import Case
from shapelog.bench.replay.worker.cuda import CudaDevice
from shapelog.bench.replay.worker.registry import implement
from shapelog.bench.timers import (
    GPU_TIMERS,
    CannotTime,
    Gpu,
    Obstacle,
    Subject,
    Survey,
    Timer,
    Timing,
    WallTimer,
)
from shapelog.bench.timers.wall import warm_seconds
from shapelog.core.cards import find_card
from shapelog.core.run import is_simulated_process
from shapelog.core.signature import Signature
from shapelog.process.workers.imports import imported_files
from shapelog.rebuild.bound import Call
from shapelog.rebuild.call import op_of
from shapelog.rebuild.devices import is_out_of_memory, lacks_kernel
from shapelog.rebuild.out_forms import without_out
from shapelog.rebuild.reduce import Reduction, reductions
from shapelog.rebuild.resolve import CannotRebuild, resolve_dtype
from shapelog.rebuild.triton_op import InductorOp, TritonOp

_PROBE_SIZES = {"cpu": 192, "cuda": 2048}

Method = TypeVar("Method", bound=Callable[..., Any])


def _may_refuse(method: Method) -> Method:
    """Turns the errors that are nobody's fault into `Refused`."""

    @functools.wraps(method)
    def wrapper(self: "Bench", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except LaunchFault as fault:
            reason = self._with_choice(str(fault)) if isinstance(fault, BadAccess) else str(fault)
            refusal = fault.refusal(reason)
            refusal.launches = self._triton.launches
            raise refusal from fault
        except CannotRebuild as error:
            raise Refused(str(error)) from error
        except CannotTime as error:
            raise Refused(f"it {error}") from error
        except ShapeLogError as error:
            raise RuntimeError(str(error)) from error  # which fails this row, not the whole replay
        except Exception as error:
            if is_out_of_memory(error):
                device = self.settings.device
                raise Refused(f"it does not fit in the {device} device's memory") from error
            if card_lacks_op(error):
                raise Refused(f"this GPU cannot run it: {first_line(error, 160)}") from error
            raise

    return cast(Method, wrapper)


class Bench:
    """What a `Trial` drives. `index` names an implementation. Any method may raise `Refused`."""

    case: Case

    def __init__(self, impls: Sequence[Impl], settings: Settings) -> None:
        self.impls, self.settings = impls, settings
        self._implementations: dict[int, kernels.Implementation] = {}
        self._triton = Session(find_card(settings.on) if settings.on else None)
        self.lifetime = contextlib.ExitStack()
        if settings.device == "cpu":
            self.lifetime.enter_context(self._triton.installed())
        self._patches = Patches()  # before any kernel is imported
        self._import_faults: dict[int, str | None] = {}
        # Of the current call, by an implementation's position.
        self._subjects: dict[int, Subject] = {}
        self._surveys: dict[int, Survey] = {}
        self._timers: dict[int, Timer] = {}
        self._timer_names: dict[int, str] = {}

    def start(self, python: str | None) -> Started:
        """Load the implementations of this interpreter, and apply the settings."""
        files = []
        for index, impl in enumerate(self.impls):
            if impl.python == python:
                files += self._implementation(index).files_read
        environment.apply(self.settings)  # last, as importing a kernel may change torch's flags
        self._patches.accept_settings()
        return Started(environment.describe(self.settings), [*files, *imported_files()])

    def _implementation(self, index: int) -> kernels.Implementation:
        if index not in self._implementations:
            self._implementations[index] = implement(self.impls[index], self.impls)
            self._implementations[index].overwrites = bool(self.settings.overwrites)
            if self.impls[index].traits.is_users:
                self._import_faults[index] = self._patches.undo_import()
        return self._implementations[index]

    @functools.cached_property
    def gpu(self) -> Gpu:
        return Gpu(CudaDevice(), self.settings.cold)

    def _synchronize(self) -> None:
        if self.settings.device == "cuda":
            torch.cuda.synchronize()

    @_may_refuse
    def probe(self, dtype: str, trans_a: bool, trans_b: bool) -> float:
        """The FLOP/s of a small matmul."""
        size, seconds = _PROBE_SIZES[self.settings.device], []
        kind = resolve_dtype(dtype if dtype in ("bf16", "f16", "f64") else "f32")
        a, b = (torch.ones(size, size, dtype=kind, device=self.settings.device) for _ in range(2))
        for _ in range(3):
            start = time.perf_counter()
            try:
                torch.mm(a.T if trans_a else a, b.T if trans_b else b)
            except RuntimeError as error:  # each row that meets it too will show it
                raise Refused(first_line(error)) from error
            self._synchronize()
            seconds.append(time.perf_counter() - start)
        return 2 * size**3 / min(seconds)

    @_may_refuse
    def load(self, signature: Signature, inputs: Path | None, attempt: int, scope: Scope) -> None:
        """Builds the call. `inputs` holds another interpreter's tensors, to use for ours."""
        self._unload()
        self._aim_at(signature, scope)
        obstacles = [each.obstacle() for each in list(self._implementations.values())[1:]]
        if obstacles and all(obstacles):  # the baseline alone would tell nothing
            raise Refused(obstacles[0])
        signature = self._as_taken(signature)
        case = Case(signature, self.impls, self._implementation, self.settings, self._patches)
        op = op_of(signature)
        if isinstance(op, InductorOp):
            op()  # which refuses
        only_torch = not any(impl.traits.is_users for impl in self.impls)
        is_absent = lacks_kernel(op, case.device) and not kernels.needs_translation(op, case.device)
        if only_torch and is_absent and not isinstance(op, TritonOp):
            raise Refused(f"needs {signature.device}")
        case.build(attempt, inputs)
        self.case = case

    def _as_taken(self, signature: Signature) -> Signature:
        """Compiled code gives its GEMMs an `out`, which most kernels make for themselves."""
        takes_out = all(each.takes_out for each in self._implementations.values())
        return signature if takes_out else without_out(signature)

    def _aim_at(self, signature: Signature, scope: Scope) -> None:
        self._triton.aim_at(scope)
        for implementation in self._implementations.values():
            implementation.choose(signature, scope.problem)

    def _unload(self) -> None:
        """Frees the last call's memory before the next one's is taken."""
        if "case" in vars(self):
            self.case.close()
            del self.case
        for by_position in (self._subjects, self._surveys, self._timers, self._timer_names):
            by_position.clear()
        for implementation in self._implementations.values():
            implementation.forget()
        self._patches.undo()  # those of a kernel that then raised

    @_may_refuse
    def save_inputs(self, path: Path) -> None:
        self.case.save_values(path)

    @_may_refuse
    def load_inputs(self, path: Path) -> None:
        """Puts another interpreter's new values in the call's memory."""
        self.case.load_values(path)

    @_may_refuse
    def first_call(self, index: int, checking: bool) -> FirstCall:
        """With `checking`, its outputs are kept."""
        case, implementation = self.case, self._implementation(index)
        if fault := self._import_faults.get(index):
            raise Wrong(f"when it is imported, {fault}")
        try:
            case.arena.restore_written()
            implementation.in_training = case.signature.in_training
            self._triton.begin_call(tunes=not self._triton.scope.only_normal)
            kernel = case.kernel(index)
            start = time.perf_counter()
            if not checking:
                with kernel.context():
                    case.call(index, kernel)
            elif index == 0:
                case.checker.begin_next()
            else:
                case.outcomes[index] = case.observe(index)
            self._synchronize()
        except (RuntimeError, TypeError) as error:
            changed = case.device != case.signature.device or self.settings.dtype
            if changed and not self.impls[index].traits.is_users and is_device_limit(error):
                raise Refused(f"not on {case.device}: {first_line(error, 120)}") from error
            if reason := implementation.refusal(error):
                raise Refused(reason) from error
            raise
        self._refuse_patches(index)
        seconds = case.first_seconds[index]
        added = time.perf_counter() - start - seconds if checking else 0.0
        has_own_backward, launches = False, self._triton.launches
        if kernel.passes and self.impls[index].traits.is_users and self._triton.scope.is_timed:
            has_own_backward = kernel.passes.has_own_backward()
            case.arena.restore()
        passes = kernel.with_forward, has_own_backward
        return FirstCall(seconds, kernel.label, added, *passes, launches)

    @_may_refuse
    def rehearse(self, index: int, signature: Signature, scope: Scope) -> Launches:
        """Compiles the Triton launches of a call that is too large, and tries their edges."""

        def run(call: Call) -> None:
            kernel = self._implementation(index).bind(call, "cpu")
            with kernel.context():
                kernel.run()

        self._unload()
        self._aim_at(signature, scope)
        self._implementation(index).in_training = signature.in_training
        return rehearse(self._triton, self._as_taken(signature), run)

    def reductions(self, signature: Signature) -> list[Reduction]:
        return reductions(signature)

    def _with_choice(self, reason: str) -> str:
        """Adds the configurations that the tuners of the latest call had taken."""
        chosen = dict.fromkeys(self._triton.chosen)
        return f"{reason}, with {' and '.join(chosen)}" if chosen else reason

    def _refuse_patches(self, index: int, only_clocks: bool = False) -> None:
        if self.impls[index].traits.is_users and (fault := self._patches.undo(only_clocks)):
            raise Wrong(fault)

    @_may_refuse
    def next_kind(self) -> bool:
        """Puts in the next kind of values, and runs the baseline. False after the last."""
        if self.case.checker.begin_next():
            return True
        self.stop_checking()
        return False

    @_may_refuse
    def stop_checking(self) -> None:
        """Puts in normal values, for timing."""
        if self._triton.scope.is_timed:
            self.case.rest()

    @_may_refuse
    def new_timed_values(self) -> bool:
        """Puts in other normal values, and runs the baseline."""
        return self.case.checker.begin_timed()

    @_may_refuse
    def observe(self, index: int, choice: int = 0) -> None:
        """Calls a kernel on the current values, and keeps its outputs."""
        self._triton.begin_call(choice)
        self.case.outcomes[index] = self.case.observe(index)

    def observe_next_choice(self, index: int) -> bool:
        """The same, with each Triton tuner's next configuration. False after the last."""
        if has_more := self._triton.choice + 1 < self._triton.choices:
            self.observe(index, self._triton.choice + 1)
        return has_more

    @_may_refuse
    def observe_in_timer(self, index: int, values_are_new: bool) -> None:
        """The same, from inside a sample that is then thrown away."""
        if values_are_new and index in self.case.graph_taps:  # its copies hold the old values
            name = self._timer_names[index]
            if obstacle := self.start_timer(index, name):
                raise Refused(f"it {obstacle.reason}")
        timer = self._timers[index]
        self.case.outcomes[index] = self.case.observe_in(timer, index, values_are_new)

    @_may_refuse
    def refuse_memoising(self, index: int) -> None:
        if fault := self.case.memoising_fault(index):
            raise Wrong(fault)

    @_may_refuse
    def save_outputs(self, index: int, path: Path) -> None:
        torch.save(list(map(tuple, self.case.outcomes.pop(index))), path)

    @_may_refuse
    def check(self, index: int, outputs: Path | None) -> Judgement:
        """Compares the kept outputs, or another interpreter's, with the baseline's."""
        if outputs is None:
            outcomes = self.case.outcomes.pop(index)
        else:
            outcomes = [Outcome(*fields) for fields in torch.load(outputs, weights_only=True)]
        if self._triton.has_left_out:
            outcomes = list(map(self.case.checker.with_gaps_filled, outcomes))
        judgement = self.case.judge(index, outcomes)
        if judgement.status is Status.WRONG:
            return replace(judgement, reason=self._with_choice(judgement.reason or ""))
        return judgement

    @_may_refuse
    def survey(self, index: int) -> Survey | None:
        """Warms the kernel up, and sees how it uses the GPU. None on a CPU."""
        if is_simulated_process():
            raise Refused(Reason.SIMULATED)
        self.case.arena.restore_written()
        self._subjects[index] = self.case.subject(index)
        if self.case.device == "cuda":
            self._surveys[index] = self.gpu.survey(self._subjects[index])
        return self._surveys.get(index)

    @_may_refuse
    def wall_seconds(self, index: int) -> float:
        return warm_seconds(self._subjects[index])

    def start_wall_clock(self, index: int, calls: int | None) -> None:
        case = self.case
        # The first call of any other may have been a compile.
        seconds = case.first_seconds[index] if self.impls[index].traits.is_recorded_op else 0
        self._timers[index] = WallTimer(self._subjects[index], calls, seconds)

    @_may_refuse
    def start_timer(self, index: int, timer: str) -> Obstacle | None:
        self._timers.pop(index, None)  # a graph holds memory
        self.case.graph_taps.pop(index, None)
        self._timer_names[index] = timer
        subject = self._subjects[index]
        try:
            self._timers[index] = GPU_TIMERS[timer](subject, self._surveys[index], self.gpu)
        except CannotTime as error:
            return error.obstacle
        return None

    @_may_refuse
    def sample(self, index: int) -> float:
        """Microseconds per call, over one short block of calls."""
        timer, tap = self._timers[index], self.case.taps.get(index)
        sample = tap.sample(timer) if tap else timer.sample()
        self._refuse_patches(index, only_clocks=True)
        return sample

    @_may_refuse
    def sample_alone(self, index: int, seconds: float) -> list[float]:
        samples = self._timers[index].sample_alone(seconds)
        self._refuse_patches(index)
        return samples

    @_may_refuse
    def timing(self, index: int) -> Timing:
        return self._timers[index].timing()

    @_may_refuse
    def count_instructions(self, index: int) -> dict[str, float]:
        seconds = self.sample(index) / 1e6
        return instructions.count(self.case.signature, self.impls, index, self.settings, seconds)
