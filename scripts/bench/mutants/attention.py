"""Flash attention's calls as a GPU logs them, forward and backward, with and without dropout."""

import functools
import math

import torch

from scripts.bench.mutants.subject import (
    BOUNDS,
    FORMULA,
    INDEXING,
    PRECISION,
    RANDOMNESS,
    RANGE,
    RIGHT,
    Subject,
    widened,
)
from shapelog.core.signature import Signature, TensorSpec, contiguous_strides, short_dtype

_OP = "aten._scaled_dot_product_flash_attention"


def _spec(dtype, *shape):
    return TensorSpec(shape, short_dtype(str(dtype)), contiguous_strides(shape), "cuda")


def flash_call(dtype, small, *, backward=False, dropout=0.0, decoding=False):
    """Four query heads that share two key heads, over 500 tokens, or 4,000 when decoding."""
    keys = 70 if small else 4000 if decoding else 500
    queries = 1 if decoding else keys
    query, key = _spec(dtype, 1, 4, queries, 64), _spec(dtype, 1, 2, keys, 64)
    logsumexp = _spec(torch.float32, 1, 4, queries)
    inputs = {"query": query, "key": key, "value": key}
    options = {"dropout_p": dropout, "is_causal": not decoding}
    if not backward:
        inputs |= options | {"return_debug_mask": False, "scale": 0.125}
        return Signature(f"{_OP}.default", tuple(inputs.items()), (query, logsumexp))
    inputs = {"grad_out": query, **inputs, "out": query, "logsumexp": logsumexp}
    inputs |= {"cum_seq_q": None, "cum_seq_k": None, "max_q": queries, "max_k": keys, **options}
    seeds = {"philox_seed": _spec(torch.uint64, 2), "philox_offset": _spec(torch.uint64)}
    inputs |= seeds | {"scale": 0.125}
    return Signature(f"{_OP}_backward.default", tuple(inputs.items()), (query, key, key))


def _shared(variant, tensor):
    """A key or value head for each query head."""
    if variant == "pairs the wrong heads":
        return tensor.repeat(1, 2, 1, 1)
    return tensor.repeat_interleave(2, 1)


def _scores(variant, q, k, is_causal, scale):
    scale = {"ignores the scale": 1.0, "scales by 1/d": 1 / q.size(-1)}.get(variant, scale)
    scores = q @ k.mT * scale
    query, key = torch.arange(q.size(2))[:, None], torch.arange(k.size(2))
    hidden = key > query if is_causal else key < 0
    if variant == "sees one key ahead":
        hidden = key > query + 1
    if variant == "misses its own key":
        hidden = (key >= query) & (key > 0)
    if variant == "masks whole tiles only":
        hidden = key // 32 > query // 32
    if variant == "forgets distant keys":
        hidden = hidden | (key < query - k.size(2) * 0.9)
    if variant == "drops the last key":
        hidden = hidden | (key == k.size(2) - 1)
    if variant == "drops the last partial tile":
        hidden = hidden | (key >= k.size(2) // 64 * 64)
    if variant == "masks with -100":
        return scores.masked_fill(hidden, -100)
    return scores.masked_fill(hidden, -math.inf)


def _dropout(variant, weights, rate):
    """What each weight is multiplied by."""
    if not rate or variant == "ignores dropout_p":
        return 1.0
    rate = {"drops twice as many": 2 * rate}.get(variant, rate)
    stream = torch.Generator().manual_seed(1) if variant == "reuses its seed" else None
    kept = torch.rand(weights.shape, generator=stream) >= rate
    return kept if variant == "does not rescale" else kept / (1 - rate)


def _online(variant, scores, v):
    top = torch.full_like(scores[..., :1], 0 if variant == "starts the max at 0" else -math.inf)
    total, out = torch.zeros_like(top), 0
    for tile, values in zip(scores.split(64, -1), v.split(64, 2), strict=True):
        new_top = torch.maximum(top, tile.amax(-1, keepdim=True))
        weights, shrink = (tile - new_top).exp(), (top - new_top).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        out = out * (1 if variant == "does not rescale its sum" else shrink) + weights @ values
        top = new_top
    return out / total, top + total.log()


def forward(variant, query, key, value, dropout_p, is_causal, debug, *, scale):
    q, k, v = widened(variant, query, _shared(variant, key), _shared(variant, value))
    scores = _scores(variant, q, k, is_causal, scale)
    if variant == "rounds its scores":
        scores = scores.to(query.dtype).float()
    if variant == "counts padded keys":
        scores, v = torch.cat([scores, scores[..., :1] * 0], -1), torch.cat([v, v[:, :, :1] * 0], 2)
    if variant in ("online softmax", "starts the max at 0", "does not rescale its sum"):
        out, logsumexp = _online(variant, scores, v)
        return out.to(query.dtype), logsumexp.squeeze(-1)
    top = 0 if variant == "subtracts no max" else scores.amax(-1, keepdim=True)
    if variant in ("exp2", "exp2 without log2(e)"):
        weights = torch.exp2((scores - top) * (math.log2(math.e) if variant == "exp2" else 1))
    else:
        weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True)
    if variant == "rounds its weights":
        weights = weights.to(query.dtype).float()
    out = ((weights * _dropout(variant, weights, dropout_p)) @ v / total).to(query.dtype)
    logsumexp = (top + total.log()).squeeze(-1).float()
    if variant == "saves logsumexp in base 2":
        logsumexp *= math.log2(math.e)
    return out if variant == "returns only its output" else (out, logsumexp)


def backward(variant, d_out, query, key, value, out, logsumexp, *rest, scale):
    dropout_p, is_causal = rest[4:6]
    tensors = d_out, query, _shared(variant, key), _shared(variant, value), out
    d_out, q, k, v, out = widened(variant, *tensors)
    scores = _scores(variant, q, k, is_causal, scale)
    recomputes = variant in ("recomputes the softmax", "fp64") or dropout_p
    weights = scores.softmax(-1) if recomputes else (scores - logsumexp[..., None]).exp()
    factors = _dropout(variant, weights, dropout_p)
    if recomputes:
        out = weights * factors @ v
    delta = 0 if variant == "omits the row sum" else (d_out * out).sum(-1, keepdim=True)
    d_scores = weights * (d_out @ v.mT * factors - delta)
    if variant == "rounds its weights":
        weights, d_scores = (tensor.to(query.dtype).float() for tensor in (weights, d_scores))
    d_q = d_scores @ k * scale
    if variant == "skips the last query":
        d_scores[:, :, -1] = weights[:, :, -1] = 0
    d_k = d_scores.mT @ q * (1 if variant == "does not scale dK" else scale)
    d_v = (weights * factors).mT @ d_out
    d_k, d_v = (tensor.unflatten(1, (-1, 2)) for tensor in (d_k, d_v))
    if variant == "overwrites shared heads":
        d_k, d_v = d_k[:, :, 1:], d_v[:, :, 1:]
    d_k, d_v = d_k.sum(2), d_v.sum(2)
    if variant == "skips the last 16 keys":
        d_k[:, :, -16:] = d_v[:, :, -16:] = 0
    if variant == "skips the last key":
        d_k[:, :, -1] = d_v[:, :, -1] = 0
    return tuple(tensor.to(query.dtype) for tensor in (d_q, d_k, d_v))


SUBJECTS = (
    Subject(
        "attention",
        flash_call,
        forward,
        {
            RIGHT: """plain, fp64, online softmax, exp2, rounds its weights, rounds its scores,
                returns only its output""",
            BOUNDS: """drops the last key, drops the last partial tile, counts padded keys,
                forgets distant keys""",
            INDEXING: """sees one key ahead, misses its own key, masks whole tiles only,
                pairs the wrong heads""",
            FORMULA: """ignores the scale, scales by 1/d, exp2 without log2(e),
                does not rescale its sum, saves logsumexp in base 2""",
            PRECISION: "computes in bf16, computes in tf32",
            RANGE: "subtracts no max, starts the max at 0, masks with -100",
        },
    ),
    Subject(
        "decoding attention",
        functools.partial(flash_call, decoding=True),
        forward,
        {
            RIGHT: "online softmax, rounds its weights, rounds its scores",
            BOUNDS: "drops the last key, drops the last partial tile, counts padded keys",
        },
    ),
    Subject(
        "attention with dropout",
        functools.partial(flash_call, dropout=0.1),
        forward,
        {
            RIGHT: "plain",
            RANDOMNESS: "ignores dropout_p, does not rescale, drops twice as many, reuses its seed",
        },
    ),
    Subject(
        "attention backward",
        functools.partial(flash_call, backward=True),
        backward,
        {
            RIGHT: "plain, fp64, recomputes the softmax, rounds its weights",
            BOUNDS: "skips the last 16 keys, skips the last key, skips the last query",
            INDEXING: "sees one key ahead, overwrites shared heads",
            FORMULA: "omits the row sum, does not scale dK",
            PRECISION: "computes in bf16",
        },
    ),
    Subject(
        "attention backward with dropout",
        functools.partial(flash_call, backward=True, dropout=0.1),
        backward,
        {RIGHT: "plain", RANDOMNESS: "ignores dropout_p", BOUNDS: "skips the last 16 keys"},
    ),
)
