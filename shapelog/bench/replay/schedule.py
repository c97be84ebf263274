"""Which signatures are timed, checked whole, checked reduced or left out, and in which order."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from shapelog.bench.replay import stats
from shapelog.bench.replay.any_size import AnySize, Findings
from shapelog.bench.replay.budget import LEAST_SAMPLING, Allowance, Budget
from shapelog.bench.replay.cost_model import CostModel, fits_in_memory, interpreter_seconds
from shapelog.bench.replay.outcomes import (
    Measurement,
    Reason,
    Scope,
    Status,
    is_over_budget,
    over_budget,
)
from shapelog.bench.replay.pool import Pool
from shapelog.bench.replay.roles import Roles
from shapelog.bench.replay.trial import Trial
from shapelog.core.cards import card_named
from shapelog.core.ops.brief import problem_name
from shapelog.core.signature import Signature

if TYPE_CHECKING:
    from shapelog.bench.replay.plan import Replay

# The calls that a signature costs each implementation, at least.
_CALLS_TO_CHECK = 7  # one on each kind of input, making those, and comparing
_CALLS_ALONE = 6  # making its inputs, warming up, and three samples
_CALLS_BEFORE_ROUNDS = 4
_REDUCED_SECONDS = 0.5  # a guess at what a reduced check takes
_LEAST_WHOLE_SECONDS = 0.1  # a call that is this cheap gains nothing from being reduced
_UNTIMED = (Reason.NEEDS_GPU, Reason.TOO_SLOW, Reason.TOO_LARGE)


class Schedule:
    """What cannot be timed is still checked, with the time that is left."""

    def __init__(self, pool: Pool, model: CostModel, roles: Roles, replay: "Replay") -> None:
        self._pool, self._model, self._roles, self._replay = pool, model, roles, replay
        self._any_size = AnySize(pool, roles)
        self._is_interpreted = False  # whether a kernel has launched Triton without a GPU

    def measurements(self) -> Iterator[tuple[int, Findings]]:
        """For each signature, its place among the replay's and what was found."""
        replay, signatures = self._replay, self._replay.signatures
        untimed: dict[int, Findings | None] = dict.fromkeys(range(len(signatures)))
        seconds = replay.settings.budget_seconds
        if not replay.settings.check_only:
            budget = Budget(seconds, list(map(self._timing_cost, signatures)), len(replay.impls))
            for place, signature in enumerate(signatures):
                untimed[place] = found = self._time(signature, self._scope(place), budget)
                replay.seconds_needed = budget.needed
                if not any(_was_left_out(found[index]) for index in self._roles.checked):
                    del untimed[place]
                    yield place, found
            seconds = budget.remaining
        costs = {place: self._checking_cost(signatures[place]) for place in untimed}
        cheapest_first = sorted(costs, key=costs.__getitem__)
        least = [min(costs[place], _REDUCED_SECONDS) for place in cheapest_first]
        budget = Budget(seconds, least, len(replay.impls))
        for place, cost in zip(cheapest_first, least, strict=True):
            uncharged = self._any_size.uncharged
            found = self._check(place, budget.begin(), cost)
            if any(is_over_budget(each.reason) for each in found):  # it may need its full size
                cost = self._checking_cost(signatures[place])
            budget.end(cost, self._any_size.uncharged - uncharged)
            replay.seconds_needed = max(replay.seconds_needed, budget.needed)
            timed = untimed[place]
            yield place, found if timed is None else list(map(_with_check, timed, found))

    def _time(self, signature: Signature, scope: Scope, budget: Budget) -> Findings:
        allowance, cost = budget.begin(), self._timing_cost(signature)
        if cost > allowance.total:
            budget.end(cost)
            return self._for_all(over_budget(f"it needs about {cost:.2g} s"))
        if not self._fits(signature):
            budget.end(0)
            return self._for_all(Measurement(Status.SKIPPED, Reason.TOO_LARGE))
        estimate = self._model.call_seconds(signature)
        trial = Trial(self._pool, signature, self._replay.comparisons, estimate, self._roles, scope)
        trial.run(allowance.sampling, allowance.longest_call)
        self._learn(signature, trial)
        budget.end(self._timing_cost(signature), trial.standing.uncharged)
        return trial.measurements

    def _check(self, place: int, allowance: Allowance, least: float) -> Findings:
        signature = self._replay.signatures[place]
        scope, cost = self._scope(place)._replace(is_timed=False), self._checking_cost(signature)
        if least > allowance.total:
            return self._for_all(over_budget(f"it needs about {least:.2g} s"))
        found, fits = None, self._fits(signature)
        if not fits or cost > max(allowance.even_share / 2, _LEAST_WHOLE_SECONDS):
            found = self._any_size.reduced(signature, scope)
        if fits and cost <= allowance.total and _needs_full_size(found or ()):
            found = None
        if found is None and not fits:
            return self._for_all(Measurement(Status.SKIPPED, Reason.TOO_LARGE))
        if found is None and cost > allowance.total:
            return self._for_all(over_budget(f"it needs about {cost:.2g} s"))
        if found is None:
            trial = self._any_size.whole(signature, scope, allowance.longest_call / _CALLS_TO_CHECK)
            self._learn(signature, trial)
            found = trial.measurements
            if any(map(_was_left_out, found)):
                found = self._any_size.reduced(signature, scope) or found
        self._is_interpreted |= any(each.launches.count for each in found)
        return found

    def _scope(self, place: int) -> Scope:
        call = self._replay.calls[place]
        goes_by_name = any(impl.traits.goes_by_name for impl in self._roles.impls)
        problem = problem_name(call.signature) if goes_by_name else ""
        return Scope(card_named(call.main_run and call.main_run.gpu), problem=problem)

    def _learn(self, signature: Signature, trial: Trial) -> None:
        self._replay.checking_seconds += trial.standing.checking_seconds
        if seconds := trial.call_seconds():
            self._model.learn(signature, seconds)

    def _for_all(self, found: Measurement) -> Findings:
        return [replace(found) for _ in self._roles.impls]

    def _fits(self, signature: Signature) -> bool:
        """A GPU refuses what it cannot hold. A host would swap, or kill some other program."""
        on_host = self._replay.settings.device == "cpu" or signature.host_side
        return not on_host or fits_in_memory(signature, bool(self._roles.checked))

    def _checking_cost(self, signature: Signature) -> float:
        seconds = len(self._roles.impls) * self._model.call_seconds(signature)
        seconds += interpreter_seconds(signature) if self._is_interpreted else 0
        return _CALLS_TO_CHECK * seconds

    def _timing_cost(self, signature: Signature) -> float:
        rows, calls = len(self._roles.rows), _CALLS_ALONE
        if rows > 1:
            calls = _CALLS_BEFORE_ROUNDS + stats.least_rounds(self._replay.comparisons)
        elif self._roles.checked:
            calls += 2 * _CALLS_TO_CHECK
        return rows * max(calls * self._model.call_seconds(signature), LEAST_SAMPLING)


def _needs_full_size(found: Iterable[Measurement]) -> bool:
    return any(each.reason == Reason.ONLY_FULL_SIZE for each in found)


def _was_left_out(found: Measurement) -> bool:
    return found.reason in _UNTIMED or is_over_budget(found.reason)


def _with_check(timed: Measurement, checked: Measurement) -> Measurement:
    """A row that passes its check is still skipped, as it has no time."""
    if not _was_left_out(timed) or _was_left_out(checked):
        return timed
    if checked.status is not Status.OK:
        return checked
    return replace(checked, status=timed.status, reason=timed.reason)
