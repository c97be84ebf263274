"""What the rules of advice are given, and what they give."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shapelog.analysis.sites import Site, total_us
from shapelog.core.cards import Card
from shapelog.core.run import Place
from shapelog.core.signature import Signature
from shapelog.costmodel.calls import Array
from shapelog.query.regions import workload_of_calls
from shapelog.query.select import Selected

_LEAST_SHARE = 0.02  # of the step's time in kernels


@dataclass(frozen=True)
class Finding:
    """One change to a program."""

    kind: str
    place: Place
    saving_us: float | None  # in one step; None where the log cannot tell
    text: str
    likely_us: float = 0  # what it ranks by if it has no saving


@dataclass
class Step:
    """One run, on one card."""

    selected: Selected
    patterns: Selected | None
    card: Card
    sites: list[Site]
    claimed: set[Site] = field(default_factory=set)

    @property
    def time_us(self) -> float:
        return total_us(site for site in self.sites if site.family != "collective")

    @functools.cached_property
    def least_saving_us(self) -> float:
        """A smaller one is within the model's error."""
        return _LEAST_SHARE * self.time_us

    def unclaimed(self, *families: str) -> Iterator[Site]:
        """Of these families, or of all."""
        sites = (site for site in self.sites if site not in self.claimed)
        return (site for site in sites if site.family in families or not families)

    def saving_us(self, sites: Iterable[Site], better_us: Array) -> float:
        """If each row's estimate fell to `better_us`. A measured time falls in proportion."""
        now_us = self.selected.times.estimated_us
        return float(sum(site.us * (1 - better_us[site.row] / now_us[site.row]) for site in sites))

    def price_us(self, calls: list[tuple[Signature, float]]) -> float:
        """Of calls that the program would make instead, each so many times."""
        each_us = workload_of_calls([call for call, _ in calls]).time_us(self.card)
        return float(each_us @ [count for _, count in calls])
