"""Checking a call whatever its size: whole if it is small enough, and otherwise reduced."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from shapelog.bench.replay.outcomes import Checked, Measurement, Reason, Scope, Status
from shapelog.bench.replay.pool import Pool
from shapelog.bench.replay.roles import Roles
from shapelog.bench.replay.standing import Standing
from shapelog.bench.replay.trial import Trial
from shapelog.core.ops.brief import brief
from shapelog.core.signature import Signature
from shapelog.process.workers.failures import WorkerFailure

if TYPE_CHECKING:
    from shapelog.rebuild.reduce import Reduction

_LAUNCH_SECONDS = 20.0  # for the interpreter, on a reduced call

Findings = list[Measurement]  # by the index of an implementation in `Roles.impls`


class AnySize:
    """Many calls reduce to the same few, so it keeps what each of those showed."""

    def __init__(self, pool: Pool, roles: Roles) -> None:
        self._pool, self._roles = pool, Roles(roles.impls, range(len(roles.impls)), roles.checked)
        self._known: dict[tuple[Signature, bool, Scope], Findings] = {}
        self.uncharged = 0.0  # seconds that went on compiling or failing

    def whole(self, signature: Signature, scope: Scope, seconds: float) -> Trial:
        """It gives up on a call or a launch that takes longer than `seconds`."""
        return self._trial(signature, scope._replace(launch_seconds=seconds), seconds)

    def reduced(self, signature: Signature, logged: Scope) -> Findings | None:
        """None if the call has no smaller form."""
        with self._pool.using(0, self._pool.settings.timeout) as bench:
            smaller = bench.reductions(signature)
        if not smaller:
            return None
        scope = logged._replace(is_reduced=True, launch_seconds=_LAUNCH_SECONDS)
        found = list(map(replace, self._confirmed(smaller[0], self._values, scope)))
        launchers = {index for index, each in enumerate(found) if each.launches.count}
        for reduction in smaller[1:] if _any_passes(found, self._roles.checked) else ():
            for index, other in enumerate(self._confirmed(reduction, self._long_dimension, scope)):
                launchers |= {index} if other.launches.count else set()
                if found[index].status is Status.OK and _is_fault(other):
                    found[index] = replace(other)
        for each in found:
            if each.checked is not Checked.NONE:
                each.checked = Checked.REDUCED
        # An answer to one problem may well rely on that problem's sizes.
        by_name = (i for i in self._roles.checked if self._roles.impls[i].traits.goes_by_name)
        launchers.update(index for index in by_name if found[index].status is Status.FAILED)
        for index in sorted(launchers):
            found[index] = self._rehearsed(index, signature, logged, found[index])
        return found

    def _confirmed(
        self, reduction: "Reduction", check: Callable[[Signature, Scope], Findings], scope: Scope
    ) -> Findings:
        """A fault that the shrinking may have caused is tried again on the faithful call."""
        found = list(check(reduction.call, scope))
        for index in (index for index, each in enumerate(found) if _is_fault(each)):
            control = reduction.control and check(reduction.control, scope)[index]
            if control and not _is_fault(control):
                continue
            again = reduction.faithful and check(reduction.faithful, scope)[index]
            if control or (again and again.status is not Status.SKIPPED):
                found[index] = again or Measurement(Status.SKIPPED)
        return found

    def _trial(self, signature: Signature, scope: Scope, longest_call: float = math.inf) -> Trial:
        trial = Trial(self._pool, signature, 1, 0, self._roles, scope)
        trial.run(0, longest_call)
        self.uncharged += trial.standing.uncharged
        return trial

    def _values(self, call: Signature, scope: Scope) -> Findings:
        key = call, call.in_training, scope
        if key not in self._known:
            self._known[key] = found = self._trial(call, scope).measurements
            for each in filter(_is_fault, found):
                each.reason = f"reduced to {brief(call)}, {each.reason}"
        return self._known[key]

    def _long_dimension(self, call: Signature, scope: Scope) -> Findings:
        """A sample of each Triton grid will do, but a fault is tried again on the whole grid."""
        scope = scope._replace(only_normal=True)
        found = self._values(call, scope._replace(samples_grid=True))
        needs_all = (
            e.launches.count and (_is_fault(e) or e.reason == Reason.TOO_SLOW) for e in found
        )
        if not any(needs_all):
            return found
        return [
            part if part.launches.falls_short and whole.reason == Reason.TOO_SLOW else whole
            for part, whole in zip(found, self._values(call, scope), strict=True)
        ]

    def _rehearsed(
        self, index: int, signature: Signature, scope: Scope, values: Measurement
    ) -> Measurement:
        """What a rehearsal finds goes first, since it is of the logged call."""
        standing = Standing.at_start(self._roles, self._pool.settings.timeout, scope)
        try:
            with self._pool.turn(standing, index) as bench:
                launches = bench.rehearse(index, signature, scope)
                self.uncharged += launches.compile_seconds
                if values.status is Status.FAILED and values.traceback:
                    values = Measurement(Status.SKIPPED, Reason.ONLY_FULL_SIZE)
                return replace(values, launches=launches)
        except WorkerFailure as failure:
            standing.blame(failure)
        found = standing.measurements[index]
        if found.status is Status.WRONG:
            found.checked = Checked.REDUCED
        return found if _is_fault(found) or not _is_fault(values) else values


def _is_fault(found: Measurement) -> bool:
    return found.status in (Status.WRONG, Status.FAILED)


def _any_passes(found: Findings, checked: Sequence[int]) -> bool:
    return any(found[index].status is Status.OK for index in checked)
