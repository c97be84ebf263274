"""The fitted constants that come with shapelog, and the intervals that go with them."""

import functools
import json
import statistics
from pathlib import Path
from typing import Any

from shapelog.core.cards import CARDS, Card
from shapelog.costmodel.hardware import Constants

FILE = Path(__file__).with_name("constants.json")  # `scripts/fit/constants.py` writes it

# Where nothing was measured, each end of an interval moves out by this factor. It is a judgement.
_WITHOUT_EVIDENCE = 1.5


@functools.cache
def shipped() -> dict[str, Any]:
    return json.loads(FILE.read_text())


def fitted_key(card: Card) -> str | None:
    """The name under which its constants were fitted, or None if only its datasheet is known."""
    return next((key for key in shipped()["cards"] if CARDS[key] == card), None)


def constants_for(card: Card, fit: dict[str, Any] | None = None) -> Constants:
    """A card with none takes the median over those of its compute capability, or else of all."""
    fit = fit or shipped()
    cards = fit["cards"]
    nearest = (
        [own for key, own in cards.items() if CARDS[key] == card]
        or [own for key, own in cards.items() if CARDS[key].sm == card.sm]
        or list(cards.values())
    )
    medians = nearest[0]
    if len(nearest) > 1:
        medians = {
            group: {name: statistics.median(own[group][name] for own in nearest) for name in names}
            for group, names in nearest[0].items()
        }
    shared = fit["shared"]
    return {group: shared.get(group, {}) | medians.get(group, {}) for group in shared | medians}


def interval(card: Card, training: bool) -> tuple[float, float]:
    """The factors between which a step's real time should lie, as multiples of its estimate."""
    key = fitted_key(card)
    intervals = shipped()["intervals"]
    low, high = intervals[key or "datasheet"]
    widening = _WITHOUT_EVIDENCE ** (training + (key is None))
    return low / widening, high * widening
