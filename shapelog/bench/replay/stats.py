"""From samples to verdicts, assuming nothing about how the noise is distributed."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

RISK = 0.01  # that any interval of a whole replay misses its true speed-up
CLEAR_WITHIN = 0.1  # an interval that holds 1 and reaches further than this says too little
# How far two replays of one kernel differ, beyond what their samples show. It is measured by
# scripts/bench/verdicts.py.
RUN_MARGIN = 0.06
_DRIFT = 0.1


class Verdict(StrEnum):
    """What the samples say about a speed-up. `unclear` means that they could not tell."""

    FASTER = "faster"
    SLOWER = "slower"
    SAME = "same"
    UNCLEAR = "unclear"


@dataclass(frozen=True)
class Speedup:
    """The baseline's time over the other's: above 1 is faster."""

    value: float
    low: float
    high: float
    verdict: Verdict


def _outer_quantiles(samples: Sequence[float], parts: int) -> tuple[float, float]:
    """The first and the last of the points that cut the samples into equal parts."""
    if len(samples) == 1:  # which Python before 3.13 refuses
        return samples[0], samples[0]
    cuts = statistics.quantiles(samples, n=parts, method="inclusive")
    return cuts[0], cuts[-1]


def iqr(samples: Sequence[float]) -> float:
    low, high = _outer_quantiles(samples, 4)
    return high - low


def least_rounds(comparisons: int) -> int:
    """With fewer pairs, even a clean sweep could be chance."""
    return math.ceil(math.log2(2 * comparisons / RISK))


@functools.cache
def _outliers_allowed(pairs: int, comparisons: int) -> int:
    """The sign test: how many ratios may lie past each end of the interval. -1 if it is endless."""
    allowed, ways, tail = -1, 1, 1
    while tail / 2**pairs <= RISK / comparisons / 2:  # Bonferroni's share of the risk
        allowed += 1
        ways = ways * (pairs - allowed) // (allowed + 1)
        tail += ways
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
    return _speedup(statistics.median(ratios), low / (1 + bias), high * (1 + bias), min_effect)


def unpaired(old: Sequence[float], new: Sequence[float], min_effect: float) -> Speedup:
    """The ratio of two separate runs' medians.

    The interval is what their samples allow. Runs differ by more, which `min_effect` must cover.
    """
    old_low, old_high = _median_bounds(old)
    new_low, new_high = _median_bounds(new)
    value = statistics.median(old) / statistics.median(new)
    return _speedup(value, old_low / new_high, old_high / new_low, min_effect)


def _median_bounds(samples: Sequence[float]) -> tuple[float, float]:
    """By the sign test, or the whole range of samples that are too few for it."""
    ordered, cut = sorted(samples), max(_outliers_allowed(len(samples), 1), 0)
    return ordered[cut], ordered[-1 - cut]


def _speedup(value: float, low: float, high: float, min_effect: float) -> Speedup:
    verdict = Verdict.SAME
    if low <= 1 <= high:
        reach = max(CLEAR_WITHIN, min_effect)
        if low < 1 - reach or high > 1 + reach:
            verdict = Verdict.UNCLEAR
    elif value > 1 + min_effect:
        verdict = Verdict.FASTER
    elif 1 / value > 1 + min_effect:
        verdict = Verdict.SLOWER
    return Speedup(value, low, high, verdict)


def drifts(samples: Sequence[float]) -> bool:
    """Whether the last third of the samples lies clear of the first, as when a GPU throttles."""
    third = len(samples) // 3
    if third < 3:
        return False
    first_low, first_high = _outer_quantiles(samples[:third], 10)
    last_low, last_high = _outer_quantiles(samples[-third:], 10)
    return max(first_low / last_high, last_low / first_high) > 1 + _DRIFT
