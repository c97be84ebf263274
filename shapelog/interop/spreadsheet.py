"""Plain CSV, one row per signature, safe to open in a spreadsheet."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from shapelog.core.ops.families import FAMILIES
from shapelog.costmodel.calls import Array
from shapelog.query.calls import CallTable, masks_of
from shapelog.store.columns import is_in, take_rows
from shapelog.store.derive import SOURCE_COLUMNS, parse_call

_CELL_LIMIT = 32_000  # characters; Excel splits a row at a longer cell
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_ROWS_AT_ONCE = 1 << 15


def write_all(path: Path, calls: CallTable) -> None:
    """A column at a time. Only the calls that have named sizes are parsed."""
    parts = [calls[start : start + _ROWS_AT_ONCE] for start in range(0, len(calls), _ROWS_AT_ONCE)]
    sizes = list(map(_sizes, parts))
    names = list(dict.fromkeys(name for part in sizes for name in part))
    with pa.OSFile(bytes(path), "wb") as sink:
        for part, known in zip(parts, sizes, strict=True):
            columns = _facts(part)
            unknown = pa.nulls(len(part), pa.string())
            columns |= {name: known.get(name, unknown) for name in names if name not in columns}
            header = _safe(pa.array(columns)).to_pylist()
            options = csv.WriteOptions(include_header=part is parts[0])
            csv.write_csv(pa.table(list(columns.values()), header), sink, options)


def _safe(texts: pa.Array) -> pa.Array:
    """Text that starts like a formula gets a leading quote, so that it stays text."""
    quoted = pc.replace_substring_regex(texts, _FORMULA, r"'\1", max_replacements=1)
    cut = pc.utf8_replace_slice(quoted, _CELL_LIMIT, 2**31 - 1, "...")
    return pc.if_else(pc.greater(pc.utf8_length(quoted), _CELL_LIMIT), cut, quoted)


def _facts(calls: CallTable) -> dict[str, pa.Array]:
    shown = take_rows(
        calls.rows.select(["id", "op", "signature", "args", "family"]), calls.first_rows
    )
    costs = take_rows(calls.rows.select(["flops", "bytes"]), calls.costed_rows)
    places, owners = calls.rows_and_owners()
    rows = take_rows(calls.rows.select(["model", "count", "caveats"]), places)
    caveats = rows["caveats"].combine_chunks()
    caveat_owners = owners[pc.list_parent_indices(caveats).to_numpy()]
    is_simulated = calls.any_row(pc.equal(calls.rows["execution"], "simulated").fill_null(False))
    return {
        **{name: _safe(shown[name]) for name in ("id", "op", "signature")},
        "count": pa.array(calls.counts),
        "models": _joined(len(calls), owners, rows["model"], rows["count"]),
        "family": _safe(shown["family"]),
        **{name: costs[name] for name in costs.column_names},
        "simulated": pa.array(np.where(is_simulated, "True", "False")),
        "caveats": _joined(len(calls), caveat_owners, pc.list_flatten(caveats), 0 * caveat_owners),
        "mask": masks_of(calls.path, shown),
    }


def _joined(count: int, owners: Array, names: pa.Array, weights: Any) -> pa.Array:
    """Each owner's distinct names, the heaviest first, with spaces between them."""
    pairs = pa.table({"owner": owners, "name": names, "weight": weights})
    sums = pairs.group_by(["owner", "name"], use_threads=False).aggregate([("weight", "sum")])
    sums = sums.sort_by(
        [("owner", "ascending"), ("weight_sum", "descending"), ("name", "ascending")]
    )
    ends = np.searchsorted(sums["owner"].to_numpy(), np.arange(count + 1)).astype(np.int32)
    return _safe(pc.binary_join(pa.ListArray.from_arrays(ends, sums["name"].combine_chunks()), " "))


def _sizes(calls: CallTable) -> dict[str, pa.Array]:
    rows = take_rows(calls.rows.select([*SOURCE_COLUMNS, "family"]), calls.costed_rows)
    sized = [name for name, family in FAMILIES.items() if family.sizes]
    has_sizes = pc.or_(is_in(rows["family"], sized), rows["user_costs"].is_valid())
    columns: dict[str, list] = defaultdict(lambda: [None] * len(rows))
    sources = rows.filter(has_sizes).select(SOURCE_COLUMNS).to_pylist()
    for place, source in zip(np.flatnonzero(has_sizes), sources, strict=True):
        for name, size in parse_call(calls.path, **source).sizes.items():
            if size is not None:
                columns[name][place] = (
                    "x".join(map(str, size)) if type(size) is tuple else str(size)
                )
    return {name: pa.array(cells, pa.string()) for name, cells in columns.items()}
