"""What `shapelog show` prints: ops, signatures, or one signature."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util.text import duration, percent, quantity, table, width, wrap
from shapelog.core.cards import card_named, short_name
from shapelog.core.ops import family_record
from shapelog.core.ops.brief import SHORT_ID, brief, main_dtype, short_op, size_cells, some_models
from shapelog.core.ops.family import Columns
from shapelog.core.signature import TensorSpec
from shapelog.costmodel.calls import codes
from shapelog.query.calls import CallStats, CallTable, RunSizes
from shapelog.query.ranking import Ranking
from shapelog.query.select import Selected

_TEXT_COLUMNS = ("id", "op", "inputs", "dtype", "mask", "models")
_ROOM_FOR_MODELS = 12
_MOST_OPS_ROLLED_UP = 6
_UNPRICED = "+?: unpriced, so only its memory traffic is counted"
_RUN_HEADERS = {"batch_size": "batch", "seq_len": "length", "tp": "TP", "gpu": "card"}


def op_records(selected: Selected, by: str) -> list[dict[str, Any]]:
    """One for each op, the greatest first by `time`, `calls`, `flops` or `bytes`."""
    rows, times = selected.rows, selected.times
    counts = selected.counts_per_step
    totals = {
        "flops": _exact_products(rows["count"], rows["flops"]),
        "bytes": _exact_products(rows["count"], rows["bytes"]),
        "time_share": pa.array(times.shares, pa.float64()),
        "total_estimated_us": counts * times.estimated_us,
        "total_measured_us": pc.multiply(rows["measured_us"], counts),
        "unpriced": pa.array(times.is_unpriced, pa.bool_()),
    }
    named = {name: rows[name] for name in ("op", "family", "id", "model", "count")}
    sums = [(name, "sum") for name in ("count", *totals)]
    groups = pa.table(named | totals).group_by(["op", "family"], use_threads=False)
    ops = groups.aggregate([*sums, ("id", "count_distinct"), ("model", "distinct")])
    records = []
    for op in ops.sort_by("op").to_pylist():
        record = {"op": op["op"], "family": op["family"]}
        record |= {name: op[f"{name}_sum"] for name, _ in sums}
        record["unpriced"] = bool(record["unpriced"])
        for name in ("flops", "bytes"):
            record[name] = None if record[name] is None else int(record[name])
        record |= {"signatures": op["id_count_distinct"], "models": sorted(op["model_distinct"])}
        records.append(record)
    key = {"calls": "count", "time": "time_share"}.get(by, by)
    return sorted(records, key=lambda record: -(record[key] or 0))


def _exact_products(counts: pa.ChunkedArray, costs: pa.ChunkedArray) -> pa.ChunkedArray:
    """As decimals, since a total of FLOPs can pass 64 bits."""
    wide = pa.decimal256(19)
    return pc.multiply(counts.cast(wide), costs.cast(wide))


def op_table(records: Sequence[dict[str, Any]], selected: Selected) -> list[str]:
    """What `show` prints without OPS."""
    headers = ["op", "time", "calls", "FLOPs", "bytes", "signatures", "models"]
    rows = [
        [
            record["op"].removeprefix("aten."),
            percent(record["time_share"]) + "+?" * record["unpriced"],
            f"{record['count']:,}",
            quantity(record["flops"]),
            quantity(record["bytes"]),
            f"{record['signatures']:,}",
            len(record["models"]),
        ]
        for record in records
    ]
    lines = table(headers, rows, right=headers[1:], elastic=["op"])
    legend = f"time: the share {_meaning_of_shares(selected)}"
    if any(record["unpriced"] for record in records):
        legend += f"; {_UNPRICED}"
    return [*lines, *wrap(legend)]


def unpriced_ids(selected: Selected) -> set[str]:
    """The signatures whose time is unknown."""
    is_unpriced = pa.array(selected.times.is_unpriced, pa.bool_())
    return set(selected.rows["id"].filter(is_unpriced).to_pylist())


def _meaning_of_shares(selected: Selected) -> str:
    text = f"of {selected.times.basis}"
    if len(selected.rows["model"].unique()) > 1:
        text += ", with each model counting equally"
    return text


def intensity(stats: CallStats) -> float | None:
    """FLOPs per byte."""
    return stats.flops / stats.bytes if stats.flops and stats.bytes else None


def signature_record(
    stats: CallStats, share: float | None, unpriced: Collection[str]
) -> dict[str, Any]:
    """One object of `show OPS --json`."""
    record = {**stats.facts(), "cumulative_share": share, "intensity": intensity(stats)}
    for name in ("estimated_us", "measured_us", "card", "time_share"):
        record[name] = getattr(stats, name)
    return stats.with_sizes(record | {"unpriced": record["id"] in unpriced})


def signature_table(ranking: Ranking, shown: int, selected: Selected, by: str) -> list[str]:
    """Its first rows. Named sizes get columns if every one of those has the same ones."""
    rows = ranking.first(shown)
    columns = _shared_columns(rows.calls)
    varying, unpriced = _varying_sizes(selected), unpriced_ids(selected)
    cells = [
        _call_cells(stats, sized=columns is not None)
        | _cost_cells(stats, share, by, stats.signature.id in unpriced)
        | {"models": _models_cell(stats, varying)}
        for stats, share in rows
    ]
    foldable = ("op", "dtype", *columns.foldable) if columns else ("op", "models")
    alike = {name: cells[0][name] for name in foldable if len({row[name] for row in cells}) == 1}
    headers = [name for name in cells[0] if name not in alike and any(row[name] for row in cells)]
    text = (*_TEXT_COLUMNS, *(columns.text if columns else ()))
    right = [name for name in headers if name not in text]
    body = [[row[name] for name in headers] for row in cells]
    if "models" in headers and (columns or varying):
        # A run's sizes are no use if they are cut.
        room = max(len(row["models"]) for row in cells) if varying else _ROOM_FOR_MODELS
        if len(table(headers[:-1], body, right)[0]) + 2 + room > width():
            headers.pop()  # so that the models go below each row
    elastic = ("op", "inputs", "mask", "models")
    lines = table(headers, body, right, elastic)
    for spare in ("cum", "share") if "share" in headers else ():  # no size may be cut instead
        if len(lines[0]) > width() and spare in headers:
            position = headers.index(spare)
            for row in (headers, *body):
                del row[position]
            lines = table(headers, body, right, elastic)

    legend = []
    if shared := ", ".join(f"{name} {value}" for name, value in alike.items() if value):
        legend.append(f"in every row: {shared}")
    if columns:
        legend += [meaning for name, meaning in columns.legend.items() if name in headers]
    if "F/B" in headers:
        legend.append("F/B: FLOPs per byte")
    if "time" in headers:
        legend.append("time: of one call, with ~ if estimated")
        if "estimate" in headers:
            legend.append("estimate: what the card should take for it")
        if any(row["time"].endswith("+?") for row in cells):
            legend.append(_UNPRICED)
    if "share" in headers:
        legend.append(f"share: {_meaning_of_shares(selected)}")
    return [*lines, *wrap("; ".join(legend)), *wrap(_roll_up(ranking.calls))]


def _roll_up(calls: CallTable) -> str:
    ops, places = codes(calls.rows["op"])
    totals = np.bincount(places[calls.first_rows], calls.time_shares, minlength=len(ops))
    shares: Counter[str] = Counter()
    for op, share in zip(ops, totals, strict=True):
        shares[short_op(op)] += share
    greatest = (+shares).most_common(_MOST_OPS_ROLLED_UP)
    if len(greatest) < 2:
        return ""
    return "time by op: " + ", ".join(f"{op} {percent(share)}" for op, share in greatest)


def _varying_sizes(selected: Selected) -> dict[str, list[str]]:
    """By model, the fields of `RunSizes` in which its selected runs differ."""
    counts = [(name, "count_distinct", pc.CountOptions("all")) for name in _RUN_HEADERS]
    by_model = selected.rows.select(RunSizes._fields).group_by("model", use_threads=False)
    models = by_model.aggregate(counts).to_pylist()
    varying = {
        row["model"]: [name for name in _RUN_HEADERS if row[f"{name}_count_distinct"] > 1]
        for row in models
    }
    return {model: names for model, names in varying.items() if names}


def _models_cell(stats: CallStats, varying: dict[str, list[str]]) -> str:
    """`llama3_8b b1 s512 tp8 +2`: the run that it matters most to, and how many other models."""
    run = stats.main_run
    if run is None or run.model not in varying:
        return some_models(stats.models)
    words = {
        "batch_size": run.batch_size and f"b{run.batch_size}",
        "seq_len": run.seq_len and f"s{run.seq_len}",
        "tp": f"tp{run.tp or 1}",
        "gpu": _card_cell(run.gpu),
    }
    label = " ".join([run.model, *(str(words[name]) for name in varying[run.model] if words[name])])
    return some_models([label, *stats.models[1:]])


def _card_cell(gpu: str | None) -> str | None:
    card = card_named(gpu)
    return gpu if card is None else short_name(card)


def _shared_columns(calls: CallTable) -> Columns | None:
    is_one_family = calls.are_of_family(calls[0].family).all()
    if is_one_family and all(size_cells(stats.signature) for stats in calls):
        return family_record(calls[0].signature.op).columns
    return None


def _call_cells(stats: CallStats, sized: bool) -> dict[str, Any]:
    signature = stats.signature
    if sized:
        inputs = {**size_cells(signature), "dtype": main_dtype(signature)}
    else:
        inputs = {"inputs": brief(signature)}
    return {
        "id": signature.id[:SHORT_ID],
        "op": short_op(signature.op),
        **inputs,
        "mask": signature.mask,
        "calls": f"{stats.count:,}",
    }


def _cost_cells(
    stats: CallStats, cumulative_share: float | None, by: str, is_unpriced: bool
) -> dict[str, Any]:
    cumulative = None if cumulative_share is None else f"{cumulative_share:.0%}"
    if by != "time":
        flops_per_byte = intensity(stats)
        return {"cum": cumulative, "F/B": flops_per_byte and quantity(round(flops_per_byte, 1))}
    beside = None
    if stats.is_timed_by_measurement:
        time = duration(stats.measured_us)
        beside = None if is_unpriced else f"~{duration(stats.estimated_us)}"
    else:
        time = f"~{duration(stats.estimated_us)}" + "+?" * is_unpriced
    return {"time": time, "estimate": beside, "share": percent(stats.time_share), "cum": cumulative}


def signature_details(stats: CallStats, selected: Selected) -> list[str]:
    """What `show ID` prints."""
    signature = stats.signature
    rows = selected.rows_of(signature)
    sizes = {name: size for name, size in stats.costs.sizes.items() if size is not None}
    cost = {"FLOPs": stats.flops, "bytes": stats.bytes, "FLOPs per byte": intensity(stats)}
    workload = selected.workload_of(rows)
    is_unpriced = workload.unpriced.any()
    time = f"{duration(stats.estimated_us)} for one call on {stats.card or 'a CPU'}"
    facts = {
        "id": signature.id,
        "op": f"{signature.op} ({stats.family})",
        "signature": str(signature).replace("|", " | ").replace("->", " -> "),
        "device": signature.device,
        "sizes": ", ".join(f"{name}={size}" for name, size in sizes.items()),
        "one call": ", ".join(f"{quantity(n)} {unit}" for unit, n in cost.items() if n is not None),
        "estimated": f"unpriced; its memory traffic alone takes {time}" if is_unpriced else time,
        "measured": stats.measured_us and f"{duration(stats.measured_us)} for one call",
        "kernels": ", ".join(pc.list_flatten(rows["kernels"]).unique().drop_null().to_pylist()),
        "calls": f"{stats.count:,}",
        "caveats": ", ".join(sorted(stats.caveats)),
    }
    for index, tensor in enumerate(signature.input_tensors):
        facts[f"tensor {index}"] = _tensor_notes(tensor, signature.device)
    lines = [line for name, text in facts.items() if text for line in wrap(f"{name}: {text}")]
    if stats.card is not None:
        for reason in workload.slow_paths():
            lines += wrap(f"slow path: {reason}")
    return [*lines, "", *_run_table(rows.to_pylist())]


def _run_table(rows: list[dict[str, Any]]) -> list[str]:
    """Where it was called, with a column for each size that any of those runs has."""
    sizes = {name: title for name, title in _RUN_HEADERS.items() if any(row[name] for row in rows)}
    names = ["model", "mode", *sizes, "phase", "execution", "count", "module"]
    body = [[(row | {"gpu": _card_cell(row["gpu"])})[name] for name in names] for row in rows]
    headers = [sizes.get(name, name) for name in names]
    if len(sizes) > 2:
        headers.pop()  # so that the module goes below each row
    return table(headers, body, ["batch", "length", "TP", "count"], ["model", "card", "module"])


def _tensor_notes(tensor: TensorSpec, device: str) -> str:
    """What the signature's text leaves out."""
    notes = []
    if tensor.offset:
        notes.append(f"{tensor.offset} bytes past alignment")
    if tensor.same_as is not None:
        notes.append(f"is tensor {tensor.same_as}")
    if tensor.device != device:
        notes.append(f"on {tensor.device}")
    if tensor.summary:
        notes.append(f"values {tensor.summary.low} to {tensor.summary.high}")
    return ", ".join(notes)
