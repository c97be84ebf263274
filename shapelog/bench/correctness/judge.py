"""Holding a kernel's results against the baseline's, on one set of values."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from shapelog._util.spelling import setting
from shapelog.bench.correctness import indices, randomness, results
from shapelog.bench.correctness.blocks import row_blocks
from shapelog.bench.correctness.closeness import Excess, Expected
from shapelog.bench.correctness.memory import named_inputs, same_bits, updated_tensors
from shapelog.bench.correctness.reference import Evaluate, Reference
from shapelog.bench.correctness.results import Values, form, output_name
from shapelog.bench.correctness.tolerance import ErrorModel
from shapelog.core.ops import family_of, traits
from shapelog.core.ops.arguments import is_among
from shapelog.core.signature import Signature
from shapelog.rebuild.attention import (
    heads_first,
    is_plain,
)
from shapelog.rebuild.bound import Call

_MOST_PROBES = 8
_HOPELESS = 1000  # times what is allowed; no further probe will excuse it


@dataclass
class Evidence:
    """What the checks of one kernel have been able to tell."""

    compared: set[str] = field(default_factory=set)
    zeros_fail: set[str] = field(default_factory=set)  # the results for which zeros were refused
    idling_fails: set[str] = field(default_factory=set)  # and those for which doing nothing was
    gaps: list[str] = field(default_factory=list)

    def note_gap(self, gap: str) -> None:
        if gap not in self.gaps:
            self.gaps.append(gap)

    def checked(self) -> tuple[str, str | None]:
        """`full`, `partial` or `none`, and why it is not full."""
        gaps = list(self.gaps)
        for name in sorted(self.compared):
            if name not in self.idling_fails:
                gaps.append(f"leaving {name} untouched would pass too")
            elif name not in self.zeros_fail:
                gaps.append(f"zeros in {name} would pass too")
        if not self.compared:
            return "none", "the op's results hold no values to compare"
        return ("partial", gaps[0]) if gaps else ("full", None)


@dataclass
class Judge:
    """Decides whether results are right, on one set of values."""

    signature: Signature
    values: Call  # the inputs, as they were made
    expected: list[Values]  # the baseline's results, for each of its calls
    model: ErrorModel
    is_normal: bool
    baseline: Evaluate
    baseline_is_torchs: bool

    @cached_property
    def _inputs(self) -> dict[str, Tensor]:
        return named_inputs(self.values)

    @cached_property
    def _updated(self) -> list[str]:
        updated = set(map(id, updated_tensors(self.values)))
        return [name for name, tensor in self._inputs.items() if id(tensor) in updated]

    @cached_property
    def _reference(self) -> Reference:
        arguments = self.values.arguments
        steady = arguments | {"dropout_p": 0.0} if "dropout_p" in arguments else arguments
        values = Call(self.values.op, steady)
        return Reference(self.signature, values, self.baseline, self.baseline_is_torchs)

    def _complete(self, values: Values) -> Values:
        """An input that a call might have changed, and did not, is still one of its results."""
        names = [*self._updated, *(name for name in self.expected[0] if name in self._inputs)]
        unchanged = {name: self._inputs[name].to_dense() for name in names if name not in values}
        values = results.without_unused_rows(self.values, values)
        return indices.in_order(self.values, values | unchanged)

    def fault(self, calls: list[Values], evidence: Evidence) -> str | None:
        """The first way in which the results of a kernel's calls are wrong."""
        expected = [self._complete(values) for values in self.expected]
        calls = [self._complete(values) for values in calls]
        for found in calls:
            if stray := [
                name for name in found if name in self._inputs and name not in expected[0]
            ]:
                return _stray_write(stray)
            if fault := self._form_fault(expected[0], found, evidence):
                return fault
        if self.signature.op in traits.ALLOCATES_ONLY or "resize" in self.signature.op:
            return None
        if not randomness.is_random(self.signature, self.values):
            faults = (self._value_fault(expected[0], found, evidence) for found in calls)
            return next(filter(None, faults), None)
        if self.signature.op in randomness.DROPOUTS:
            return self._dropout_fault(calls, evidence)
        if family_of(self.signature.op) == "sdpa":
            return self._attention_dropout_fault(expected[0], calls, evidence)
        return self._distribution_fault(expected, calls, evidence)

    def stands_out(self, outputs: Values) -> bool:
        """Whether the first of these outputs is too far from the baseline's."""
        name = output_name(0)
        if name not in outputs:
            return True
        return bool(self._target(name, self.expected[0][name]).excess(outputs[name].detach()))

    def _form_fault(self, expected: Values, found: Values, evidence: Evidence) -> str | None:
        statistics = results.statistics(self.signature)
        logged = results.logged_outputs(self.signature)
        for name in statistics - set(found):
            evidence.note_gap(
                f"it does not return {name}, which the op saves for its backward pass"
            )
        for name, wanted in expected.items():
            got = found.get(name)
            if form(got) == form(wanted) or (got is None and name in statistics):
                continue
            if isinstance(got, Tensor) and isinstance(wanted, Tensor):
                # Devices differ in the dtypes of their side results, and the log's are right too.
                dtypes = {f"torch.{logged[name].torch_dtype}"} if name in logged else set()
                if name in statistics:
                    dtypes |= {"torch.float32", str(expected[output_name(0)].dtype)}
                same_place = (got.shape, got.device) == (wanted.shape, wanted.device)
                if same_place and str(got.dtype) in dtypes:
                    continue
            return f"{name} is {form(got)}, and the baseline's is {form(wanted)}"
        return None

    def _value_fault(self, expected: Values, found: Values, evidence: Evidence) -> str | None:
        for name in results.statistics(self.signature) & set(found) - set(expected):
            wanted = self._logsumexp(name)
            if wanted is None:
                evidence.note_gap(f"the baseline gives no {name} to compare")
            elif not isinstance(found[name], Tensor) or found[name].shape != wanted.shape:
                return f"{name} is {form(found[name])}, and should be {form(wanted)} or None"
            else:
                expected = expected | {name: wanted}
        for name, value in expected.items():
            if name not in found:
                continue
            if not isinstance(value, Tensor | Number):
                if value != found[name]:
                    return f"{name} is {found[name]!r}, and the baseline's is {value!r}"
                continue
            wanted, got = _as_tensor(value), _as_tensor(found[name])
            if not wanted.numel() or wanted.is_meta:
                continue
            if wanted.is_floating_point() or wanted.is_complex():
                fault = self._float_fault(name, wanted, got, evidence)
            else:
                fault = self._integer_fault(name, wanted, got, evidence)
            if fault:
                return f"{name} {fault}"
        if not evidence.compared:  # the baseline changed nothing, as `x *= 0.999` does in bf16
            evidence.compared.update(self._updated[:1])
        return None

    def _logsumexp(self, name: str) -> Tensor | None:
        """Attention's, when the baseline is a backend that keeps its own to itself."""
        if not (self.baseline_is_torchs and is_plain(self.values)):
            return None
        return self._reference.center[name].to(torch.float32)

    def _is_result(self, name: str) -> bool:
        """False for an input that the op may write to, and has left alone."""
        return name in self.expected[0] or name not in self._inputs

    def _before(self, name: str, like: Tensor) -> Tensor | None:
        before = self._inputs.get(name)
        return before.to_dense() if before is not None and before.shape == like.shape else None

    def _integer_fault(
        self, name: str, wanted: Tensor, got: Tensor, evidence: Evidence
    ) -> str | None:
        if self._is_result(name):
            evidence.compared.add(name)
            evidence.idling_fails.add(name)
            if name not in evidence.zeros_fail and not same_bits(wanted, torch.zeros_like(wanted)):
                evidence.zeros_fail.add(name)
        got = got.to(wanted.dtype)
        if same_bits(wanted, got) or indices.differ_only_in_ties(self.values, name, wanted, got):
            return None
        exact = self._reference.center.get(name)  # a comparison may round its scalar, or not
        if exact is not None and form(exact) == form(got) and same_bits(exact, got):
            return None
        return f"differs in {int((wanted != got).sum()):,} of {wanted.numel():,} elements"

    def _float_fault(
        self, name: str, wanted: Tensor, got: Tensor, evidence: Evidence
    ) -> str | None:
        target = self._target(name, wanted)
        is_same = wanted.dtype == got.dtype and same_bits(wanted, got)
        excess = None if is_same else target.excess(got)
        if excess and got.isnan().all():  # we leave NaNs in new memory, and in old results
            return "is all NaN, as it would be if it were unwritten or an earlier result"
        if excess:  # only now is it worth finding the true result
            for reference, part, own, place in self._parts(target, got):
                target, excess = self._against_reference(reference, name, part, own)
                if excess:
                    return _describe(excess) + place
        if self._is_result(name):
            self._weigh(name, target, evidence)
        return None

    def _parts(
        self, target: Expected, got: Tensor
    ) -> Iterator[tuple[Reference, Expected, Tensor, str]]:
        """A large result is held against its reference a block of rows at a time."""
        is_split = False
        for call, dim, rows in row_blocks(self.values, got) if self.baseline_is_torchs else ():
            is_split, part = True, (slice(None),) * dim + (rows,)
            ignored = None if target.ignored is None else target.ignored[part]
            yield (
                Reference(self.signature, call, self.baseline, baseline_is_torchs=True),
                replace(target, values=target.values[part], ignored=ignored),
                got[part],
                f" of the block from row {rows.start}",
            )
        if not is_split:
            yield self._reference, target, got, ""

    def _target(self, name: str, wanted: Tensor) -> Expected:
        tolerance = self.model.tolerance(wanted, self.is_normal)
        target = Expected(wanted, tolerance, huge=max(torch.finfo(wanted.dtype).max / 16, 1e30))
        if not self.is_normal and is_wild(wanted):
            target = replace(target, ignored=~wanted.isfinite())
        before = self._before(name, wanted)
        if before is not None and _is_small_change(before, wanted):
            return replace(target, before=before)
        return target

    def _against_reference(
        self, reference: Reference, name: str, target: Expected, got: Tensor
    ) -> tuple[Expected, Excess | None]:
        wanted = target.values
        excess = target.excess(got)
        center = reference.center.get(name)
        if not isinstance(center, Tensor) or center.shape != wanted.shape:
            return target, excess
        if center.itemsize == 1:
            center = center.float()
        own = wanted.to(center.dtype)
        ignored = target.ignored
        if is_wild(center) or is_wild(wanted):
            if is_plain(self.values):
                ignored = center.isnan() if ignored is None else ignored | center.isnan()
            center = torch.where(own.isfinite() & center.isfinite(), center, own)
        # A kernel may be as far off as torch's own, and a little more by chance.
        baseline_error = (own - center).abs().nan_to_num_(0.0, 0.0).mul_(1.25)
        target = replace(target, values=center, spread=baseline_error, ignored=ignored)
        # A product has no steps for a probe to miss, and its rows even out the luck of each.
        is_smooth = family_of(self.signature.op) in ("gemm", "conv") and wanted.numel() > 256
        most_probes = 2 if is_smooth else _MOST_PROBES
        while True:
            if (spread := reference.spread(name)) is not None:
                target = replace(target, spread=torch.maximum(spread, baseline_error))
                excess = target.excess(got)
            is_hopeless = excess and reference.probes >= 2 and excess.times > _HOPELESS
            if not excess or is_hopeless or reference.probes >= most_probes:
                return target, excess
            reference.probe(target.tolerance.input_move, self._judged_by_change)

    @cached_property
    def _judged_by_change(self) -> set[str]:
        names = set()
        for name, wanted in self._complete(self.expected[0]).items():
            before = self._before(name, wanted) if name in self._updated else None
            if before is not None and _is_small_change(before, wanted):
                names.add(name)
        return names

    def _weigh(self, name: str, target: Expected, evidence: Evidence) -> None:
        """Note whether this comparison would have refused zeros, and an untouched input."""
        evidence.compared.add(name)
        wanted = target.values
        if name not in evidence.zeros_fail and target.excess(
            wanted.new_zeros(()).expand_as(wanted)
        ):
            evidence.zeros_fail.add(name)
        if name not in evidence.idling_fails:
            before = self._before(name, wanted)
            if before is None or target.excess(before):
                evidence.idling_fails.add(name)

    def _dropout_fault(self, calls: list[Values], evidence: Evidence) -> str | None:
        output, mask = output_name(0), output_name(1)
        for found in calls[:2]:
            wanted = randomness.dropped_out(self.values, found[mask])
            target = self._target(output, wanted)
            is_same = same_bits(wanted, found[output].to(wanted.dtype))
            if not is_same and (excess := target.excess(found[output])):
                return (
                    f"{output} does not follow from the input and the mask: it {_describe(excess)}"
                )
            self._weigh(output, target, evidence)
        if self.is_normal:
            return randomness.mask_fault(self.values, [found[mask] for found in calls])
        return None

    def _attention_dropout_fault(
        self, expected: Values, calls: list[Values], evidence: Evidence
    ) -> str | None:
        evidence.note_gap("its dropout is checked only by the mean and the size of its noise")
        is_backward = "backward" in self.signature.op
        query, key = (self.values.arguments[name] for name in ("query", "key"))
        keys = heads_first(self.values, key).size(-2)
        visible = query.numel() // query.size(-1) * min(keys, query.size(-2)) // 2
        if not randomness.has_steady_noise(self.values, visible):
            is_finite = all(found[output_name(0)].isfinite().all() for found in calls)
            return None if is_finite else f"{output_name(0)} is not finite"
        for name in set(expected) - results.statistics(self.signature):
            wanted, steady = expected[name], self._reference.center[name]
            rounding = self.model.tolerance(wanted, is_normal=True).relative
            for found in calls:
                sides = steady, wanted, found[name]
                if fault := randomness.attention_noise_fault(*sides, rounding, is_backward):
                    return f"{name} {fault}"
            # The backward op is given its seed, so it is meant to repeat.
            if not is_backward and len(calls) > 1 and same_bits(calls[0][name], calls[1][name]):
                return "it drops the same weights at every call"
        return None

    def _distribution_fault(
        self, expected: list[Values], calls: list[Values], evidence: Evidence
    ) -> str | None:
        evidence.note_gap("its results are random, so only their distribution is checked")
        for name in expected[0]:
            evidence.compared.add(name)
            wanted, found = ([_as_tensor(v[name]) for v in side] for side in (expected, calls))
            if fault := randomness.distribution_fault(self.values, wanted, found):
                return f"{name} {fault}"
        return None


def is_wild(value: Any) -> bool:
    """Whether it has values that have overflowed, or that a partial sum on the way might."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.is_meta:
        return False
    if not value.numel():
        return False
    low, high = (value.float() if value.itemsize == 1 else value).aminmax()
    limit = torch.finfo(value.dtype).max / 4
    return not (-limit < float(low) and float(high) < limit)


def _as_tensor(value: Any) -> Tensor:
    return (
        torch.tensor(value, dtype=torch.float64)
        if isinstance(value, float)
        else torch.as_tensor(value)
    )


def _is_small_change(before: Tensor, after: Tensor) -> bool:
    """Otherwise, as for `copy_`, the result itself is the finer scale. A sample will tell."""
    if not after.is_floating_point():
        return False
    step = after.numel() // 4096 * 2 + 1
    old, new = (side.reshape(-1)[::step].double() for side in (before, after))
    return bool((new - old).abs().sum() < new.abs().sum())


def _describe(excess: Excess) -> str:
    if excess.times == float("inf"):
        return f"is not finite, or is far off, in {excess.part}"
    return f"is off by {excess.times:.3g} times what rounding explains, in {excess.part}"


def _stray_write(inputs: list[str]) -> str:
    arguments = dict.fromkeys(name.split("`")[1] for name in inputs)
    names = ",".join("grad" if is_among(name, ["grad"]) else name for name in arguments)
    remedy = f"{setting('overwrites', names)} allows that"
    return f"it writes to {inputs[0]}, which the op only reads; {remedy}"
