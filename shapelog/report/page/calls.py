"""A selection as the page holds it: columns of signatures, and columns of rows that count them."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util.text import plural
from shapelog.costmodel.calls import Array
from shapelog.query.calls import masks_of
from shapelog.query.select import Selected
from shapelog.query.where import row_sizes
from shapelog.store.columns import take_rows
from shapelog.store.derive import SOURCE_COLUMNS

# Beyond these, a page would take too long to open and to filter.
MOST_SIGNATURES = 100_000
MOST_ROWS = 250_000
_LONGEST_SIGNATURE = 600  # characters; an optimizer's can run to thousands
_MOST_TENSORS = 3
_MOST_KERNELS = 3
_DESCRIBING = [
    *("id", "family", "signature", "flops", "bytes", "kernels", "input_shapes", "input_dtypes"),
    *SOURCE_COLUMNS,
]
_ROW_KEYS = ["signature", "run", "phase", "basis", "caveats"]

Columns = dict[str, Any]


def pack_calls(
    selected: Selected,
    run_names: Sequence[str],
    always_listed: Collection[str] = (),
    fused_us: Array | None = None,
) -> tuple[Columns, list[str]]:
    """The columns, and a note if some signatures are not listed.

    Those are added up under one stand-in for each op and dtype, so that every total stays whole.
    """
    rows = selected.rows
    counts = rows["count"].to_numpy()
    runs = pc.index_in(rows["run"], pa.array(run_names, pa.string())).to_numpy()
    total_us = selected.counts_per_step * _each_us(selected)
    masks = masks_of(selected.path, rows)
    signatures, first_rows = _numbered(rows["id"], masks)

    run_us = np.bincount(runs, total_us)
    weights = total_us / np.where(run_us > 0, run_us, 1)[runs]
    is_wanted = pc.is_in(rows["id"], pa.array(list(always_listed), pa.string())).to_numpy()
    is_listed = _heaviest(signatures, np.where(is_wanted, np.inf, weights))

    dtypes = main_dtypes(rows["signature"])
    stand_ins, _ = _numbered(rows["op"], dtypes)
    keys = np.where(is_listed[signatures], signatures, len(first_rows) + stand_ins)
    _, examples, places = np.unique(keys, return_index=True, return_inverse=True)
    listed = is_listed[signatures[examples]]
    described = take_rows(rows.select(_DESCRIBING), examples).append_column(
        "mask", masks.take(examples)
    )
    described = described.append_column("dtype", dtypes.take(examples))
    # Neighbours that are alike compress far better.
    order = pc.sort_indices(described, [("op", "ascending"), ("signature", "ascending")]).to_numpy()

    amounts = {"calls": counts, "stepCalls": selected.counts_per_step, "us": total_us}
    if fused_us is not None:
        amounts["fusedUs"] = selected.counts_per_step * fused_us
    context = {
        "signature": np.argsort(order)[places],
        "run": runs,
        "phase": rows["phase"].fill_null("none"),
        "basis": _bases(selected),
        "caveats": pc.binary_join(rows["caveats"], ",").fill_null(""),
    }
    columns = {
        "signatures": _signature_columns(selected, described.take(order), listed[order]),
        "rows": _row_columns(pa.table(context | amounts), list(amounts)),
        "notes": selected.times.notes,
    }
    return columns, _left_out_notes(is_listed, total_us, signatures)


def main_dtypes(signatures: pa.ChunkedArray) -> pa.ChunkedArray:
    """As `main_dtype` gives, but from each signature's text, so that none has to be parsed."""
    patterns = r"\b(?P<dtype>b?f\d\w*)\[", r"\b(?P<dtype>[a-z]+\d\w*)\["
    found = [pc.struct_field(pc.extract_regex(signatures, pattern), 0) for pattern in patterns]
    return pc.coalesce(*found, "none")


def _each_us(selected: Selected) -> Array:
    times, measured = selected.times, selected.rows["measured_us"].fill_null(0).to_numpy()
    each_us = np.where(times.is_measured, measured, times.estimated_us)
    return np.nan_to_num(each_us, posinf=0, neginf=0)


def _bases(selected: Selected) -> pa.Array:
    """What each row's time rests on: `measured`, `cpu` or the card that it is estimated on."""
    cards = pa.array(selected.times.cards, pa.string()).fill_null("cpu")
    return pc.if_else(pa.array(selected.times.is_measured, pa.bool_()), "measured", cards)


def _numbered(*columns: pa.Array | pa.ChunkedArray) -> tuple[Array, Array]:
    """Each row's place among the distinct combinations, and the first row that has each."""
    keys = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        distinct = pc.unique(column)
        keys = keys * len(distinct) + pc.index_in(column, distinct).to_numpy()
    _, first_rows, places = np.unique(keys, return_index=True, return_inverse=True)
    return places, first_rows


def _heaviest(signatures: Array, weights: Array) -> Array:
    """Whether each signature fits. It ranks by its heaviest row, so small runs keep theirs too."""
    row_counts = np.bincount(signatures)
    greatest = np.zeros(len(row_counts))
    np.maximum.at(greatest, signatures, weights)
    ranked = np.argsort(-greatest, kind="stable")[:MOST_SIGNATURES]
    is_listed = np.zeros(len(row_counts), bool)
    is_listed[ranked[np.cumsum(row_counts[ranked]) <= MOST_ROWS]] = True
    return is_listed


def _signature_columns(selected: Selected, rows: pa.Table, is_listed: Array) -> Columns:
    signatures = rows["signature"]
    is_long = pc.greater(pc.utf8_length(signatures), _LONGEST_SIGNATURE)
    cut = pc.utf8_replace_slice(signatures, _LONGEST_SIGNATURE, 2**31 - 1, "…")
    kernels = pc.binary_join(pc.list_slice(rows["kernels"], 0, _MOST_KERNELS), "\n")
    return {
        "id": pc.if_else(is_listed, rows["id"], None).to_pylist(),
        **{name: _coded(rows[name]) for name in ("op", "family", "dtype", "mask")},
        "kernels": _coded(kernels.fill_null("")),
        "text": pc.if_else(is_long, cut, signatures).to_pylist(),
        "inputs": _inputs(rows).to_pylist(),
        "flops": rows["flops"].to_pylist(),
        "bytes": rows["bytes"].to_pylist(),
        "sizes": _sizes(selected, rows),
    }


def _inputs(rows: pa.Table) -> pa.Array:
    """`bf16[8,512] i64[8] +2`. A call that takes no tensor is known by what it returns."""
    shapes = rows["input_shapes"].combine_chunks()
    dtypes = rows["input_dtypes"].combine_chunks()
    counts = pc.list_value_length(shapes).fill_null(0)
    words = []
    for place in range(_MOST_TENSORS):
        shape, dtype = (_item(column, place) for column in (shapes, dtypes))
        sizes = pc.binary_join(shape.cast(pa.list_(pa.string())), ",")
        words.append(pc.binary_join_element_wise(" ", dtype, "[", sizes, "]", "").fill_null(""))
    others = pc.subtract(counts, _MOST_TENSORS)
    more = pc.binary_join_element_wise(" +", others.cast(pa.string()), "")
    text = pc.binary_join_element_wise(*words, pc.if_else(pc.greater(others, 0), more, ""), "")
    outputs = pc.replace_substring_regex(rows["signature"], "^.*->", "→ ").combine_chunks()
    return pc.if_else(pc.greater(counts, 0), pc.utf8_ltrim_whitespace(text), outputs)


def _item(lists: pa.ListArray, place: int) -> pa.Array:
    """Null where a list is too short."""
    starts = lists.offsets.to_numpy()[:-1]
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return lists.values.take(pa.array(starts + place, mask=lengths <= place))


def _sizes(selected: Selected, rows: pa.Table) -> dict[int, Any]:
    """The named sizes of the signatures that have any, by their places."""
    return {place: sizes for place, sizes in enumerate(row_sizes(selected.path, rows)) if sizes}


def _row_columns(rows: pa.Table, amounts: list[str]) -> Columns:
    """In the order of their signatures."""
    groups = rows.group_by(_ROW_KEYS, use_threads=False)
    sums = groups.aggregate([(name, "sum") for name in amounts])
    sums = sums.sort_by([("signature", "ascending"), ("run", "ascending")])
    columns: Columns = {name: sums[name].to_pylist() for name in ("signature", "run")}
    columns |= {name: _coded(sums[name]) for name in ("phase", "basis", "caveats")}
    columns["calls"] = sums["calls_sum"].to_pylist()
    for name in amounts[1:]:  # further digits would only take room
        columns[name] = [float(f"{us:.6g}") for us in sums[f"{name}_sum"].to_pylist()]
    return columns


def _coded(column: pa.ChunkedArray) -> Columns:
    values = pc.unique(column)
    return {"values": values.to_pylist(), "codes": pc.index_in(column, values).to_pylist()}


def _left_out_notes(is_listed: Array, total_us: Array, signatures: Array) -> list[str]:
    if is_listed.all():
        return []
    share = total_us[~is_listed[signatures]].sum() / (total_us.sum() or 1)
    return [
        f"The page lists {is_listed.sum():,} of {plural(len(is_listed), 'signature')}, the "
        f"heaviest of each run. The other {(~is_listed).sum():,} take {share:.1%} of the time. "
        "They count in every total, but have no row or point of their own. "
        "Narrow the report with --models or --suite to list them."
    ]
