"""One signature, on every implementation: check the results, then take interleaved samples."""

import contextlib
import math
import random
import statistics
import time
from collections.abc import Iterator

from shapelog.bench.replay import stats
from shapelog.bench.replay.bench import FirstCall
from shapelog.bench.replay.checks import Checks
from shapelog.bench.replay.lineup import Lineup, StartAgain
from shapelog.bench.replay.outcomes import Checked, over_budget
from shapelog.bench.replay.pool import Pool
from shapelog.bench.replay.roles import Roles
from shapelog.bench.timers import Survey, timers_to_try
from shapelog.bench.timers.wall import calls_per_block
from shapelog.core.signature import Signature
from shapelog.process.workers import Ending

_MAX_ROUNDS = 1000
_ENOUGH_ROUNDS = 40  # before an interval's width is believed
_ROUNDS_PER_PROCESS = 6
_NARROW = 1.03  # sampling ends once every interval's ends are within this ratio
_ALONE_SECONDS = 0.25  # of sampling, when there is nothing to compare


class Trial:
    def __init__(
        self,
        pool: Pool,
        signature: Signature,
        comparisons: int,
        estimate: float,
        roles: Roles | None = None,
    ) -> None:
        """`estimate` is the seconds that one call should take."""
        self._pool, self._signature, self._comparisons = pool, signature, comparisons
        roles = roles or Roles.in_order(pool.impls)
        self._lineup = Lineup(pool, roles, patience=pool.settings.timeout + 10 * estimate)
        self.checks = Checks(self._lineup)
        self.measurements = self._lineup.measurements
        self._attempts = 0  # each has values of its own
        self._obstacles: dict[str, str] = {}  # why each timer that was tried cannot be used
        self._wall_seconds: dict[int, float] = {}  # kept when the workers are renewed
        self._first_seconds: float | None = None  # of the recorded op
        self._cut_off_seconds: float | None = None  # a guess, if that call was stopped

    @property
    def uncharged(self) -> float:
        """The seconds that went on compiling, counting instructions or failing."""
        return self._lineup.uncharged

    def run(self, sampling: float, longest_call: float) -> None:
        """Sample for about `sampling` seconds. Give up if the recorded op passes `longest_call`."""
        while self._lineup.timed():
            with contextlib.suppress(StartAgain):
                self._prepare(longest_call, check=True)
                if not self._pool.settings.check_only:
                    self._start_timers()
                    self._sample(sampling)
                    self.checks.after_timing()
                    self._describe()
                return

    def call_seconds(self) -> float | None:
        """What a call of the recorded op costs once it is warm, if this trial showed that."""
        for impl, found in zip(self._pool.impls, self.measurements, strict=True):
            if impl.traits.is_recorded_op and found.samples_us:
                return statistics.median(found.samples_us) / 1e6
        if self._pool.settings.device == "cpu":
            return self._cut_off_seconds or self._first_seconds
        return self._cut_off_seconds  # a GPU's first call is mostly loading and planning

    def _prepare(self, longest_call: float, check: bool) -> None:
        pool, inputs = self._pool, self._pool.scratch / "inputs.pt"
        loaded: list[int] = []  # one implementation of each bench that has the call
        self._attempts += 1
        if check:
            for index in self._lineup.running():
                self.measurements[index].checked = Checked.NONE
        for index in range(len(pool.impls)):
            if index not in self._lineup.running():
                continue
            if not any(pool.together(index, other) for other in loaded):
                if len(loaded) == 1:
                    with self._lineup.bench(loaded[0]) as bench:
                        bench.save_inputs(inputs)
                with self._lineup.bench(index) as bench:
                    bench.load(self._signature, inputs if loaded else None, self._attempts)
                if index not in self._lineup.running():
                    continue
                loaded.append(index)
            checking = check and self.checks.concern(index)
            if pool.impls[index].traits.is_recorded_op:
                self._first_recorded_call(index, checking, longest_call)
            else:
                self._first_call(index, checking)
            if checking and index > 0:
                self.checks.after_first_call(index)
        if check and len(pool.impls) > 1:
            self.checks.before_timing()
        pool.share_cores()

    def _first_call(self, index: int, checking: bool) -> None:
        """It may compile or tune itself first, which the budget does not pay for."""
        found, compiles = self.measurements[index], self._pool.impls[index].traits.compiles
        with self._lineup.bench(index, self._lineup.patience * (10 if compiles else 1)) as bench:
            first = self._note_first(index, bench.first_call(index, checking))
            self._lineup.uncharged += first.seconds
            if compiles and found.compile_seconds is None:
                found.compile_seconds = first.seconds

    def _note_first(self, index: int, first: FirstCall) -> FirstCall:
        found = self.measurements[index]
        found.reason = first.label
        found.with_forward, found.has_own_backward = first.with_forward, first.has_own_backward
        self.checks.seconds += first.checking_seconds
        return first

    def _first_recorded_call(self, index: int, checking: bool, longest_call: float) -> None:
        limit = self._lineup.patience  # once its cost is known, a long silence is a hang
        running = self._lineup.running()
        if self._first_seconds is None:
            limit = min(longest_call, limit)
        try:
            with self._lineup.bench(index, limit) as bench:
                first = self._note_first(index, bench.first_call(index, checking))
                self._first_seconds = self._first_seconds or first.seconds
        except StartAgain as lost:
            timed_out = getattr(lost.__cause__, "kind", None) is Ending.TIMEOUT
            if timed_out and limit < self._lineup.patience:
                self._cut_off_seconds = 2 * limit
                self._lineup.uncharged -= limit
                for each in running:
                    self.measurements[each] = over_budget(f"one call took over {limit:.0f} s")
            raise

    def _start_timers(self) -> None:
        """All get the same timer, since each timer has a bias of its own."""
        surveys: list[Survey] = []
        for index in self._lineup.timed():
            with self._lineup.bench(index) as bench:
                if survey := bench.survey(index):
                    surveys.append(survey)
        if not surveys:
            self._start_wall_clocks()
            return
        passed_over = []
        for timer in timers_to_try(self._pool.settings.timer, surveys):
            if timer not in self._obstacles and self._start_timer(timer):
                break
            passed_over.append(f"no {timer} timer, as {self._obstacles[timer]}")
        for index in self._lineup.timed():
            self.measurements[index].timer_fallback = "; ".join(passed_over) or None

    def _start_wall_clocks(self) -> None:
        for index in self._lineup.timed():
            if len(self._lineup.timed()) > 1:
                # A renewed worker needs these calls too. Its first few fault in new heap pages,
                # and do so alike after every fork, which would count against one side.
                with self._lineup.bench(index) as bench:
                    self._wall_seconds.setdefault(index, bench.wall_seconds(index))
        running, blocks = self._lineup.timed(), {}
        if len(running) > 1:
            sizes = calls_per_block([self._wall_seconds[index] for index in running])
            blocks = dict(zip(running, sizes, strict=True))
        for index in running:
            with self._lineup.bench(index) as bench:
                bench.start_wall_clock(index, blocks.get(index))

    def _start_timer(self, timer: str) -> bool:
        for index in self._lineup.timed():
            obstacle = None
            with self._lineup.bench(index) as bench:
                obstacle = bench.start_timer(index, timer)
            if obstacle is not None:
                self._obstacles[timer] = f"{self._pool.impls[index].name} {obstacle.reason}"
                if obstacle.spoils_process:
                    self._pool.restart(index)
                    raise StartAgain
                return False
        return True

    def _sample(self, seconds: float) -> None:
        running = self._lineup.timed()
        if len(running) == 1:
            [index] = running
            with self._lineup.bench(index) as bench:
                samples = bench.sample_alone(index, min(seconds, _ALONE_SECONDS))
                self.measurements[index].samples_us = samples
        elif running:
            for index, samples in self._take_turns(running, seconds).items():
                self.measurements[index].samples_us = samples

    def _take_turns(self, running: list[int], seconds: float) -> dict[int, list[float]]:
        samples: dict[int, list[float]] = {index: [] for index in running}
        # Seeded per signature, so that an ordering bias does not repeat.
        shuffler = random.Random(f"{self._pool.settings.seed} {self._signature.id}")
        self.checks.start_timing(stats.least_rounds(self._comparisons))
        for done in self._rounds(samples, seconds):
            self.checks.before_round(done)
            # Shuffled, so that none always inherits another's cache.
            order = shuffler.sample(running, len(running))
            if done % _ROUNDS_PER_PROCESS == 0 and self._pool.renew():
                self._prepare(math.inf, check=False)
                self.checks.forget_expected()
                self._start_timers()
                self._round(order)  # dropped: whichever goes first now is about 20% slow
            for index, sample in self._round(order).items():
                samples[index].append(sample)
        return samples

    def _round(self, order: list[int]) -> dict[int, float]:
        found = {}
        for index in order:
            if index in self._lineup.timed():
                with self._lineup.bench(index) as bench:
                    found[index] = bench.sample(index)
            if index not in found:
                raise StartAgain
        return found

    def _rounds(self, samples: dict[int, list[float]], seconds: float) -> Iterator[int]:
        """Stops on an interval's width, never on where it lies, which would bias the verdict."""
        first, *others = samples.values()
        deadline = time.monotonic() + seconds - self.checks.seconds
        for done in range(_MAX_ROUNDS):
            is_late = time.monotonic() - self.checks.seconds > deadline
            if done >= stats.least_rounds(self._comparisons) and is_late:
                return
            if done >= _ENOUGH_ROUNDS and done % 10 == 0:
                found = (stats.paired(first, other, self._comparisons, 0) for other in others)
                if all(speedup.high <= _NARROW * speedup.low for speedup in found):
                    return
            yield done

    def _describe(self) -> None:
        for index in self._lineup.timed():
            with self._lineup.bench(index) as bench:
                self.measurements[index].timing = bench.timing(index)
        if not self._pool.settings.instructions:
            return
        for index in self._lineup.timed():
            start = time.monotonic()
            with self._lineup.bench(index, 60 * self._lineup.patience) as bench:
                self.measurements[index].instructions_by_function = bench.count_instructions(index)
            self._lineup.uncharged += time.monotonic() - start
