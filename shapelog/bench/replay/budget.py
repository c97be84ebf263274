"""Sharing a replay's time between its signatures."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# The least and the most seconds of sampling for each implementation of a signature.
LEAST_SAMPLING, _MOST_SAMPLING = 0.05, 1.5
_PATIENCE = 5.0  # seconds that a first call always gets, since it may load a library


@dataclass(frozen=True)
class Allowance:
    """What one signature may take, in seconds."""

    total: float
    even_share: float  # of the time that is left
    sampling: float
    longest_call: float


class Budget:
    """Call `begin` and then `end` for each signature in turn."""

    def __init__(
        self,
        seconds: float,
        costs: Sequence[float],
        impls: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`costs` are the seconds that each signature is expected to need."""
        self._whole = self.remaining = seconds
        self._costs, self._impls, self._clock = costs, impls, clock
        self._left, self._later_cost = len(costs), sum(costs)
        self._began = 0.0
        self.needed = 0.0  # an estimate of the budget that would have fitted all so far

    def begin(self) -> Allowance:
        self._began = self._clock()
        self._later_cost -= self._costs[-self._left]
        even_share = self.remaining / self._left
        # One large call may take a tenth of the budget, or whatever the rest do not need.
        spare = self.remaining - self._later_cost
        total = min(self.remaining, max(self._whole / 10, even_share, spare))
        sampling = max(even_share / 2, self._impls * LEAST_SAMPLING)
        return Allowance(
            total=total,
            even_share=even_share,
            sampling=min(sampling, self._impls * _MOST_SAMPLING),
            longest_call=max(total / 2, _PATIENCE),
        )

    def end(self, cost: float, uncharged: float = 0.0) -> None:
        """`cost` is the best estimate now. `uncharged` seconds went on compiling or failing."""
        elapsed = self._clock() - self._began
        self.needed += max(cost, elapsed)
        # One unexpectedly slow implementation must not starve the rest.
        self.remaining -= min(elapsed - uncharged, max(cost, self.remaining / 2))
        self._left -= 1
