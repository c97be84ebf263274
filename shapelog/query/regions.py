"""Selecting regions, and pricing each as the calls that it is made of."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util.spelling import setting
from shapelog.core.cards import Card
from shapelog.core.ops.cost import Costs
from shapelog.core.ops.regions import REGION_FAMILIES, backward_of
from shapelog.core.run import Entry, Run
from shapelog.core.signature import Signature
from shapelog.costmodel.calls import Array, Parser
from shapelog.costmodel.hardware import Constants
from shapelog.costmodel.times import Workload
from shapelog.store.columns import is_in
from shapelog.store.derive import parse_call
from shapelog.store.schema import to_table

_ANY_RUN = Run(suite="", model="", device="", execution="")


def are_regions(rows: pa.Table) -> pa.ChunkedArray:
    return is_in(rows["family"], REGION_FAMILIES)


def in_wanted_phase(
    path: Path, regions: pa.Table, ops: set[str], ids: list[str], phase: str | None
) -> tuple[pa.Table, list[str]]:
    """The regions that OPS names, and notes. Backward passes come only when they are asked for.

    With `--phase`, a forward region's id also stands for its backward pass.
    """
    by_name, by_id = is_in(regions["op"], list(ops)), is_in(regions["id"], ids)
    if phase is not None:
        forward = regions.filter(by_id).filter(pc.field("phase") == "forward")
        calls = forward.select(["op", "args", "user_costs"]).to_pylist()
        backward_ids = [backward_of(parse_call(path, **call).signature).id for call in calls]
        return regions.filter(pc.or_(by_name, is_in(regions["id"], [*ids, *backward_ids]))), []
    is_forward = pc.equal(regions["phase"], "forward")
    notes = []
    if pc.any(pc.and_not(by_name, is_forward)).as_py():
        notes.append(f"left out any backward passes; {setting('phase', 'backward')} selects them")
    return regions.filter(pc.or_(pc.and_(by_name, is_forward), by_id)), notes


def _parse(op: str, args: str, _: str | None) -> Costs:
    return Costs(Signature.parse(op, args), {})


def workload_of_calls(calls: list[Signature], parse: Parser = _parse) -> Workload:
    """Prices calls that are no rows of a log."""
    return Workload(to_table(_ANY_RUN, (Entry(call, None, 1) for call in calls)), parse)


class EagerWorkload(Workload):
    """Rows of which some are regions. Each of those takes the time of its members."""

    def __init__(self, rows: pa.Table, parse: Parser) -> None:
        super().__init__(rows, parse)
        self._is_region = are_regions(rows).to_numpy()
        calls = rows.filter(are_regions(rows)).select(["op", "args"]).to_pylist()
        signatures: dict[tuple[str, str], Signature] = {}
        places: dict[tuple[str, str], int] = {}  # of each distinct member
        owners, members = [], []
        for row, call in zip(np.flatnonzero(self._is_region), calls, strict=True):
            key = call["op"], call["args"]
            if key not in signatures:
                signatures[key] = parse(*key, None).signature
            region = signatures[key].region
            for member in region.members if region else ():
                owners.append(row)
                members.append(places.setdefault(member, len(places)))
        self._owners, self._places = np.array(owners, int), np.array(members, int)
        self._members = workload_of_calls([parse(*m, None).signature for m in places], parse)

    def time_us(self, card: Card, constants: Constants | None = None) -> Array:
        own = super().time_us(card, constants)
        return self._with_sums(own, self._members.time_us(card, constants))

    def cpu_time_us(self) -> Array:
        return self._with_sums(super().cpu_time_us(), self._members.cpu_time_us())

    def _with_sums(self, own_us: Array, members_us: Array) -> Array:
        sums = np.bincount(self._owners, members_us[self._places], minlength=len(own_us))
        return np.where(self._is_region, sums, own_us)

    def slow_paths(self) -> list[str]:
        return self._members.slow_paths()
