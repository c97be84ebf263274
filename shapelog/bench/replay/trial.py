"""One signature, on every implementation: check the results, then take interleaved samples."""

import contextlib
import functools
import math
import random
import statistics
import time
from collections.abc import Iterator

from shapelog.bench.replay import stats
from shapelog.bench.replay.checks import Checks
from shapelog.bench.replay.outcomes import Checked, FirstCall, Measurement, Scope
from shapelog.bench.replay.pool import Pool
from shapelog.bench.replay.roles import Roles
from shapelog.bench.replay.standing import Standing, StartAgain
from shapelog.bench.timers import Survey, timers_to_try
from shapelog.bench.timers.wall import calls_per_block
from shapelog.core.signature import Signature
from shapelog.process.workers import WorkerFailure

_MAX_ROUNDS = 1000
_ENOUGH_ROUNDS = 40  # before an interval's width is believed
_ROUNDS_PER_PROCESS = 6
_NARROW = 1.03  # sampling ends once every interval's ends are within this ratio
_ALONE_SECONDS = 0.25  # of sampling, when there is nothing to compare


class Trial:
    """It runs beside its kernels, in the worker, unless they are in several interpreters."""

    def __init__(
        self,
        pool: Pool,
        signature: Signature,
        comparisons: int,
        estimate: float,
        roles: Roles | None = None,
        scope: Scope | None = None,
    ) -> None:
        """`estimate` is the seconds that one call should take."""
        self._pool, self._signature, self._comparisons = pool, signature, comparisons
        roles = roles or Roles.in_order(pool.impls)
        scope = scope or Scope(is_timed=not pool.settings.check_only)
        self.standing = Standing.at_start(roles, pool.settings.timeout + 10 * estimate, scope)
        self._turn = functools.partial(pool.turn, self.standing)
        self._checks = Checks(pool, self.standing, roles.checked)
        self._wall_seconds: dict[int, float] = {}  # kept when the workers are renewed

    @property
    def measurements(self) -> list[Measurement]:
        return self.standing.measurements

    def run(self, sampling: float, longest_call: float) -> None:
        """Sample for about `sampling` seconds. Give up if the recorded op passes `longest_call`."""
        standing = self.standing
        while standing.timed() and not standing.is_finished:
            task = self._signature, self._comparisons, self._checks.checked, sampling, longest_call
            try:
                if not self._pool.hand_over(standing, *task):
                    self.attempt(sampling, longest_call)
            except WorkerFailure as failure:
                standing.blame(failure)
            if standing.spoiled is not None:
                self._pool.restart(standing.spoiled)
                standing.spoiled = None

    def attempt(self, sampling: float, longest_call: float) -> None:
        """From the start, with those that are still in the running, until one of them is lost."""
        with contextlib.suppress(StartAgain):
            self._prepare(longest_call, check=True)
            if self.standing.scope.is_timed:
                self._start_timers()
                self._sample(sampling)
                self._checks.after_timing()
                self._describe()
            self.standing.is_finished = True

    def call_seconds(self) -> float | None:
        """What a call of the recorded op costs once it is warm, if this trial showed that."""
        for impl, found in zip(self._pool.impls, self.measurements, strict=True):
            if impl.traits.is_recorded_op and found.samples_us:
                return statistics.median(found.samples_us) / 1e6
        if self._pool.settings.device == "cpu":
            return self.standing.cut_off_seconds or self.standing.first_seconds
        return None

    def _prepare(self, longest_call: float, check: bool) -> None:
        pool, inputs = self._pool, self._pool.scratch / "inputs.pt"
        loaded: list[int] = []  # one implementation of each bench that has the call
        self.standing.attempts += 1
        if check:
            for index in self.standing.running():
                self.measurements[index].checked = Checked.NONE
        for index in range(len(pool.impls)):
            if index not in self.standing.running():
                continue
            if not any(pool.together(index, other) for other in loaded):
                if len(loaded) == 1:
                    with self._turn(loaded[0]) as bench:
                        bench.save_inputs(inputs)
                with self._turn(index) as bench:
                    source, standing = inputs if loaded else None, self.standing
                    bench.load(self._signature, source, standing.attempts, standing.scope)
                if index not in self.standing.running():
                    continue
                loaded.append(index)
            checking = check and self._checks.concern(index)
            if pool.impls[index].traits.is_recorded_op:
                self._first_recorded_call(index, checking, longest_call)
            else:
                self._first_call(index, checking)
            if checking and index > 0:
                self._checks.after_first_call(index)
        if check and len(pool.impls) > 1 and not self.standing.scope.only_normal:
            self._checks.before_timing()
        pool.share_cores()

    def _first_call(self, index: int, checking: bool) -> None:
        """It may compile or tune itself first, which the budget does not pay for."""
        found, compiles = self.measurements[index], self._pool.impls[index].traits.compiles
        with self._turn(index, self.standing.patience * (10 if compiles else 1)) as bench:
            first = self._note_first(index, bench.first_call(index, checking))
            is_interpreted = first.launches.count > 0
            spent = first.launches.compile_seconds if is_interpreted else first.seconds
            self.standing.uncharged += spent
            if compiles and found.compile_seconds is None:
                found.compile_seconds = first.seconds

    def _note_first(self, index: int, first: FirstCall) -> FirstCall:
        found = self.measurements[index]
        found.reason, found.launches = first.label, first.launches
        found.with_forward, found.has_own_backward = first.with_forward, first.has_own_backward
        self.standing.checking_seconds += first.checking_seconds
        return first

    def _first_recorded_call(self, index: int, checking: bool, longest_call: float) -> None:
        standing, on_cpu = self.standing, self._pool.settings.device == "cpu"
        # A GPU's first call is mostly loading and planning, which says nothing of its cost.
        is_budgeted = on_cpu and standing.first_seconds is None and longest_call < standing.patience
        with self._turn(index, longest_call if is_budgeted else None, (), is_budgeted) as bench:
            first = self._note_first(index, bench.first_call(index, checking))
            standing.first_seconds = standing.first_seconds or first.seconds
            standing.uncharged += 0 if on_cpu else first.seconds

    def _start_timers(self) -> None:
        """All get the same timer, since each timer has a bias of its own."""
        surveys: list[Survey] = []
        for index in self.standing.timed():
            with self._turn(index) as bench:
                if survey := bench.survey(index):
                    surveys.append(survey)
        if not surveys:
            self._start_wall_clocks()
            return
        passed_over = []
        for timer in timers_to_try(self._pool.settings.timer, surveys):
            if timer not in self.standing.obstacles and self._start_timer(timer):
                break
            passed_over.append(f"no {timer} timer, as {self.standing.obstacles[timer]}")
        for index in self.standing.timed():
            self.measurements[index].timer_fallback = "; ".join(passed_over) or None

    def _start_wall_clocks(self) -> None:
        for index in self.standing.timed():
            if len(self.standing.timed()) > 1:
                # A renewed worker needs these calls too. Its first few fault in new heap pages,
                # and do so alike after every fork, which would count against one side.
                with self._turn(index) as bench:
                    self._wall_seconds.setdefault(index, bench.wall_seconds(index))
        running, blocks = self.standing.timed(), {}
        if len(running) > 1:
            sizes = calls_per_block([self._wall_seconds[index] for index in running])
            blocks = dict(zip(running, sizes, strict=True))
        for index in running:
            with self._turn(index) as bench:
                bench.start_wall_clock(index, blocks.get(index))

    def _start_timer(self, timer: str) -> bool:
        for index in self.standing.timed():
            obstacle = None
            with self._turn(index) as bench:
                obstacle = bench.start_timer(index, timer)
            if obstacle is not None:
                self.standing.obstacles[timer] = f"{self._pool.impls[index].name} {obstacle.reason}"
                if obstacle.spoils_process:
                    self.standing.spoiled = index
                    raise StartAgain
                return False
        return True

    def _sample(self, seconds: float) -> None:
        running = self.standing.timed()
        if len(running) == 1:
            [index] = running
            with self._turn(index) as bench:
                samples = bench.sample_alone(index, min(seconds, _ALONE_SECONDS))
                self.measurements[index].samples_us = samples
        elif running:
            for index, samples in self._take_turns(running, seconds).items():
                self.measurements[index].samples_us = samples

    def _take_turns(self, running: list[int], seconds: float) -> dict[int, list[float]]:
        samples: dict[int, list[float]] = {index: [] for index in running}
        # Seeded per signature, so that an ordering bias does not repeat.
        shuffler = random.Random(f"{self._pool.settings.seed} {self._signature.id}")
        self._checks.start_timing(stats.least_rounds(self._comparisons))
        for done in self._rounds(samples, seconds):
            self._checks.before_round(done)
            # Shuffled, so that none always inherits another's cache.
            order = shuffler.sample(running, len(running))
            if done % _ROUNDS_PER_PROCESS == 0 and self._pool.renew():
                self._prepare(math.inf, check=False)
                self._checks.forget_expected()
                self._start_timers()
                self._round(order)  # dropped: whichever goes first now is about 20% slow
            for index, sample in self._round(order).items():
                samples[index].append(sample)
        return samples

    def _round(self, order: list[int]) -> dict[int, float]:
        found = {}
        for index in order:
            if index in self.standing.timed():
                with self._turn(index) as bench:
                    found[index] = bench.sample(index)
            if index not in found:
                raise StartAgain
        return found

    def _rounds(self, samples: dict[int, list[float]], seconds: float) -> Iterator[int]:
        """Stops on an interval's width, never on where it lies, which would bias the verdict."""
        first, *others = samples.values()
        deadline = time.monotonic() + seconds - self.standing.checking_seconds
        for done in range(_MAX_ROUNDS):
            is_late = time.monotonic() - self.standing.checking_seconds > deadline
            if done >= stats.least_rounds(self._comparisons) and is_late:
                return
            if done >= _ENOUGH_ROUNDS and done % 10 == 0:
                found = (stats.paired(first, other, self._comparisons, 0) for other in others)
                if all(speedup.high <= _NARROW * speedup.low for speedup in found):
                    return
            yield done

    def _describe(self) -> None:
        for index in self.standing.timed():
            with self._turn(index) as bench:
                self.measurements[index].timing = bench.timing(index)
        if not self._pool.settings.instructions:
            return
        for index in self.standing.timed():
            start = time.monotonic()
            with self._turn(index, 60 * self.standing.patience) as bench:
                self.measurements[index].instructions_by_function = bench.count_instructions(index)
            self.standing.uncharged += time.monotonic() - start
