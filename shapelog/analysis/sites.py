"""One run's calls by the places that made them, each with its time."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shapelog.core.run import Place, folded
from shapelog.core.signature import Signature
from shapelog.costmodel.calls import Array
from shapelog.query.origins import origins_of
from shapelog.query.select import Selected
from shapelog.store.derive import parse_call


@dataclass(eq=False)
class Site:
    """The calls of one row that one line made, in all of a model's repeated layers."""

    row: int
    op: str
    family: str
    phase: str | None
    place: Place
    count: float  # in one step
    us: float  # of them all
    parse: Callable[[], Signature]

    @property
    def line(self) -> str | Place:
        """What one change mends, in every module that runs it."""
        return self.place.source or self.place

    @cached_property
    def signature(self) -> Signature:
        return self.parse()


def call_times_us(selected: Selected) -> Array:
    """Of one call of each row: as measured on the selection's card, or else as estimated."""
    times = selected.times
    measured = selected.rows["measured_us"].fill_null(0).to_numpy()
    return np.where(times.is_measured, measured, times.estimated_us)


def sites_of(selected: Selected) -> list[Site]:
    """Those that launch a kernel in a step. The rows must have their `origins`."""
    rows, each_us, launches = selected.rows, call_times_us(selected), selected.workload.launches
    steps = max(rows["steps"][0].as_py() or 1, 1) if len(rows) else 1
    origins = origins_of(rows)
    origins = origins.filter(launches[origins["row"].to_numpy()])
    folds = {module: module and folded(module) for module in origins["module"].unique().to_pylist()}
    counts: dict[tuple, float] = defaultdict(float)
    columns = (origins[name].to_pylist() for name in origins.column_names)
    for module, source, count, per_step, row in zip(*columns, strict=True):
        counts[row, Place(folds[module], source)] += count / steps if per_step is None else per_step
    ops, families, phases = (rows[name].to_pylist() for name in ("op", "family", "phase"))

    def parser(row: int) -> Callable[[], Signature]:
        return lambda: (
            parse_call(selected.path, ops[row], rows["args"][row].as_py(), None).signature
        )

    return [
        Site(row, ops[row], families[row], phases[row], place, n, n * each_us[row], parser(row))
        for (row, place), n in counts.items()
        if n
    ]


def grouped(sites: Iterable[Site], key: Callable[[Site], object]) -> dict:
    groups = defaultdict(list)
    for site in sites:
        groups[key(site)].append(site)
    return groups


def total_us(sites: Iterable[Site]) -> float:
    return float(sum(site.us for site in sites))


def costliest_place(sites: Iterable[Site]) -> Place:
    """One that names a line comes before any that does not."""
    places = grouped(sites, lambda site: site.place)
    return max(places, key=lambda place: (place.source is not None, total_us(places[place])))
