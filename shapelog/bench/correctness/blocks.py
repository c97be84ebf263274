"""Splitting a large call by its rows, so that its wide reference fits wherever the call does."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shapelog.bench.correctness import losses
from shapelog.core.ops import family_of
from shapelog.core.ops.members import OpSet
from shapelog.core.signature.region import GRAD_OUTPUT
from shapelog.rebuild.bound import Call
from shapelog.rebuild.region_op import RegionOp

ELEMENTS_AT_A_TIME = 1 << 24
# By op, the arguments that have a row for each row of the result.
_ROW_OPERANDS = (
    (OpSet("mm"), ("self",)),
    (OpSet("bmm"), ("self", "mat2")),
    (OpSet("nll_loss_backward"), ("self", "target", GRAD_OUTPUT)),
    (OpSet("fused::cross_entropy."), ("logits", "target", GRAD_OUTPUT)),
)


def row_blocks(call: Call, result: Tensor) -> Iterator[tuple[Call, int, slice]]:
    """Calls that each give some rows of the result, along a dimension. None if it is small."""
    dim = next((dim for dim, size in enumerate(result.shape[:-1]) if size > 1), None)
    if result.numel() <= ELEMENTS_AT_A_TIME or dim is None or call.written():
        return
    names = _row_operands(call, result, dim)
    step = max(ELEMENTS_AT_A_TIME * result.size(dim) // result.numel(), 1)
    for start in range(0, result.size(dim), step) if names else ():
        rows = slice(start, start + step)
        part = {name: call.arguments[name][(slice(None),) * dim + (rows,)] for name in names}
        if call.op in losses.OF_LOGITS and losses.reduction_of(call.arguments) == "mean":
            share = _counted(call.arguments | part) / _counted(call.arguments)
            part[GRAD_OUTPUT] = call.arguments[GRAD_OUTPUT] * share
        yield Call(call.op, call.arguments | part), dim, rows


def _row_operands(call: Call, result: Tensor, dim: int) -> list[str]:
    arguments, family = call.arguments, family_of(str(call.op))
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    if family == "pointwise" or (family == "softmax" and arguments["dim"] % result.dim() != dim):
        if any(
            0 < t.dim() < result.dim() and dim >= result.dim() - t.dim() for t in tensors.values()
        ):
            return []  # its rows are counted from another dimension
        names = [name for name, tensor in tensors.items() if tensor.dim() == result.dim()]
    else:
        names = [
            name for ops, names in _ROW_OPERANDS if call.op in ops and not dim for name in names
        ]
    shape = result.shape[dim : dim + 1]
    return [
        name for name in names if name in tensors and tensors[name].shape[dim : dim + 1] == shape
    ]


def is_loss_of_logits(call: Call) -> bool:
    """Whether `loss_in_blocks` serves it."""
    return call.op in losses.OF_LOGITS and call.arguments["target"].dtype == torch.int64


def _counted(arguments: dict) -> Tensor:
    """The divisor of a mean."""
    target = arguments["target"]
    is_counted = target != losses.ignore_index(arguments)
    if "logits" in arguments and arguments.get("weight") is not None:
        return arguments["weight"][target[is_counted]].sum(dtype=torch.float64)
    return is_counted.sum(dtype=torch.float64)


def loss_in_blocks(call: Call, jitter: Callable[[Tensor], Tensor]) -> Tensor | tuple[Tensor, ...]:
    """A cross-entropy pattern's loss or gradients, without ever holding all its probabilities."""
    assert isinstance(call.op, RegionOp)
    arguments, is_linear = call.arguments, call.op in losses.LINEAR
    rows_name, reduction = "x" if is_linear else "logits", losses.reduction_of(arguments)
    rows, gradient = arguments[rows_name], arguments.get(GRAD_OUTPUT)
    weight: Any = arguments.get("weight")
    classes = len(arguments["weight"]) if is_linear else rows[0].numel()
    step = max(ELEMENTS_AT_A_TIME // classes, 1)
    divisor = _counted(arguments).clamp(min=1e-30).to(rows.dtype) if reduction == "mean" else 1
    tracked = call.op.requires_grad if gradient is not None else ()
    gradients = {name: torch.zeros_like(arguments[name]) for name in tracked}
    parts = []
    for start in range(0, len(rows), step):
        block = slice(start, start + step)
        logits = rows[block] @ weight.T if is_linear else rows[block].clone()
        scores = (jitter(logits) if is_linear else logits).requires_grad_(bool(tracked))
        with torch.enable_grad():
            cap = arguments.get("softcap")
            loss = F.cross_entropy(
                cap * torch.tanh(scores / cap) if cap else scores,
                arguments["target"][block],
                None if is_linear else weight,
                ignore_index=losses.ignore_index(arguments),
                reduction="none",
                label_smoothing=arguments.get("label_smoothing", 0.0),
            )
        parts.append(loss.detach() / divisor)
        if gradient is None:
            continue
        incoming = gradient[block] if reduction == "none" else gradient.expand_as(loss)
        [d_scores] = torch.autograd.grad(loss, scores, (incoming / divisor).to(loss.dtype))
        if rows_name in gradients:
            gradients[rows_name][block] = jitter(d_scores) @ weight if is_linear else d_scores
        if is_linear and "weight" in gradients:
            gradients["weight"].addmm_(d_scores.T, rows[block])
    if gradient is None:
        return torch.cat(parts) if reduction == "none" else torch.cat(parts).sum()
    return tuple(gradients.values()) if len(gradients) > 1 else gradients[tracked[0]]
