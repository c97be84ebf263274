"""What `shapelog show` prints of regions."""

from collections.abc import Sequence
from typing import Any

from shapelog._util.text import duration, table, width, wrap
from shapelog.analysis.fusion import Saving
from shapelog.core.ops.brief import SHORT_ID, some_models
from shapelog.core.ops.regions import is_backward
from shapelog.core.signature import Signature, TensorSpec
from shapelog.core.signature.region import GRAD_OUTPUT
from shapelog.query.select import Selected

_NUMBERS = ("calls", "eager", "fused", "saves")


def region_keys(saving: Saving) -> dict[str, Any]:
    """What a pattern's JSON object has beyond any signature's."""
    signature = saving.stats.signature
    return {
        "phase": "backward" if is_backward(signature) else "forward",
        "requires_grad": bool(signature.region and signature.region.requires_grad),
        "fused_us": saving.fused_us,
        "total_saving_us": saving.total_us,
    }


def region_table(savings: Sequence[Saving], selected: Selected) -> list[str]:
    """A row for each region, with what fusing it would save."""
    cells = [_cells(saving) for saving in savings]
    alike = {
        name: cells[0][name]
        for name in ("pattern", "pass", "models")
        if len({row[name] for row in cells}) == 1
    }
    headers = [name for name in cells[0] if name not in alike]
    body = [[row[name] for name in headers] for row in cells]
    if len(table(headers, body, _NUMBERS)[0]) > width():
        headers.pop()  # so that the inputs go below each row, whole
    legend = [
        "eager: one call as the model makes it",
        "fused: the least that one kernel could take",
        "saves: the difference, in all the calls of one step",
        f"all are {selected.times.basis}",
    ]
    if alike:
        legend.insert(0, "in every row: " + ", ".join(f"{k} {v}" for k, v in alike.items()))
    if {"cross_entropy", "linear_cross_entropy"} <= {row["pattern"] for row in cells}:
        legend.append("linear_cross_entropy includes a cross_entropy, so do not add the two")
    return [*table(headers, body, _NUMBERS, ["models"]), *wrap("; ".join(legend))]


def _cells(saving: Saving) -> dict[str, str]:
    stats, keys = saving.stats, region_keys(saving)
    direction = keys["phase"]
    if direction == "forward" and keys["requires_grad"]:
        direction = "with grad"
    return {
        "id": stats.signature.id[:SHORT_ID],
        "pattern": stats.signature.op.partition(".")[2],
        "pass": direction,
        "calls": f"{stats.count:,}",
        "eager": f"~{duration(saving.eager_us)}",
        "fused": f"~{duration(saving.fused_us)}",
        "saves": f"~{duration(saving.total_us)}",
        "models": some_models(stats.models),
        "inputs": _inputs(stats.signature),
    }


def _inputs(signature: Signature) -> str:
    assert signature.region is not None
    keywords, weights = signature.region.keywords, signature.region.weights
    words = []
    for name, value in signature.inputs:
        if name == GRAD_OUTPUT or name in weights[1:]:
            continue
        if isinstance(value, TensorSpec):
            words.append(f"{value.dtype}[{','.join(map(str, value.shape))}]")
        elif name in keywords and not weights:
            words.append(f"{name}={value}")
    return " ".join(words) + (f" +{len(weights) - 1}" if weights[1:] else "")


def region_details(saving: Saving) -> list[str]:
    """For a pattern's own page."""
    signature = saving.stats.signature
    flows_to = signature.region.requires_grad if signature.region else ()
    members = ", ".join(call.op.removeprefix("aten.") for call in signature.members)
    keywords = signature.region.keywords if signature.region else ()
    names = [name for name, _ in signature.inputs if name not in (*keywords, GRAD_OUTPUT)]
    return [
        *wrap(f"your function: f({', '.join([*names, '*', *keywords] if keywords else names)})"),
        *wrap(f"eager calls: {members}"),
        *wrap(f"one fused kernel: at least {duration(saving.fused_us)}, estimated"),
        *wrap(f"gradients flow to: {', '.join(flows_to) or 'nothing'}"),
    ]
