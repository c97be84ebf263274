"""Each row's share of the time, which is what calls are ranked by."""

import functools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util.spelling import setting
from shapelog._util.text import printable
from shapelog.core.cards import CARDS, Card, card_named, short_name
from shapelog.costmodel.calls import Array, codes
from shapelog.costmodel.times import Workload

_STAND_IN = "a100"  # for a GPU whose rates are not known


@dataclass(frozen=True)
class RowTimes:
    """Each array has an item for each row."""

    estimated_us: Array  # of one call
    cards: Array  # the name of the one that it is estimated on; None for a CPU
    is_measured: Array  # whether its share rests on a measured time
    is_unpriced: Array  # whether it rests on traffic alone, as the call's time is unknown
    shares: Array  # of one step; they add up to 1, and every model's add up to the same
    notes: list[str]

    @property
    def basis(self) -> str:
        """What the shares are shares of."""
        takes_time = self.shares != 0
        estimated_on = set(self.cards[takes_time & ~self.is_measured])
        parts = ["measured GPU time"] if self.is_measured[takes_time].any() else []
        if gpus := sorted(filter(None, estimated_on)):
            parts.append(f"estimated GPU-busy time on {' and '.join(gpus)}")
        if None in estimated_on:
            parts.append("roughly estimated CPU time")
        return " or else ".join(parts) or "estimated time"


def row_times(rows: pa.Table, workload: Workload, on: Card | None) -> RowTimes:
    """On the card `on`, or else on each run's own. A measured time counts only on its own card."""
    estimated = np.zeros(rows.num_rows)
    cards = np.full(rows.num_rows, None)
    is_measured = pc.is_finite(rows["measured_us"]).fill_null(False).to_numpy().copy()
    notes = []
    time_on = functools.cache(workload.time_us)
    # A GPU's name, or without one the device type.
    devices, places = codes(pc.coalesce(rows["gpu"], rows["device"], "cpu"))
    for place, device in enumerate(devices):
        chosen = places == place
        own = card_named(device)
        if on is None and device == "cpu":
            estimated[chosen] = workload.cpu_time_us()[chosen]
            continue
        card = on or own or CARDS[_STAND_IN]
        estimated[chosen], cards[chosen] = time_on(card)[chosen], short_name(card)
        if on is not None and on != own:
            is_measured[chosen] = False
        elif own is None:
            unknown = "the logs name no GPU" if device == "cuda" else f"{device} is no known card"
            remedy = f"{setting('on')} picks one"
            notes.append(printable(f"{unknown}, so estimates are for {_STAND_IN}; {remedy}"))

    shares = time_shares(rows, estimated, is_measured, counts_per_step(rows))
    return RowTimes(estimated, cards, is_measured, workload.unpriced & ~is_measured, shares, notes)


def counts_per_step(rows: pa.Table) -> Array:
    """Each row's calls in one step of its run. A run that does not know its steps is one."""
    steps = np.maximum(rows["steps"].fill_null(1).to_numpy(), 1)
    known = rows["count_per_step"].to_numpy()
    return np.where(np.isnan(known), rows["count"].to_numpy() / steps, known)


def time_shares(rows: pa.Table, estimated_us: Array, is_measured: Array, counts: Array) -> Array:
    each_us = np.where(is_measured, rows["measured_us"].fill_null(0).to_numpy(), estimated_us)
    total_us = each_us * counts
    _, models = codes(rows["model"])
    model_us = np.bincount(models, total_us)
    return total_us / np.where(model_us > 0, model_us, 1)[models] / max((model_us > 0).sum(), 1)
