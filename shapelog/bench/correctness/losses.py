"""Inputs on which a loss shows its mistakes: ignored labels, and rows that a mean cannot hide.

On random inputs every row has about the same loss, so their mean hardly moves if a few are lost
or get the wrong target. Here most rows are predicted perfectly and add nothing, and a few carry
the whole loss. Losing one of those, or giving any other row a wrong target, then shows.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shapelog.bench.correctness.memory import exact_copy
from shapelog.core.ops import family_of
from shapelog.core.ops.members import OpSet
from shapelog.core.signature import Signature
from shapelog.core.signature.region import GRAD_OUTPUT
from shapelog.rebuild.bound import Call
from shapelog.rebuild.inputs import Draft
from shapelog.rebuild.tensors import assign

LINEAR = OpSet("fused::linear_cross_entropy.")
OF_LOGITS = OpSet("fused::cross_entropy. fused::linear_cross_entropy.")
WITH_IGNORED = OpSet("nll_loss* fused::cross_entropy. fused::linear_cross_entropy.")
_OF_CLASSES = OpSet("nll_loss* multi_margin_loss* fused::*cross_entropy.")
_OF_DISTANCES = OpSet("mse_loss smooth_l1_loss huber_loss")
_OF_SIGNS = OpSet("binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss")

_MARGIN = 40.0  # of the predicted logit over the others, whose probabilities then vanish in fp32
_TOP = 3.0  # the predicted logit: near zero, so that rounding it costs little
_PREDICTED_CLASSES = 16
_FEW = 4


def reduction_of(arguments: Mapping[str, Any]) -> str:
    """`none`, `mean` or `sum`. aten's ops number them."""
    reduction = arguments.get("reduction", "mean")
    return reduction if isinstance(reduction, str) else ("none", "mean", "sum")[reduction]


def ignore_index(arguments: Mapping[str, Any]) -> int:
    """The target that marks a row as not counted."""
    return int(arguments.get("ignore_index", -100))


def is_reduced(signature: Signature) -> bool:
    """Whether it is the forward pass of a loss that returns one number for many rows."""
    arguments = signature.arguments
    is_loss = signature.op in OF_LOGITS or (
        family_of(signature.op) == "loss" and {"reduction", "target"} <= set(arguments)
    )
    if not is_loss or GRAD_OUTPUT in arguments or reduction_of(arguments) == "none":
        return False
    return bool(arguments["target"].numel > 1)


def ignore_labels(draft: Draft) -> None:
    """A prompt that is not counted, then rows that all are, then rows of which few are."""
    count = draft["target"].numel()
    rows = torch.arange(count)
    is_sparse = rows >= count // 2
    ignored = (rows < max(count // 4, 1)) | (is_sparse & ((count - 1 - rows) % 4 != 0))
    if is_reduced(draft.signature):  # the parts differ in loss, so a mean of their means is off
        _predict_classes(draft, is_sparse | ignored)
    _ignore(draft, ignored)


def ignore_most_labels(draft: Draft) -> None:
    """For a loss to which every counted row adds something, however well it is predicted."""
    carriers = _carriers(draft["target"].numel())
    # From the end, every other counted row is missed.
    _predict_classes(draft, carriers & (carriers.flip(0).cumsum(0).flip(0) % 2 == 1))
    _ignore(draft, ~carriers)


def ignore_all_labels(draft: Draft) -> None:
    """As in a batch that was cut off before its answers."""
    _ignore(draft, torch.tensor(True).expand(draft["target"].numel()))


def _ignore(draft: Draft, rows: Tensor) -> None:
    target = draft["target"]
    draft["target"] = target.masked_fill(
        rows.reshape(target.shape).to(target.device), ignore_index(draft)
    )


def predict_nearly_all(draft: Draft) -> None:
    """Leave the whole loss to a few rows, or to a few elements where each has its own target."""
    op, target = draft.signature.op, draft["target"]
    missed = _carriers(target.numel())
    if op in _OF_CLASSES:
        _predict_classes(draft, missed)
        return
    missed = missed.view(target.shape).to(target.device)
    most = torch.finfo(draft["self"].dtype).max / 16
    if op in _OF_DISTANCES:
        miss = min(4.0 * target.numel(), most) ** 0.5
        draft["self"] = draft["target"] + miss * missed
    elif op in _OF_SIGNS:
        is_positive = target > target.median()
        labels = is_positive.float()
        draft["target"] = 2 * labels - 1 if "margin" in op else labels
        predicted = (is_positive ^ missed).float()
        # These are judged on a scale of 1, which the mean must reach. `soft_margin_loss` overflows.
        size = _MARGIN if "margin" in op else min(_MARGIN + target.numel(), most)
        is_probability = op.startswith("aten.binary_cross_entropy.")
        draft["self"] = predicted if is_probability else size * (2 * predicted - 1)


def _carriers(count: int) -> Tensor:
    """The ends, the two sides of an edge that all power-of-two blocks share, and two by chance."""
    edge = 1 << max((count - 1).bit_length() - 1, 0)
    places = [count - 1, 0, edge - 1, edge % count, *torch.randint(count, (2,)).tolist()]
    chosen = torch.zeros(count, dtype=torch.bool)
    chosen[places[: max(count // 4, 1)]] = True
    return chosen


def _predict_classes(draft: Draft, missed: Tensor) -> None:
    """Each row is sure of one class, which is its target unless the row is `missed`."""
    is_linear, target = draft.signature.op in LINEAR, draft["target"]
    scores = draft["weight"].T if is_linear else draft.get("logits", draft.get("self"))
    if scores.dim() < 2:
        return
    classes = scores.size(1)
    most = min(_PREDICTED_CLASSES, len(scores) - 1) if is_linear else _PREDICTED_CLASSES
    pool = [classes - 1, 0, *torch.randint(classes, (_PREDICTED_CLASSES,)).tolist()]
    pool = [choice for choice in dict.fromkeys(pool) if choice != ignore_index(draft)][:most]
    if len(pool) < 2:
        return
    turns = torch.randint(len(pool), missed.shape)
    turns[missed] = torch.arange(int(missed.sum())) % len(pool)  # so the last class is among them
    chosen = torch.tensor(pool)
    draft["target"] = chosen[turns].view(target.shape)
    turns = ((turns + missed.long()) % len(pool)).to(scores.device)
    chosen = chosen.to(scores.device)
    if is_linear:  # a feature for each predicted class, and one that lowers every logit
        x, weight = draft["x"], draft["weight"]
        x[:, : len(pool)] = weight[:, : len(pool)] = 0
        x.scatter_(1, turns[:, None], _MARGIN)
        weight[chosen, torch.arange(len(pool), device=chosen.device)] = 1
        x[:, len(pool)], weight[:, len(pool)] = _TOP - _MARGIN, 1
        return
    predicted = chosen[turns].view(target.shape).unsqueeze(1)
    # `nll_loss` takes logarithms of probabilities.
    top = 0 if "nll" in draft.signature.op else _TOP
    tops = (scores.gather(1, predicted) + top) * bool(top)
    assign(scores, (scores + (top - _MARGIN)).scatter_(1, predicted, tops))


def with_few_wrong_targets(call: Call) -> Call | None:
    """What a kernel in effect computes if it misreads a few targets. None if we cannot say."""
    if not any(call.op in ops for ops in (_OF_CLASSES, _OF_DISTANCES, _OF_SIGNS)):
        return None
    target = call.arguments["target"]
    flat = target.flatten().clone()
    if call.op in _OF_DISTANCES:  # a wrong target can be any number, so two misses are mended
        predicted = call.arguments["self"].flatten().to(flat.dtype)
        places = (predicted - flat).abs().topk(2).indices
        flat[places] = predicted[places]
    else:
        places = torch.linspace(0.1, 0.9, _FEW).mul(len(flat)).long().to(flat.device)
        low, high = flat.aminmax()
        flat[places] = torch.where(flat[places] == high, low, high)
    changed = exact_copy(target)
    assign(changed, flat.view(target.shape))
    return Call(call.op, call.arguments | {"target": changed})
