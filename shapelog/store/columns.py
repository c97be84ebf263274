"""Reading a table by its columns, whichever tool saved it last."""

from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def conform(table: pa.Table, schema: pa.Schema, required: Collection[str] = ()) -> pa.Table:
    """The columns of `schema` that `table` has, with the schema's types and in its order.

    pandas, DuckDB and polars save other types than they read: large or dictionary-encoded strings,
    floats for integers with gaps, and any type at all for a column of nulls. Raises ValueError if a
    column cannot be converted without loss, or if a `required` one is absent or has gaps.
    """
    columns = {}
    for field in schema:
        if table.column_names.count(field.name) > 1:
            raise ValueError(f"it has two columns named {field.name!r}")
        if field.name in table.column_names:
            columns[field.name] = _converted(table[field.name], field)
    for name in required:
        if name not in columns:
            raise ValueError(f"it lacks the column {name!r}")
        if columns[name].null_count:
            raise ValueError(f"its column {name!r} has gaps")
    return pa.table(columns)


def take_rows(table: pa.Table, places: np.ndarray) -> pa.Table:
    """As `table.take`, which first joins each column's chunks, and so copies the whole table."""
    order = np.argsort(places, kind="stable")
    ascending = places[order]
    parts, start = [], 0
    for batch in table.to_batches():
        first, last = np.searchsorted(ascending, [start, start + batch.num_rows])
        if first < last:
            parts.append(batch.take(ascending[first:last] - start))
        start += batch.num_rows
    return pa.Table.from_batches(parts, table.schema).take(np.argsort(order))


def is_in(column: pa.ChunkedArray, values: Iterable[str]) -> pa.ChunkedArray:
    """Whether each text is one of these."""
    return pc.is_in(column, pa.array(values, pa.string()))


def lists_hold(column: pa.ChunkedArray, values: Collection[str]) -> np.ndarray:
    """Whether each row's list has any of these."""
    lists = column.combine_chunks()
    is_wanted = is_in(pc.list_flatten(lists), values)
    found = np.zeros(len(lists), bool)
    found[pc.list_parent_indices(lists).filter(is_wanted).to_numpy()] = True
    return found


def _converted(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    column.validate(full=True)
    if column.type == field.type:
        return column
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), field.type)])
    try:
        return column.cast(field.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        cause = f"its column {field.name!r} holds {column.type} values that are not {field.type}"
        raise ValueError(cause) from error
