"""The wall clock, for kernels that run on the CPU."""

import math
import time
from collections.abc import Sequence

from shapelog.bench.timers.base import BLOCK_SECONDS, Subject, Timing, sample_for

_MOST_CALLS = 1024  # in one block
_CALIBRATION_CALLS = 8  # on a busy host, several in a row can be cold or interrupted
_CALIBRATION_SECONDS = 0.1  # of calls at their fastest, which cuts that short for slow ones
_ALIKE = 4  # kernels within this factor of the first one's time get its block


def calls_per_block(call_seconds: Sequence[float]) -> list[int]:
    """For kernels that take turns. Those that are near in time get blocks of one length.

    A block starts with cold caches, so a longer one would make the same kernel seem faster.
    """
    first = call_seconds[0]
    sizes = []
    for seconds in call_seconds:
        deciding = first if first / _ALIKE <= seconds <= first * _ALIKE else seconds
        sizes.append(min(math.ceil(BLOCK_SECONDS / max(deciding, 1e-9)), _MOST_CALLS))
    return sizes


def warm_seconds(subject: Subject) -> float:
    """The least that a call took, of a few."""
    least = math.inf
    with subject.context():
        for done in range(1, _CALIBRATION_CALLS + 1):
            least = min(least, _block(subject, 1))
            if done * least > _CALIBRATION_SECONDS:
                break
    return least


def _block(subject: Subject, calls: int) -> float:
    """Seconds per call."""
    run, restore, clock = subject.run, subject.restore, time.perf_counter
    if restore is None:
        start = clock()
        for _ in range(calls):
            run()
        return (clock() - start) / calls
    spent = 0.0
    for _ in range(calls):
        restore()
        start = clock()
        run()
        spent += clock() - start
    return spent / calls


class WallTimer:
    """The host's clock, around a block of calls."""

    def __init__(self, subject: Subject, calls: int | None, call_seconds: float) -> None:
        """`calls` make a block. `call_seconds` is about what one takes, or 0 if that is unknown."""
        self._subject, self._calls, self._call_seconds = subject, calls, call_seconds
        self._name = "wall clock, warm cache"

    def sample(self) -> float:
        if self._calls is None:
            [self._calls] = calls_per_block([warm_seconds(self._subject)])
        with self._subject.context():
            if self._calls > 1:
                _block(self._subject, 1)  # the process has just woken up
            return _block(self._subject, self._calls) * 1e6

    def sample_alone(self, seconds: float) -> list[float]:
        if self._subject.restore:  # which torch's `Timer` would time too
            return sample_for(self, seconds, time.monotonic)
        import torch.utils.benchmark

        self._name = "Timer.blocked_autorange, warm cache"
        timer = torch.utils.benchmark.Timer(
            "run()",
            timer=time.perf_counter,
            globals={"run": self._subject.run},
            num_threads=torch.get_num_threads(),
        )
        samples: list[float] = []
        with self._subject.context():
            while len(samples) < 3:
                least = max(seconds, 2.5 * min(samples, default=self._call_seconds))
                samples += timer.blocked_autorange(min_run_time=least).times
        return [sample * 1e6 for sample in samples]

    def timing(self) -> Timing:
        return Timing(self._name)
