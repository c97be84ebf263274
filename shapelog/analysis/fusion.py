"""What fusing each region would save. All of it is estimated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shapelog.core.cards import CARDS, card_named
from shapelog.core.ops import count_flops
from shapelog.core.signature import Signature, TensorSpec
from shapelog.query.calls import CallStats
from shapelog.query.regions import workload_of_calls
from shapelog.query.select import Selected


@dataclass(frozen=True)
class Saving:
    """A region's time as it is, and as one kernel."""

    stats: CallStats
    eager_us: float  # of one call, as the model makes it
    fused_us: float  # the least that one kernel could take

    @property
    def total_us(self) -> float:
        """In one step of each selected run."""
        return self.stats.count_per_step * (self.eager_us - self.fused_us)


def savings(selected: Selected, calls: Sequence[CallStats]) -> list[Saving]:
    """For these regions of `selected`, in their order.

    One kernel must at least read each input and write each output as fast as a copy does, and
    take as long as the region's GEMMs, convolutions and attention.
    """
    if not calls:
        return []
    bounds, owners = [], []  # first a copy for each region, then any GEMMs
    for place, stats in enumerate(calls):
        if stats.flops:
            products = [call for call in stats.signature.members if count_flops(call)]
            bounds += products
            owners += [place] * len(products)
    copies = [copy_of(stats.bytes or 0) for stats in calls]
    workload = workload_of_calls([*copies, *bounds])
    least_us = {}
    for card in {stats.card for stats in calls}:
        if card is None:
            times = workload.cpu_time_us()
        else:
            times = workload.time_us(selected.card or card_named(card) or CARDS[card])
        gemm_us = np.bincount(np.array(owners, int), times[len(calls) :], minlength=len(calls))
        least_us[card] = np.maximum(times[: len(calls)], gemm_us)
    found = []
    for place, stats in enumerate(calls):
        eager_us = stats.estimated_us or 0.0
        found.append(Saving(stats, eager_us, min(float(least_us[stats.card][place]), eager_us)))
    return found


def copy_of(moved_bytes: int) -> Signature:
    """A call that does nothing but move this many bytes."""
    tensor = TensorSpec((max(moved_bytes // 8, 1),), "f32", (1,), "cuda")
    return Signature("aten.neg.default", (("self", tensor),), (tensor,))
