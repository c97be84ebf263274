"""Taking turns, and sharing out the budget, on stand-ins for the benches and the clock."""

import contextlib
from pathlib import Path

import pytest
import torch

from shapelog import ShapeLog
from shapelog.bench.replay.budget import Budget
from shapelog.bench.replay.impls import Impl
from shapelog.bench.replay.outcomes import Checked, FirstCall, Judgement, Status
from shapelog.bench.replay.pool import Pool
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.trial import Trial
from shapelog.bench.timers.wall import calls_per_block


class ColdPool(Pool):
    """Two like kernels, and their bench. The first sample after a renewal takes twice as long.

    The second kernel's new worker is slow as well, until its heap is warm.
    """

    scratch = Path()

    def __init__(self):
        impls = Impl("aten", "aten"), Impl("other", "aten", python="other")
        super().__init__(impls, Settings(device="cpu"))
        self.cold, self.sampled, self.blocks = False, [], set()
        self.cold_heaps = set()

    def nothing(self, *_):
        return None

    _start = load = save_inputs = save_outputs = survey = timing = nothing
    next_kind = new_timed_values = load_inputs = observe_in_timer = nothing

    def using(self, index, timeout):
        return contextlib.nullcontext(self)

    def first_call(self, index, checking):
        return FirstCall(1e-4)

    def check(self, index, outputs):
        return Judgement(Status.OK, Checked.FULL)

    def wall_seconds(self, index):
        self.cold_heaps.discard(index)
        return (0.9e-3, 1.1e-3)[index]  # as noise may have it

    def start_wall_clock(self, index, calls):
        self.blocks.add(calls)

    def sample(self, index):
        self.sampled.append(index)
        was_cold, self.cold = self.cold, False
        return 200.0 if was_cold or index in self.cold_heaps else 100.0

    def renew(self):
        self.cold, self.cold_heaps = True, {1}
        return True


def sampled(rows):
    with ShapeLog(specific_ops="mm") as log:
        torch.ones(rows, 2) @ torch.ones(2, 2)
    [signature] = log.logs["aten.mm.default"]
    trial = Trial(pool := ColdPool(), signature, comparisons=1, estimate=0)
    trial.run(sampling=60, longest_call=60)
    assert pool.blocks == {2}
    return [found.samples_us for found in trial.measurements], pool.sampled


def test_new_workers_are_warmed_up_and_their_first_samples_are_dropped():
    samples, _ = sampled(2)
    assert samples == [[100.0] * 40] * 2


def test_each_signature_has_a_running_order_of_its_own():
    assert sampled(2)[1] == sampled(2)[1] != sampled(3)[1]


def test_kernels_that_are_near_in_time_get_blocks_of_one_length():
    assert calls_per_block([300e-6, 450e-6, 200e-6, 0.5, 1e-7]) == [4, 4, 4, 1, 1024]


def spend(seconds, costs, taken=None, uncharged=0.0):
    """What each signature is allowed. Those that fit take their cost, or else `taken`."""
    now = 0.0
    budget = Budget(seconds, costs, impls=2, clock=lambda: now)
    allowances = []
    for cost, elapsed in zip(costs, taken or costs, strict=True):
        allowances.append(budget.begin())
        fits = cost <= allowances[-1].total
        now += elapsed + uncharged if fits else 0
        budget.end(cost, uncharged if fits else 0)
    return allowances, budget


def test_a_large_call_may_take_what_the_rest_do_not_need():
    allowances, budget = spend(40, [30, 2, 2])
    assert [each.total for each in allowances] == [36, 8, 8] and budget.remaining == 6


def test_a_call_that_would_starve_the_rest_is_left_out_and_counted():
    allowances, budget = spend(40, [30] + [1] * 19)
    assert allowances[0].total == 21 and all(each.total >= 1 for each in allowances[1:])
    assert (budget.remaining, budget.needed) == (21, 49)


def test_when_nothing_is_spare_a_call_still_gets_a_tenth():
    assert spend(40, [3] * 100)[0][0].total == 4


def test_a_surprise_costs_at_most_half_of_what_is_left():
    allowances, budget = spend(40, [1, 1], taken=[500, 1])
    assert allowances[1].total == 20 and budget.needed == 501


def test_compiling_is_not_charged():
    assert spend(40, [1, 1], uncharged=100)[1].remaining == 38


@pytest.mark.parametrize(("seconds", "sampling"), [(0.5, 0.1), (20, 1), (1000, 3)])
def test_sampling_takes_half_an_even_share_within_limits(seconds, sampling):
    assert spend(seconds, [0.01] * 10)[0][0].sampling == pytest.approx(sampling)
