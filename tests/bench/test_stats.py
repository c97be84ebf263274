"""The statistics, on synthetic samples."""

import math
import random

import pytest

from shapelog.bench.replay import stats


def noisy_pairs(rng, slowdown, rounds=60):
    """A machine whose speed wanders by 3×, with jitter and one-sided spikes on each sample."""

    def sample(cost, speed):
        return cost * speed * rng.lognormvariate(0, 0.02) * (5 if rng.random() < 0.05 else 1)

    speeds = [rng.uniform(1, 3) for _ in range(rounds)]
    return [sample(1, speed) for speed in speeds], [sample(slowdown, speed) for speed in speeds]


@pytest.mark.parametrize(
    ("slowdown", "verdict"), [(1, "same"), (1.01, "same"), (1.1, "slower"), (0.9, "faster")]
)
def test_verdicts_hold_through_noise(slowdown, verdict):
    rng = random.Random(0)
    found = [stats.paired(*noisy_pairs(rng, slowdown), 100, 0.03) for _ in range(100)]
    assert {speedup.verdict for speedup in found} == {verdict}
    assert all(speedup.low < 1 / slowdown < speedup.high for speedup in found)


def test_intervals_miss_about_as_often_as_promised():
    rng = random.Random(1)
    found = [stats.paired(*noisy_pairs(rng, 1, 40), 1, 0) for _ in range(4000)]
    assert 0.002 < sum(speedup.verdict != "same" for speedup in found) / 4000 <= stats.RISK


def test_the_interval_is_the_sign_tests():
    # P(at most 3 of 20) = 0.0013 and P(at most 4) = 0.0059, against 0.005 on each side.
    found = stats.paired(range(1, 21), [1] * 20, 1, 0)
    assert (found.low, found.value, found.high) == (4, 10.5, 17)


def test_a_possible_bias_hides_differences_within_it():
    verdicts = [
        stats.paired([1] * 40, [slowdown] * 40, 1, 0.03, 0.05).verdict for slowdown in (1.04, 1.1)
    ]
    assert verdicts == ["same", "slower"]


def test_more_comparisons_widen_the_interval():
    pairs = noisy_pairs(random.Random(2), 1)
    one, many = (stats.paired(*pairs, comparisons, 0) for comparisons in (1, 1000))
    assert many.low < one.low < one.high < many.high


@pytest.mark.parametrize("comparisons", [1, 7, 1000])
def test_too_few_rounds_give_no_verdict(comparisons):
    least = stats.least_rounds(comparisons)
    enough, few = (stats.paired([2] * n, [1] * n, comparisons, 0) for n in (least, least - 1))
    assert (enough.verdict, few.verdict, few.high) == ("faster", "unclear", math.inf)


def test_separate_runs_need_a_larger_difference():
    old = [1.0, 1.01, 1.02] * 10
    verdicts = [
        stats.unpaired(old, [t * factor for t in old], 0.25).verdict for factor in (1.2, 1.5, 0.5)
    ]
    assert verdicts == ["same", "slower", "faster"]


@pytest.mark.parametrize(
    ("low", "high", "min_effect", "verdict"),
    [
        (0.47, 1.48, 0.03, "unclear"),
        (0.89, 1.01, 0.03, "unclear"),
        (0.99, 1.11, 0.03, "unclear"),
        (0.91, 1.09, 0.03, "same"),
        (0.8, 1.2, 0.25, "same"),
        (0.7, 1.2, 0.25, "unclear"),
        (0.47, 0.99, 0.03, "slower"),
    ],
)
def test_a_wide_interval_that_holds_1_is_unclear(low, high, min_effect, verdict):
    found = stats.paired([low] * 10 + [high] * 10, [1] * 20, 1, min_effect)
    assert (found.low, found.high, found.verdict) == (low, high, verdict)


def test_a_throttling_device_drifts_and_a_spike_does_not():
    assert stats.drifts([1 + step / 60 for step in range(30)])
    assert not stats.drifts([*[1.0, 1.05] * 15, 9.0])
