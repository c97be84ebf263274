"""Observing calls from inside a timer's own loop, so that what is checked is what is timed."""

import contextlib
import random
from collections.abc import Callable
from typing import Any

from shapelog.bench.correctness.memory import Arena
from shapelog.bench.correctness.outcome import Observation, Outcome, poison
from shapelog.bench.replay.worker.kernels import Kernel
from shapelog.bench.timers import CannotTime, Timer

Observe = Callable[[Arena], Observation]


class Tap:
    """Every timed call goes through `run`, so a kernel cannot tell those that are observed."""

    def __init__(self, kernel: Kernel, arena: Arena, observe: Observe) -> None:
        self.kernel = kernel
        self._arena, self._observe = arena, observe
        self._calls = self._calls_in_a_sample = 0
        self._observed = range(0)
        self._outcomes: list[Outcome] = []

    def run(self) -> Any:
        self._calls += 1
        observation = None
        if self._calls in self._observed:
            self._arena.restore()
            observation = self._observe(self._arena)
        result = self.kernel.run()
        if observation is not None:
            self._outcomes.append(observation.outcome(result))
        return result

    def sample(self, timer: Timer) -> float:
        before = self._calls
        sample = timer.sample()
        self._calls_in_a_sample = self._calls - before
        return sample

    def outcomes(self, timer: Timer, count: int, from_the_first: bool) -> list[Outcome]:
        """Of calls in a row, in samples that are then thrown away."""
        skipped = 0 if from_the_first else random.randrange(max(self._calls_in_a_sample, 1))
        start = self._calls + 1 + skipped
        self._observed, self._outcomes = range(start, start + count), []
        while len(self._outcomes) < count:
            before = self._calls
            with contextlib.suppress(CannotTime):  # the profiler may trip over our own kernels
                timer.sample()
            if self._calls == before:
                raise CannotTime("is no longer called by its timer")
        outcomes, self._outcomes = self._outcomes, []
        return outcomes


class GraphTap:
    """A CUDA graph calls no Python. It writes again to the results that it was captured with."""

    def __init__(self, kernel: Kernel, arena: Arena, observe: Observe) -> None:
        self._kernel, self._arena, self._observe = kernel, arena, observe
        self._result: Any = None

    def run(self) -> Any:
        self._result = None  # so that its memory can serve this call
        self._result = self._kernel.run()
        return self._result

    def outcomes(self, timer: Timer, count: int) -> list[Outcome]:
        poison(self._arena, self._result)
        outcomes = []
        for _ in range(count):
            observation = self._observe(self._arena)
            timer.sample()
            outcomes.append(observation.outcome(self._result))
        return outcomes
