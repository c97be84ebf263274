"""`--where`: conditions on named sizes."""

import functools
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util.errors import ShapeLogError, unknown
from shapelog._util.spelling import setting
from shapelog._util.text import plural
from shapelog.core.ops import FAMILIES, packet_of
from shapelog.core.ops.family import Sizes
from shapelog.core.ops.user_rules import STORED_SIZES
from shapelog.query.conditions import read_conditions
from shapelog.store.derive import SOURCE_COLUMNS, parse_call

_SIZED_FAMILIES = [name for name, family in FAMILIES.items() if family.sizes]
_MOST_OPS_NAMED = 3


class UnknownSize(ShapeLogError):
    """A condition names a size that none of the rows has."""


def row_sizes(path: Path, rows: pa.Table) -> list[Sizes]:
    """All the named sizes of each row, those without a column too."""

    @functools.cache
    def sizes(op: str, args: str, user_costs: str | None) -> Sizes:
        return parse_call(path, op, args, user_costs).sizes

    of_sized_family = pc.is_in(rows["family"], pa.array(_SIZED_FAMILIES))
    is_sized = pc.or_(of_sized_family, pc.is_valid(rows["user_costs"]))
    sized = rows.select(SOURCE_COLUMNS).filter(is_sized)
    found = map(sizes, *(column.to_pylist() for column in sized.columns))
    return [next(found) if has_sizes else {} for has_sizes in is_sized.to_pylist()]


def meet_conditions(path: Path, rows: pa.Table, where: str) -> tuple[pa.Array, list[str]]:
    """Whether each row meets them all, and a note on those that could not be tested."""
    conditions = read_conditions(where)
    sizes = row_sizes(path, rows)
    has_sizes = pa.array(map(bool, sizes), pa.bool_())
    untested = rows.select(["family", "op", "count"]).filter(pc.invert(has_sizes))
    known = {name for row in sizes for name in row}
    if set(pc.unique(untested["family"]).to_pylist()) & set(_SIZED_FAMILIES):
        known.update(STORED_SIZES)  # the name may be right, and only the sizes missing
    names = [name for condition in conditions for name in condition.names]
    keys = [name if name in known else name.lower() for name in names]  # tables say M, N and K
    for name, key in zip(names, keys, strict=True):
        if key not in known:
            hint = f"only {', '.join(_SIZED_FAMILIES)} and ops with a cost rule have sizes"
            raise UnknownSize(str(unknown("size", name, sorted(known), hint)))

    @functools.cache
    def all_hold(*values: object) -> bool:
        named = dict(zip(names, values, strict=True))
        return all(condition.holds(named) for condition in conditions)

    passes = [all_hold(*map(row.get, keys)) for row in sizes]
    notes = [_untested_note(untested)] if untested.num_rows and conditions else []
    return pa.array(passes, pa.bool_()), notes


def _untested_note(rows: pa.Table) -> str:
    """Ops of the families that should have sizes are named first."""
    ops = set(zip(rows["family"].to_pylist(), rows["op"].to_pylist(), strict=True))
    ordered = sorted((family not in _SIZED_FAMILIES, packet_of(op)) for family, op in ops)
    packets = list(dict.fromkeys(packet for _, packet in ordered))
    named = ", ".join(packets[:_MOST_OPS_NAMED])
    if len(packets) > _MOST_OPS_NAMED:
        named += f" and {plural(len(packets) - _MOST_OPS_NAMED, 'other op')}"
    calls = plural(pc.sum(rows["count"]).as_py(), "call")
    return f"{setting('where')} left out {calls} whose sizes are unknown: {named}"
