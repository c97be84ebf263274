"""One signature in a worker: its tensors, and the kernels that are checked and timed on them."""

import functools
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shapelog._util.trees import leaves, map_leaves
from shapelog.bench.correctness.checker import Baseline, Calling, Checker
from shapelog.bench.correctness.judge import Evidence
from shapelog.bench.correctness.kinds import normal_kind
from shapelog.bench.correctness.memoising import memoising_fault
from shapelog.bench.correctness.memory import Arena
from shapelog.bench.correctness.outcome import Observation, Outcome, observe
from shapelog.bench.correctness.patches import Patches
from shapelog.bench.replay.impls import Impl
from shapelog.bench.replay.outcomes import Checked, Judgement, Reason, Refused, Status, Wrong
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.worker.cuda import capture_hazard
from shapelog.bench.replay.worker.kernels import Implementation, Kernel
from shapelog.bench.replay.worker.taps import GraphTap, Tap
from shapelog.bench.timers import Subject, Timer
from shapelog.core.ops import count_bytes, family_of
from shapelog.core.ops.regions import is_backward
from shapelog.core.ops.triton import is_launch
from shapelog.core.signature import Signature
from shapelog.rebuild.bound import Call
from shapelog.rebuild.call import rebuild


class Case:
    """Implementations go by their position. Only the baseline's interpreter has a checker."""

    def __init__(
        self,
        signature: Signature,
        impls: Sequence[Impl],
        implementation: Callable[[int], Implementation],
        settings: Settings,
        patches: Patches,
    ) -> None:
        self.signature, self._impls, self._implementation = signature, impls, implementation
        self.device = "cpu" if signature.host_side else settings.device
        self._settings, self._patches = settings, patches
        self.arena: Arena
        self.checker: Checker
        self.calling = Calling()
        self.first_seconds: dict[int, float] = {}
        self.outcomes: dict[int, list[Outcome]] = {}  # that are yet to be judged
        self.taps: dict[int, Tap] = {}
        self.graph_taps: dict[int, GraphTap] = {}
        self._kernels: dict[int, Kernel] = {}
        self._evidence: dict[int, Evidence] = {}
        # Binding such a call runs its forward pass, which goes stale when the values change.
        self._saves_values = family_of(signature.op) == "sdpa" and "backward" in signature.op
        self._saves_values |= is_backward(signature)

    def build(self, attempt: int, inputs: Path | None) -> None:
        device, seed = self._settings.device, self._settings.seed
        if len(self._impls) == 1:
            self.arena = Arena(rebuild(self.signature, device, seed), only_written=True)
            torch.manual_seed(seed + 1)
        elif inputs is not None:
            self.arena = Arena(self._read_values(rebuild(self.signature, device, seed), inputs))
        else:
            is_torchs = not self._impls[0].traits.is_users and not is_launch(self.signature.op)
            baseline = Baseline(self._observe_baseline, self._evaluate_baseline, is_torchs)
            overwrites = self._settings.overwrites
            self.checker = Checker(
                self.signature, device, f"{seed} {attempt}", baseline, overwrites
            )
            self.arena = self.checker.arena

    def close(self) -> None:
        """The checker and the taps refer back to this case, which would keep its memory alive."""
        vars(self).clear()

    def rest(self) -> None:
        self.checker.rest()
        self.calling = self.checker.timed_step.calling
        self.values_changed()

    def save_values(self, path: Path) -> None:
        torch.save((leaves(Tensor, self.arena.values.arguments), tuple(self.calling)), path)

    def load_values(self, path: Path) -> None:
        self.arena.load(self._read_values(self.arena.values, path))
        self.values_changed()

    def _read_values(self, like: Call, path: Path) -> Call:
        tensors, calling = torch.load(path, weights_only=True)
        self.calling, supply = Calling(*calling), iter(tensors)
        return Call(like.op, map_leaves(Tensor, lambda _: next(supply), like.arguments))

    def values_changed(self) -> None:
        if self._saves_values:
            self._kernels.clear()

    def kernel(self, index: int) -> Kernel:
        """The one that is timed."""
        if index not in self._kernels:
            self._kernels[index] = self._implementation(index).bind(self.arena.call, self.device)
            if index in self.taps:
                self.taps[index].kernel = self._kernels[index]
        return self._kernels[index]

    def call(self, index: int, kernel: Kernel) -> Any:
        start = time.perf_counter()
        result = kernel.run()
        if result is NotImplemented:
            self.arena.restore()
            raise Refused(Reason.DECLINED)
        self.first_seconds.setdefault(index, time.perf_counter() - start)
        return result

    def _call_in_training(self, index: int, kernel: Kernel) -> Any:
        try:
            return self.call(index, kernel)
        except RuntimeError:
            # Autograd refuses `out=` and `numpy()`. A model runs such a kernel inside an
            # `autograd.Function`, where its inputs still require gradients but nothing is traced.
            self.arena.restore()
            with torch.no_grad():
                return self.call(index, kernel)

    def observe(self, index: int) -> list[Outcome]:
        """Call a kernel on the current values, outside any timer."""
        is_users, outcomes = self._impls[index].traits.is_users, []
        call = self.calling.call(self.arena, is_users)
        if call is self.arena.call:
            kernel = self.kernel(index)
        else:
            kernel = self._implementation(index).bind(call, self.device)
        make_call = self._call_in_training if self.calling.requires_grad else self.call
        run = functools.partial(make_call, index, kernel)
        with kernel.context():
            for _ in range(self.calling.calls):
                watches = is_users and index not in self.first_seconds
                patches = self._patches if is_users else None
                outcomes.append(observe(self.signature, self.arena, run, patches, watches))
        return outcomes

    def _observe_baseline(self, calling: Calling) -> list[Outcome]:
        self.calling = calling
        self.values_changed()
        outcomes = self.observe(0)
        if self._impls[0].traits.is_users and (fault := _misconduct(outcomes)):
            raise Wrong(fault)
        return outcomes

    def _evaluate_baseline(self, call: Call) -> Any:
        kernel = self._implementation(0).bind(call, self.device)
        with kernel.context():
            return kernel.run()

    def judge(self, index: int, outcomes: list[Outcome]) -> Judgement:
        if fault := _misconduct(outcomes):
            return Judgement(Status.WRONG, Checked.FULL, fault)
        evidence = self._evidence.setdefault(index, Evidence())
        fault = self.checker.wrong_values(outcomes, evidence)
        if fault is None:
            checked, gap = evidence.checked()
            return Judgement(Status.OK, Checked(checked), gap)
        if self.checker.baseline_repeats():
            return Judgement(Status.WRONG, Checked.FULL, fault)
        return Judgement(Status.SKIPPED, Checked.NONE, Reason.BASELINE_VARIES)

    def memoising_fault(self, index: int) -> str | None:
        def bind() -> Callable[[], Any]:
            self.values_changed()
            return self.kernel(index).run

        def new_values() -> Call:
            [fills] = normal_kind(self.signature).strengths
            return rebuild(
                self.signature, self._settings.device, random.getrandbits(32), fills=fills
            )

        return memoising_fault(self.arena, new_values, bind)

    def subject(self, index: int) -> Subject:
        kernel = self.kernel(index)
        if len(self._impls) == 1:
            return self._subject(index, kernel, kernel.run, self.arena)
        tap = self.taps[index] = Tap(
            kernel, self.arena, functools.partial(self._observation, index)
        )
        return self._subject(index, kernel, tap.run, self.arena)

    def _copy(self, index: int) -> Subject:
        arena = Arena(self.arena.values, overwrites=self._settings.overwrites)
        kernel = self._implementation(index).bind(arena.call, self.device)
        tap = GraphTap(kernel, arena, functools.partial(self._observation, index))
        self.graph_taps[index] = tap  # the last copy will do, as a graph calls them all alike
        return self._subject(index, kernel, tap.run, arena)

    def _observation(self, index: int, arena: Arena) -> Observation:
        is_users = self._impls[index].traits.is_users
        return Observation(self.signature, arena, self._patches if is_users else None)

    def _subject(self, index: int, kernel: Kernel, run: Callable[[], Any], arena: Arena) -> Subject:
        return Subject(
            run=run,
            copy=functools.partial(self._copy, index),
            restore=arena.restore_written if arena.written or arena.spare else None,
            context=kernel.context,
            footprint=self.signature.footprint,
            traffic=count_bytes(self.signature),
            uncapturable=capture_hazard(self.signature),
        )

    def observe_in(self, timer: Timer, index: int, values_are_new: bool) -> list[Outcome]:
        if index in self.graph_taps:
            return self.graph_taps[index].outcomes(timer, self.calling.calls)
        self.kernel(index)
        return self.taps[index].outcomes(timer, self.calling.calls, values_are_new)


def _misconduct(outcomes: list[Outcome]) -> str | None:
    return next((outcome.fault for outcome in outcomes if outcome.fault), None)
