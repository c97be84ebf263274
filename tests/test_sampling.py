from pathlib import Path

import torch

from shapelog import ShapeLog
from shapelog.replay.impls import Impl
from shapelog.replay.measure import Trial
from shapelog.replay.settings import Settings


class ColdCrew:
    """Two like kernels. The first sample after each renewal takes twice as long."""

    impls = (Impl("aten", "aten"), Impl("other", "aten", python="other"))
    settings, scratch = Settings(device="cpu"), Path()

    def __init__(self):
        self.cold, self.sampled = False, []

    def ask(self, index, method, *_, **__):
        if method != "sample":
            return {"load": True, "first_call": 1e-4}.get(method)
        self.sampled.append(index)
        was_cold, self.cold = self.cold, False
        return 200.0 if was_cold else 100.0

    def renew(self):
        self.cold = True
        return True

    def together(self, first, second):
        return first == second

    def share_cores(self):
        pass


def sampled(rows):
    with ShapeLog(specific_ops="mm") as log:
        torch.ones(rows, 2) @ torch.ones(2, 2)
    [signature] = log.logs["aten.mm.default"]
    trial = Trial(crew := ColdCrew(), signature, comparisons=1, estimate=0)
    trial.run(sampling=60, longest_call=60)
    return [found.samples_us for found in trial.measurements], crew.sampled


def test_the_first_samples_of_new_workers_are_dropped():
    samples, _ = sampled(2)
    assert samples == [[100.0] * 40] * 2


def test_each_signature_has_a_running_order_of_its_own():
    assert sampled(2)[1] == sampled(2)[1] != sampled(3)[1]
