"""The checks of one signature: which values to try, in which order, and what they showed."""

import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from shapelog._util.errors import first_line
from shapelog._util.spelling import setting
from shapelog.bench.correctness import losses, randomness
from shapelog.bench.correctness.judge import Evidence, Judge, is_wild
from shapelog.bench.correctness.kinds import (
    Fills,
    InputKind,
    harsh_kinds,
    normal_kind,
    training_kinds,
)
from shapelog.bench.correctness.memory import Arena, with_tensors
from shapelog.bench.correctness.outcome import Outcome
from shapelog.bench.correctness.results import form, named_outputs
from shapelog.bench.correctness.tolerance import ErrorModel
from shapelog.core.ops import family_of
from shapelog.core.ops.triton import is_launch
from shapelog.core.signature import Signature
from shapelog.rebuild.bound import Call
from shapelog.rebuild.call import InvalidInputs, differentiable_inputs, rebuild
from shapelog.rebuild.devices import is_out_of_memory

# How an op, or a rule that makes its inputs, refuses values that are outside its domain.
_REFUSALS = (InvalidInputs, RuntimeError, ValueError, AssertionError)
_FEW_ROWS_PASS = "its result is one number, in which a mistake in a few rows would pass too"


class Calling(NamedTuple):
    """How each kernel is called on one set of values."""

    calls: int = 1
    dropout_off: bool = False  # attention's, so that its result can be compared
    requires_grad: bool = False  # whether a user's kernel gets inputs that do, as in training

    def call(self, arena: Arena, is_users: bool) -> Call:
        """What to bind a kernel to. It is the arena's own call unless something differs."""
        call = arena.call
        if self.dropout_off:
            call = Call(call.op, call.arguments | {"dropout_p": 0.0})
        if self.requires_grad and is_users:
            masks = [call.arguments.get(name) for name in ("attn_mask", "attn_bias", "mask")]
            chosen = set(map(id, differentiable_inputs(call))) - set(map(id, masks))
            call = with_tensors(
                call, lambda t: t.detach().requires_grad_() if id(t) in chosen else t
            )
        return call


@dataclass(frozen=True)
class Check:
    """One set of values on which kernels are compared."""

    kind: InputKind
    calling: Calling


@dataclass(frozen=True)
class Baseline:
    """The trusted implementation."""

    observe: Callable[[Calling], list[Outcome]]  # on the arena's tensors
    evaluate: Callable[[Call], Any]  # on any others
    is_torchs: bool


class Checker:
    """It puts values in its arena and runs the baseline. Others run kernels there, and ask it.

    `begin_next` goes through the steps that come before timing, the first of them on the values
    that the arena starts with. `begin_timed` may come at any time, and has new values each time.
    """

    def __init__(
        self,
        signature: Signature,
        device: str,
        seed: str,
        baseline: Baseline,
        overwrites: Collection[str] = (),
    ) -> None:
        self.signature, self._device, self._seed = signature, device, seed
        self._baseline = baseline
        self._model = ErrorModel(signature, device)
        self._normal = normal_kind(signature)
        self._draws = 0
        self.arena = Arena(self._normal_values(), overwrites=overwrites)
        self._is_unused = True  # whether the arena still holds the values that it started with
        self._is_wild_anyway = False  # as a mask of -inf makes a result, on any input
        self._gaps: list[str] = []  # what no kernel's check can show
        self.timed_step, steps = self._plan()
        self._steps = iter(steps)
        self.step = self.timed_step
        self._judge: Judge
        # The op's own random numbers must not be the ones that made its inputs.
        torch.manual_seed(self._next_seed())

    def _plan(self) -> tuple[Check, list[Check]]:
        signature, normal, once = self.signature, self._normal, Calling()
        # An op of integers gets a second set of values, in case a kernel keeps its first result.
        others = training_kinds(signature) + harsh_kinds(signature, self.arena.call) or [normal]
        timed = first = Check(normal, once)
        later = [Check(kind, once) for kind in others]
        if randomness.is_random(signature, self.arena.call):
            calls = randomness.calls_needed(signature)
            timed = Check(normal, Calling(calls))
            first = Check(normal, Calling(max(calls, 2)))  # to see whether its draws repeat
            if family_of(signature.op) == "sdpa":
                later = [Check(kind, Calling(dropout_off=True)) for kind in (normal, *others)]
            elif signature.op not in randomness.DROPOUTS:
                later = []
        # A pattern's inputs require gradients at every call, if the model's did.
        is_tracked = signature.in_training and signature.region is None
        if is_tracked and not is_launch(signature.op) and differentiable_inputs(self.arena.call):
            later.append(Check(normal, timed.calling._replace(requires_grad=True)))
        return timed, [first, *later]

    def _next_seed(self) -> int:
        self._draws += 1
        return zlib.crc32(f"{self._seed} {self._draws}".encode())

    def _draw(self, signature: Signature, kind: InputKind, fills: Fills) -> Call:
        return rebuild(signature, self._device, self._next_seed(), fills=fills, alter=kind.alter)

    def _normal_values(self) -> Call:
        return self._draw(self.signature, self._normal, self._normal.strengths[0])

    def rest(self) -> None:
        """Leave normal values in the arena, with nothing to judge on them."""
        vars(self).pop("_judge", None)
        self.arena.load(self._normal_values())

    def begin_next(self) -> bool:
        """False once no step is left."""
        return any(map(self._begin, self._steps))

    def begin_timed(self) -> bool:
        self._is_unused = False
        return self._begin(self.timed_step)

    def _begin(self, step: Check) -> bool:
        """Put new values in the arena, and run the baseline. False if it cannot take this kind."""
        signature = self.signature
        if step.calling.dropout_off:
            inputs = tuple((signature.arguments | {"dropout_p": 0.0}).items())
            signature = replace(signature, inputs=inputs)
        vars(self).pop("_judge", None)  # before the next one's memory is taken
        for fills in step.kind.strengths:
            try:
                if not self._is_unused:
                    self.arena.load(self._draw(signature, step.kind, fills))
                self._is_unused = False
                expected = [outcome.values for outcome in self._baseline.observe(step.calling)]
            except _REFUSALS as error:
                if step.kind.is_normal or is_out_of_memory(error):
                    raise
                if step.kind.alter:  # these values are in every such op's domain
                    self._gaps.append(f"{step.kind.name} inputs gave an error: {first_line(error)}")
                continue
            results = expected[0].values()
            overflows = any(map(_has_nan_or_inf if step.kind.alter else is_wild, results))
            if step.kind.is_normal:
                self._is_wild_anyway = overflows
            if not overflows or self._is_wild_anyway:
                self.step = step
                self._judge = Judge(
                    signature,
                    self.arena.values,
                    expected,
                    self._model,
                    not step.kind.is_harsh,
                    self._baseline.evaluate,
                    self._baseline.is_torchs,
                )
                if step.kind.isolates_rows and not self._shows_few_rows():
                    self._gaps.append(_FEW_ROWS_PASS)
                return True
        if step.kind.isolates_rows:
            self._gaps.append(_FEW_ROWS_PASS)
        return False

    def _shows_few_rows(self) -> bool:
        """Whether the baseline itself is refused when it is given a few wrong targets."""
        call = losses.with_few_wrong_targets(self.arena.values)
        if call is None:
            return False
        outputs = named_outputs(self.signature, call, self._baseline.evaluate(call))
        return self._judge.stands_out(outputs)

    def wrong_values(self, outcomes: list[Outcome], evidence: Evidence) -> str | None:
        """How a kernel's results in the current step are wrong, if they are."""
        for gap in self._gaps:
            evidence.note_gap(gap)
        fault = self._judge.fault([outcome.values for outcome in outcomes], evidence)
        if fault and self._model.refuses_tf32 and self._passes_as_tf32(outcomes):
            remedy = f"{setting('tf32', True)} allows it"
            fault += f", but within the precision of TF32, which is Triton's default; {remedy}"
        if fault and self.step.calling.requires_grad:
            return f"on inputs that require gradients, {fault}"
        if fault and not self.step.kind.is_normal:
            return f"on {self.step.kind.name} inputs, {fault}"
        return fault

    def with_gaps_filled(self, outcome: Outcome) -> Outcome:
        """For a kernel that ran only in part: the baseline's values stand in for its NaNs."""
        values = dict(outcome.values)
        for name, wanted in self._judge.expected[0].items():
            got = values.get(name)
            if isinstance(got, torch.Tensor) and form(got) == form(wanted):
                values[name] = torch.where(got.isnan(), wanted, got)
        return outcome._replace(values=values)

    def _passes_as_tf32(self, outcomes: list[Outcome]) -> bool:
        judge = replace(self._judge, model=ErrorModel(self.signature, self._device, tf32=True))
        return not judge.fault([outcome.values for outcome in outcomes], Evidence())

    def baseline_repeats(self) -> bool:
        """Whether it agrees with itself in the current step. Racing writes to one place do not."""
        return not self.wrong_values(self._baseline.observe(self.step.calling), Evidence())


def _has_nan_or_inf(value: Any) -> bool:
    """-inf does not count, as it is the logarithm of a masked probability."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or not value.numel():
        return False
    return not float(value.max()) < torch.inf
