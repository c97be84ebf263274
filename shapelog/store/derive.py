"""Working out again the columns that follow from a row's op and arguments."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util.errors import ShapeLogError, first_line
from shapelog.core.ops import user_costs_json
from shapelog.core.ops.cost import Costs
from shapelog.core.ops.user_rules import has_user_rule, parse_user_costs
from shapelog.core.signature import Signature
from shapelog.store.schema import (
    COST_COLUMNS,
    DESCRIPTIVE_COLUMNS,
    SCHEMA,
    cost_cells,
    descriptive_cells,
)

SOURCE_COLUMNS = ("op", "args", "user_costs")
_ROWS_AT_ONCE = 8192  # that are held as Python objects
_CALLS_REMEMBERED = 1 << 16


def parse_call(path: Path, op: str, args: str, user_costs: str | None) -> Costs:
    """A row's call and costs. `path` is named if the row is damaged."""
    try:
        return Costs(Signature.parse(op, args), parse_user_costs(user_costs))
    except ValueError as error:
        cause = f"damaged arguments for {op} ({first_line(error, 120)})"
        raise ShapeLogError(f"{path} has {cause}; harvest or import it again") from error


def derive(path: Path, rows: pa.Table, names: Collection[str]) -> pa.Table:
    """`rows`, which has the source columns, with these columns added or replaced."""
    describes = any(name in DESCRIPTIVE_COLUMNS for name in names)

    @functools.lru_cache(maxsize=_CALLS_REMEMBERED)
    def cells(op: str, args: str, user_costs: str | None) -> dict[str, Any]:
        costs = parse_call(path, op, args, user_costs)
        found = cost_cells(costs)
        return found | descriptive_cells(costs.signature) if describes else found

    schema = pa.schema(map(SCHEMA.field, names))
    parts = []
    for batch in rows.select(SOURCE_COLUMNS).to_batches(_ROWS_AT_ONCE):
        found = list(map(cells, *(column.to_pylist() for column in batch.columns)))
        parts.append(pa.RecordBatch.from_pylist(found, schema))
    derived = pa.Table.from_batches(parts, schema)
    for name in names:
        rows = with_column(rows, name, derived[name])
    return rows


def apply_user_rules(path: Path, rows: pa.Table) -> pa.Table:
    """Whole rows, costed by this process's `cost_rule`s. Other rows keep what they stored."""
    ruled_ops = [op for op in pc.unique(rows["op"]).to_pylist() if has_user_rule(op)]
    if not ruled_ops:
        return rows
    is_ruled = pc.is_in(rows["op"], pa.array(ruled_ops)).combine_chunks()
    ruled = rows.filter(is_ruled)
    given = [
        user_costs_json(parse_call(path, **row).signature) or row["user_costs"]
        for row in ruled.select(SOURCE_COLUMNS).to_pylist()
    ]
    ruled = derive(path, with_column(ruled, "user_costs", given), COST_COLUMNS)
    for name in ("user_costs", *COST_COLUMNS):
        column = pc.replace_with_mask(
            rows[name].combine_chunks(), is_ruled, ruled[name].combine_chunks()
        )
        rows = with_column(rows, name, column)
    return rows


def with_column(rows: pa.Table, name: str, values: list | pa.Array | pa.ChunkedArray) -> pa.Table:
    field = SCHEMA.field(name)
    column = pa.array(values, field.type) if isinstance(values, list) else values
    if name in rows.column_names:
        return rows.set_column(rows.column_names.index(name), field, column)
    return rows.append_column(field, column)
