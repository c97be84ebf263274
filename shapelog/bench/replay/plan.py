"""A whole replay: each signature in turn, within the budget."""

import functools
import shutil
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shapelog._util.errors import ShapeLogError
from shapelog._util.spelling import setting
from shapelog.bench.replay import stats
from shapelog.bench.replay.budget import LEAST_SAMPLING, Budget
from shapelog.bench.replay.cost_model import CostModel
from shapelog.bench.replay.impls import Impl, parse_impl
from shapelog.bench.replay.outcomes import Measurement, over_budget
from shapelog.bench.replay.pool import Pool, open_pool
from shapelog.bench.replay.results import Result, add_peak_share, results_of
from shapelog.bench.replay.roles import Roles, assign_roles
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.trial import Trial
from shapelog.core.signature import Signature
from shapelog.process.workers.gpus import real_device
from shapelog.process.workers.imports import source_files
from shapelog.query.calls import CallStats
from shapelog.rebuild.retarget import float_dtype, retarget

# The calls that a signature costs each implementation, at least.
_CALLS_TO_CHECK = 7  # one on each kind of input, making those, and comparing
_CALLS_ALONE = 6  # making its inputs, warming up, and three samples
_CALLS_BEFORE_ROUNDS = 4
_VALGRIND = ("valgrind", "callgrind_control", "callgrind_annotate")


class Replay:
    """The plan of a replay, which `results` carries out. `impls` are those that have rows."""

    def __init__(
        self,
        calls: Sequence[CallStats],
        impls: Sequence[Impl],
        settings: Settings,
        reference: Impl | None = None,
    ) -> None:
        """`reference` stands in for `settings.check_against`, where that cannot name it."""
        settings = replace(settings, device=real_device(settings.device))
        if reference is None and settings.check_against is not None:
            reference = parse_impl(settings.check_against)
        self._roles = roles = assign_roles(impls, reference, settings.check_only)
        self.impls = impls = [roles.impls[index] for index in roles.rows]
        self.calls, self.settings, self.reference = calls, settings, roles.impls[0]
        _refuse_conflicts(roles, settings)
        dtype = settings.dtype and float_dtype(settings.dtype)
        self.signatures = [
            replace(retarget(call.signature, None, dtype), in_training=call.in_training)
            for call in calls
        ]
        self._comparisons = max(len(calls) * (len(impls) - 1), 1)
        self.environment: dict[str, Any] = {}
        self.seconds_needed = 0.0  # an estimate, for every signature to be timed
        self.checking_seconds = 0.0
        # It grows as the workers start, by all that these files import and include.
        self.files_read: list[Path] = [file for impl in roles.impls for file in impl.files]
        self.files_read += [file for name in settings.imports for file in source_files(name)]

    def results(self) -> Generator[list[Result], None, None]:
        """For each signature, a result per implementation. Closing this stops the workers."""
        if not self.calls:
            return
        with open_pool(self._roles.impls, self.settings) as pool:
            self.environment = self._environment(pool)
            for started in pool.started.values():
                self.files_read += map(Path, started.files_read)
            model = CostModel(self.settings.device, functools.cache(pool.probe))
            costs = [self._cost(model, signature) for signature in self.signatures]
            budget = Budget(self.settings.budget, costs, len(self.impls))
            for call, signature in zip(self.calls, self.signatures, strict=True):
                found = self._measure(signature, pool, model, budget)
                self.seconds_needed = budget.needed
                results = results_of(
                    call, signature, self.impls, found, self._comparisons, self.settings
                )
                for result in results:
                    add_peak_share(result, signature, self.environment)
                yield results

    def _measure(
        self, signature: Signature, pool: Pool, model: CostModel, budget: Budget
    ) -> list[Measurement]:
        allowance, cost = budget.begin(), self._cost(model, signature)
        if cost > allowance.total:
            budget.end(cost)
            return [over_budget(f"it needs about {cost:.2g} s") for _ in self.impls]
        estimate = model.call_seconds(signature)
        trial = Trial(pool, signature, self._comparisons, estimate, self._roles)
        trial.run(allowance.sampling, allowance.longest_call)
        self.checking_seconds += trial.standing.checking_seconds
        if seconds := trial.call_seconds():
            model.learn(signature, seconds)
        budget.end(self._cost(model, signature), trial.standing.uncharged)
        return [trial.measurements[index] for index in self._roles.rows]

    def _cost(self, model: CostModel, signature: Signature) -> float:
        call_seconds = model.call_seconds(signature)
        if self.settings.check_only:
            return len(self.impls) * _CALLS_TO_CHECK * call_seconds
        calls = _CALLS_ALONE
        if len(self.impls) > 1:
            calls = _CALLS_BEFORE_ROUNDS + stats.least_rounds(self._comparisons)
        elif self._roles.checked:
            calls += 2 * _CALLS_TO_CHECK
        return len(self.impls) * max(calls * call_seconds, LEAST_SAMPLING)

    def _environment(self, pool: Pool) -> dict[str, Any]:
        """That of the baseline's worker, and where another interpreter's differs, that too."""
        base = pool.started[self.impls[0].python].environment
        differing = {
            f"{name} of {impl.name}": value
            for impl in self.impls
            for name, value in pool.started[impl.python].environment.items()
            if value != base[name]
        }
        return {**base, **differing}


def _refuse_conflicts(roles: Roles, settings: Settings) -> None:
    def refuse(name: str, cause: str) -> None:
        if getattr(settings, name) != getattr(Settings, name):
            raise ShapeLogError(f"{setting(name)} {cause}")

    for name in ("fail_slower", "instructions", "timer") if settings.check_only else ():
        refuse(name, f"needs times, and {setting('check_only', True)} takes none; leave one out")
    for name in ("fail_slower", "min_coverage") if len(roles.rows) == 1 else ():
        refuse(name, f"needs two implementations; name both with {setting('impls')}")
    if any(impl.python for impl in roles.impls):
        refuse("in_process", "cannot run python:PATH, which needs a process; leave it out")
    if settings.device != "cuda":
        refuse("timer", "is for a GPU; on a CPU, leave it out")
    if settings.device != "cpu":
        refuse("instructions", f"counts a CPU's instructions; add {setting('device', 'cpu')}")
    if not all(map(shutil.which, _VALGRIND)):
        refuse("instructions", "needs valgrind; install it, as by `apt install valgrind`")
