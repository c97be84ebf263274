"""From samples to verdicts, assuming nothing about how the noise is distributed."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

RISK = 0.01  # that any interval of a whole replay misses its true speed-up
_DRIFT = 0.1


@dataclass(frozen=True)
class Speedup:
    """The baseline's time over the other's: above 1 is faster."""

    value: float
    low: float
    high: float
    verdict: str


def quantile(samples: Sequence[float], share: float) -> float:
    ordered, place = sorted(samples), share * (len(samples) - 1)
    below, above = ordered[math.floor(place)], ordered[math.ceil(place)]
    return below + (above - below) * (place % 1)


def iqr(samples: Sequence[float]) -> float:
    return quantile(samples, 0.75) - quantile(samples, 0.25)


def least_rounds(comparisons: int) -> int:
    """With fewer pairs, even a clean sweep could be chance."""
    return math.ceil(math.log2(2 * comparisons / RISK))


@functools.cache
def _outliers_allowed(pairs: int, comparisons: int) -> int:
    """The sign test: how many ratios may lie past each end of the interval. -1 if it is endless."""
    allowed, tail = -1, 1
    while tail / 2**pairs <= RISK / comparisons / 2:  # Bonferroni's share of the risk
        allowed += 1
        tail += math.comb(pairs, allowed + 1)
    return allowed


def paired(
    baseline: Sequence[float],
    other: Sequence[float],
    comparisons: int,
    min_effect: float,
    bias: float = 0,
) -> Speedup:
    """The median ratio of samples taken side by side, so that what slows both cancels out.

    `bias` is how far every pair may be off in one direction. It widens the interval.
    """
    ratios = sorted(a / b for a, b in zip(baseline, other, strict=True))
    cut = _outliers_allowed(len(ratios), comparisons)
    low, high = (ratios[cut], ratios[-1 - cut]) if cut >= 0 else (0.0, math.inf)
    low, high = low / (1 + bias), high * (1 + bias)
    value = statistics.median(ratios)
    certain = low > 1 or high < 1
    return Speedup(value, low, high, _verdict(value, value, min_effect) if certain else "same")


def unpaired(old: Sequence[float], new: Sequence[float], min_effect: float) -> Speedup:
    """For separate processes, which differ by more than their own samples show.

    So the middle 80% of each side's samples must lie `min_effect` clear of the other's.
    """
    low, high = quantile(old, 0.1) / quantile(new, 0.9), quantile(old, 0.9) / quantile(new, 0.1)
    value = statistics.median(old) / statistics.median(new)
    return Speedup(value, low, high, _verdict(low, high, min_effect))


def _verdict(low: float, high: float, min_effect: float) -> str:
    return "faster" if low > 1 + min_effect else "slower" if 1 / high > 1 + min_effect else "same"


def drifts(samples: Sequence[float]) -> bool:
    """Whether the last third of the samples lies clear of the first, as when a GPU throttles."""
    third = len(samples) // 3
    if third < 3:
        return False
    return unpaired(samples[:third], samples[-third:], _DRIFT).verdict != "same"
