"""Attention written out in full, as the reference for every backend's forward and backward op."""

from collections.abc import Callable

import torch
from torch import Tensor

from shapelog.core.ops import family_of
from shapelog.core.signature import Signature, TensorSpec
from shapelog.rebuild.attention import (
    band_of,
    first_given,
    heads_first,
    learns_mask,
    mask_of,
)
from shapelog.rebuild.bound import Call

_SCORES_AT_A_TIME = 1 << 22

Jitter = Callable[[Tensor], Tensor]  # in place; it stands for the rounding of an intermediate


def saves_logsumexp(signature: Signature) -> bool:
    if family_of(signature.op) != "sdpa" or "backward" in signature.op:
        return False
    if signature.arguments.get("compute_log_sumexp") is False or "math" in signature.op:
        return False
    saved = signature.outputs[1:2]
    return all(isinstance(spec, TensorSpec) and spec.numel > 0 for spec in saved)


def unpadded_logsumexp(call: Call, logsumexp: Tensor) -> Tensor:
    """One backend pads each head's values, and another adds a dimension."""
    batch, heads, length, _ = heads_first(call, call.arguments["query"]).shape
    if logsumexp.dim() < 3 or logsumexp.shape[:2] != (batch, heads):
        return logsumexp
    return logsumexp.flatten(2)[..., :length]


def written_out(call: Call, jitter: Jitter) -> tuple[Tensor, ...]:
    """The output and its logsumexp, or the gradients, without dropout and in the inputs' dtype.

    The scores and the output are jittered, because kernels round them. That matters most going
    backward, where each gradient is a small difference between two products.
    """
    query, key, value = (heads_first(call, call.arguments[n]) for n in ("query", "key", "value"))
    batch, heads, length, width = query.shape
    sharing, keys = heads // key.size(1), key.size(2)
    scale = call.arguments.get("scale")
    scale = width**-0.5 if scale is None else scale
    band, mask = band_of(call), mask_of(call)
    gradient = first_given(call, "grad_out", "grad_out_")
    scores_shape = batch, heads, length, keys

    out = query.new_empty(batch, heads, length, value.size(3))
    logsumexp = query.new_empty(batch, heads, length)
    d_query, d_key, d_value = (t.new_zeros(t.shape) for t in (query, key, value))
    d_mask = query.new_zeros(scores_shape) if learns_mask(call) else None
    step = max(_SCORES_AT_A_TIME // max(batch * keys, 1), 1)
    for head in range(heads):
        k, v = key[:, head // sharing], value[:, head // sharing]
        for start in range(0, length, step):
            rows = slice(None), head, slice(start, start + step)
            q = query[rows]
            visible = band.visible(range(start, start + q.size(1)), keys, q.device)
            bias = _additive(visible, q.dtype)
            if mask is not None:
                bias = bias + _additive(mask.expand(scores_shape)[rows], q.dtype)
            scores = (q * scale) @ k.mT
            if gradient is None:
                scores = jitter(scores)
            masked = scores + bias
            top = masked.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
            weights = masked.sub_(top).exp_()
            total = weights.sum(-1, keepdim=True)
            divisor = total.clamp(min=1)  # no key at all gives zeros
            if gradient is None:
                # Kernels disagree about a query that sees no key, and a NaN here means "anything".
                unseeing = torch.where(total == 0, torch.nan, 0.0)
                out[rows] = weights @ v / divisor + unseeing
                logsumexp[rows] = (top + total.log() + unseeing).squeeze(-1)
                continue
            d_out = heads_first(call, gradient)[rows]
            saved_out = jitter(weights @ v / divisor)
            # Going backward, the logsumexp is the saved one, whatever the scores are rounded to.
            weights = jitter(scores).add_(bias).sub_(top).exp_().div_(divisor)
            d_weights = jitter(d_out @ v.mT).sub_((d_out * saved_out).sum(-1, keepdim=True))
            d_scores = jitter(d_weights.mul_(weights))
            d_query[rows] = d_scores @ k * scale
            d_key[:, head // sharing] += d_scores.mT @ q * scale
            d_value[:, head // sharing] += weights.mT @ d_out
            if d_mask is not None:
                d_mask[rows] = d_scores
    if gradient is None:
        return heads_first(call, out), logsumexp
    gradients = tuple(heads_first(call, tensor) for tensor in (d_query, d_key, d_value))
    if d_mask is None or mask is None:
        return gradients
    return *gradients, d_mask.sum_to_size(mask.shape)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, 0.0, -torch.inf).to(dtype) if mask.dtype == torch.bool else mask
