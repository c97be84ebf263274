"""Inputs with whole blocks of -inf, as padding, windows and a masked vocabulary give.

A kernel that takes its scores a block at a time meets a block whose maximum is -inf, and a careless
one then subtracts -inf from itself. Every row keeps a finite score, so the true result is finite.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from shapelog._torch.tensors import distinct_part
from shapelog.bench.correctness import losses
from shapelog.core.ops import family_of
from shapelog.core.ops.attention import MASK_NAMES
from shapelog.core.ops.members import OpSet
from shapelog.core.signature import Mask, Signature, TensorSpec
from shapelog.rebuild.attention import (
    band_of,
    heads_first,
    is_plain,
)
from shapelog.rebuild.bound import Call
from shapelog.rebuild.call import op_of
from shapelog.rebuild.inputs import Draft
from shapelog.rebuild.rules.masks import mask_values
from shapelog.rebuild.tensors import assign

_SOFTMAXES = OpSet("_softmax _log_softmax _safe_softmax logsumexp")
# Their `output` still holds scores when it is altered. A saved rule then normalises it.
_SOFTMAX_GRADIENTS = OpSet("_softmax_backward_data _log_softmax_backward_data")
_CLASS_SCORES = OpSet("nll_loss_forward nll_loss2d_forward fused::cross_entropy.")
# Twice the image tokens that Chameleon masks. A vocabulary's padding lies at its other end.
_MOST_LEADING_CLASSES = 1 << 14


def alteration(signature: Signature) -> Callable[[Draft], None] | None:
    """What masks this call's scores, if it takes scores or a mask."""
    op, arguments = signature.op, signature.arguments
    if family_of(op) == "sdpa":
        name = next((n for n in MASK_NAMES if isinstance(arguments.get(n), TensorSpec)), None)
        return None if name is None else functools.partial(_mask_keys, name)
    if op in _CLASS_SCORES:
        return _mask_classes
    if op in _SOFTMAXES or op in _SOFTMAX_GRADIENTS:
        name = "self" if op in _SOFTMAXES else "output"
        has_rows = arguments[name].is_floating and arguments[name].shape and arguments["dim"] != ()
        return functools.partial(_mask_rows, name) if has_rows else None
    return None


def _stretches(length: int) -> list[tuple[int, int]]:
    """What rows keep, in turn: a part of the middle, the end, the start, or everything."""
    few = math.ceil(length / 16)
    middle = length * 5 // 8
    return [(middle, min(middle + 2 * few, length)), (length - few, length), (0, few), (0, length)]


def _hide(scores: Tensor, dim: int, stretches: list[tuple[int, int]]) -> None:
    """In place. A boolean mask hides with False."""
    rows = torch.atleast_2d(distinct_part(scores).movedim(dim, -1))
    rows = rows.movedim(max(range(rows.dim() - 1), key=rows.size), 0)
    for turn, (start, end) in enumerate(stretches):
        part = rows[turn :: len(stretches)]
        part[..., :start] = part[..., end:] = scores.is_floating_point() and -math.inf


def _mask_rows(name: str, draft: Draft) -> None:
    dim: int = draft["dim"][-1] if isinstance(draft["dim"], list) else draft["dim"]
    stretches = _stretches(distinct_part(draft[name]).size(dim))
    if "safe" in draft.signature.op:  # which gives zeros for a row that is all -inf
        stretches.append((0, 0))
    _hide(draft[name], dim, stretches)


def _mask_classes(draft: Draft) -> None:
    scores, target = draft.get("logits", draft.get("self")), draft["target"]
    dim = min(scores.dim() - 1, 1)
    stretches = [
        (min(start, _MOST_LEADING_CLASSES), end) for start, end in _stretches(scores.size(dim))
    ]
    # Targets move into their rows' stretches, so that the other blocks hold only -inf.
    places = target.long().flatten().clone()
    is_counted = places != losses.ignore_index(draft)
    if scores.dim() <= 2:
        for turn, (start, end) in enumerate(stretches):
            rows = slice(turn, None, len(stretches))
            moved = start + places[rows] % (end - start)
            places[rows] = moved.where(is_counted[rows], places[rows])
        draft["target"] = places.view(target.shape)
    places = places.where(is_counted, 0).view(target.shape).unsqueeze(dim)
    places = places.view(-1) if scores.dim() == 1 else places
    kept = scores.gather(dim, places)
    _hide(scores, dim, stretches)
    scores.scatter_(dim, places, kept)


def _mask_keys(name: str, draft: Draft) -> None:
    """A logged structure stays, since a kernel may rely on it. Only its padding grows."""
    mask, structure = distinct_part(draft[name]), draft.signature.arguments[name].mask
    call = Call(op_of(draft.signature), dict(draft))
    if not is_plain(call) or mask.dim() < 2 or mask.size(-1) == 1:
        return
    if structure is not None and structure.is_shaped and not structure.biased:
        masked = mask_values(replace(_more_padded(structure), finite=False), mask)
    else:
        masked = mask.clone()
        _hide(masked, -1, _stretches(mask.size(-1)))
    # Kernels disagree about a query that sees no key, so such a one keeps its old row.
    visible = masked if mask.dtype == torch.bool else masked > torch.finfo(mask.dtype).min / 2
    queries = heads_first(call, draft["query"]).size(2)
    band = band_of(call).visible(range(queries), mask.size(-1), mask.device)
    sees = (visible & band).any(-1, keepdim=True)
    assign(draft[name], masked.where(sees if mask.size(-2) > 1 else sees.all(-2, True), mask))


def _more_padded(mask: Mask) -> Mask:
    """Every other sequence is cut to a quarter, on the side where the log has its padding."""
    if mask.spans is None or mask.documents is not None:
        return mask
    pads_left, spans = any(start for start, _ in mask.spans), list(mask.spans)
    for index in range(0, len(spans), 2):
        start, end = spans[index]
        length = math.ceil((end - start) / 4)
        spans[index] = (end - length, end) if pads_left else (start, start + length)
    return replace(mask, spans=tuple(spans))
