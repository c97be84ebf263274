"""Attention written out in full, as the reference for every backend's forward and backward op."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shapelog.core.ops import family_of, traits
from shapelog.core.ops.attention import (
    MASK_NAMES,
    QUERY_OFFSETS,
    is_bottom_right,
    is_sequence_first,
)
from shapelog.core.signature import Signature, TensorSpec
from shapelog.rebuild.call import Call

_SCORES_AT_A_TIME = 1 << 22

Jitter = Callable[[Tensor], Tensor]  # in place; it stands for the rounding of an intermediate


def first_given(call: Call, *names: str) -> Any:
    """Each backend has its own name for an argument."""
    given = (call.arguments.get(name) for name in names)
    return next((value for value in given if value is not None), None)


def mask_of(call: Call) -> Tensor | None:
    return first_given(call, *MASK_NAMES)


def is_plain(call: Call) -> bool:
    """Whether it is attention that `scaled_dot_product_attention` could do: not packed, say."""
    name = str(call.op)
    if family_of(name) != "sdpa" or name in traits.RETURNS_ONLY_SAVED:
        return False
    extras = first_given(
        call, *QUERY_OFFSETS, "alibi_slopes", "seqused_k", "seqlen_k", "block_table"
    )
    return call.arguments["query"].dim() == 4 and (extras is None or not is_sequence_first(name))


def heads_first(call: Call, tensor: Tensor) -> Tensor:
    """As [batch, heads, length, size], or back again."""
    return tensor.transpose(1, 2) if is_sequence_first(str(call.op)) else tensor


class Band(NamedTuple):
    """Query `i` sees the keys from `i + lowest` to `i + highest`. None is no bound."""

    lowest: int | None
    highest: int | None

    def within(self, queries: int, keys: int) -> "Band":
        """Without the bounds that hide nothing. A plain causal bound stays, as kernels know it."""
        lowest, highest = self
        if lowest is not None and lowest <= 1 - queries:
            lowest = None
        if highest and highest >= keys - 1:
            highest = None
        return Band(lowest, highest)

    def visible(self, queries: range, keys: int, device: torch.device) -> Tensor:
        mask = torch.ones(len(queries), keys, dtype=torch.bool, device=device)
        if self.lowest is not None:
            mask.triu_(queries.start + self.lowest)
        if self.highest is not None:
            mask.tril_(queries.start + self.highest)
        return mask


def band_of(call: Call) -> Band:
    """What causality and a sliding window leave of the keys."""
    name, args = str(call.op), call.arguments
    before, after = args.get("window_size_left"), args.get("window_size_right")
    if isinstance(args.get("window_size"), int):  # this one counts the query's own position
        before = args["window_size"] - 1
    if args.get("is_causal") or args.get("custom_mask_type"):
        after = 0
    shift = 0
    if is_bottom_right(name, args.get("custom_mask_type")):
        shift = heads_first(call, args["key"]).size(2) - heads_first(call, args["query"]).size(2)
    return Band(
        None if before is None or before < 0 else shift - before,
        None if after is None or after < 0 else shift + after,
    )


def learns_mask(call: Call) -> bool:
    args = call.arguments
    return bool(args.get("bias_requires_grad") or any(args.get("grad_input_mask", ())[3:]))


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
