"""Softmax and attention that take their scores a block at a time, some of them masked."""

import functools
import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from scripts.bench.mutants.subject import (
    INDEXING,
    MASKING,
    RIGHT,
    TRAINING,
    Subject,
    recorded,
    widened,
)
from shapelog import ShapeLog

aten = torch.ops.aten
_BLOCK = 32


def _softmax(variant, scores):
    if variant == "replaces -inf with 0":
        scores = scores.nan_to_num(neginf=0.0)
    if variant == "clamps scores at -10":
        scores = scores.where(scores.isfinite(), -10)
    parts = scores.split(_BLOCK, -1)
    if variant == "splits the row carelessly":
        logs = [p.amax(-1) + (p - p.amax(-1, True)).exp().sum(-1).log() for p in parts]
        return (scores - torch.stack(logs, -1).logsumexp(-1, True)).exp()
    start = torch.finfo(scores.dtype).min if variant == "starts the max finite" else -math.inf
    top, total = torch.full_like(scores[..., :1], start), 0
    for part in parts:
        new_top = torch.maximum(top, part.amax(-1, keepdim=True))
        base = new_top if variant in _UNGUARDED else new_top.nan_to_num(neginf=0.0)
        total = total * (top - base).exp() + (part - base).exp().sum(-1, keepdim=True)
        top = new_top
    return (scores - top).exp() / total


_UNGUARDED = ("has no guard", "starts the max finite")


def scores_call(dtype, small, op=aten._softmax.default):
    """Eager attention's."""
    scores = torch.ones(1, 1 if small else 12, 150, 150, dtype=dtype)
    return recorded(op, scores, -1, *([] if op is aten._safe_softmax.default else [False]))


def softmax(variant, x, dim, half_to_float):
    return _softmax(variant, *widened(variant, x)).to(x.dtype)


def safe_softmax(variant, x, dim):
    weights = _softmax(variant, *widened(variant, x))
    return (weights if variant == "gives NaN for an empty row" else weights.nan_to_num()).to(
        x.dtype
    )


def log_softmax_backward_call(dtype, small):
    x = torch.ones(16, 1001 if small else 50257, dtype=dtype)
    return recorded(aten._log_softmax_backward_data.default, x, x.clone(), -1, dtype)


def log_softmax_backward(variant, gradient, output, dim, dtype):
    gradient, output = widened(variant, gradient, output)
    result = gradient - output.exp() * gradient.sum(-1, keepdim=True)
    if variant == "zeroes masked places":
        result = result.where(output.isfinite(), 0)
    return result.to(dtype)


def attention_call(dtype, small, *, mask):
    """Two sequences, under one of the masks that models build."""
    length = 100 if small else 400
    keys = torch.arange(length)
    causal, documents = keys <= keys[:, None], keys * 7 // (2 * length)
    masks = {
        "bias": torch.ones(2, 2, length, length, dtype=dtype),
        "padded": (keys >= torch.tensor([[3], [0]]))[:, None, None],
        "packed": causal & (documents == documents[:, None]),
    }
    x = torch.ones(2, 2, length, 64, dtype=dtype)
    with ShapeLog() as log:
        F.scaled_dot_product_attention(x, x.clone(), x.clone(), masks[mask])
    [signature] = log.logs[str(aten._scaled_dot_product_flash_attention_for_cpu.default)]
    return signature


def attention(variant, query, key, value, dropout_p=0.0, is_causal=False, *, attn_mask):
    q, k, v, mask = widened(variant, query, key, value, attn_mask)
    if variant == "uses the first sequence's mask":
        mask = mask[:1]
    if variant == "takes the mask for causal":
        mask = torch.full_like(mask, -math.inf).triu(1)
    scores = q @ k.mT / math.sqrt(q.size(-1))
    if variant == "relies on causality":
        scores = scores + torch.full_like(mask, -math.inf).triu(1)
    return (_softmax(variant, scores + mask) @ v).to(query.dtype)


def training_call(dtype, small):
    """A softmax in a run that has a backward pass."""
    return replace(scores_call(dtype, small), in_training=True)


def training_softmax(variant, x, dim, half_to_float):
    if variant == "writes through out=":  # which autograd refuses to follow
        return torch.softmax(x, -1, out=torch.empty_like(x))
    weights = _softmax(variant, *widened(variant, x))
    if x.requires_grad and variant == "returns what it saves":
        weights = weights.log()
    if x.requires_grad and torch.is_grad_enabled() and variant == "drops weights in training":
        weights = F.dropout(weights, 0.1)
    return weights.to(x.dtype)


SUBJECTS = (
    Subject(
        "masked softmax",
        scores_call,
        softmax,
        {
            RIGHT: "plain, starts the max finite",
            MASKING: """has no guard, splits the row carelessly, replaces -inf with 0,
                clamps scores at -10""",
        },
    ),
    Subject(
        "safe softmax",
        functools.partial(scores_call, op=aten._safe_softmax.default),
        safe_softmax,
        {RIGHT: "plain", MASKING: "gives NaN for an empty row"},
    ),
    Subject(
        "log softmax backward",
        log_softmax_backward_call,
        log_softmax_backward,
        {RIGHT: "plain", MASKING: "zeroes masked places"},
    ),
    Subject(
        "attention with a bias",
        functools.partial(attention_call, mask="bias"),
        attention,
        {
            RIGHT: "plain, starts the max finite",
            MASKING: "has no guard, splits the row carelessly, replaces -inf with 0",
        },
    ),
    Subject(
        "padded attention",
        functools.partial(attention_call, mask="padded"),
        attention,
        {RIGHT: "plain", MASKING: "has no guard", INDEXING: "uses the first sequence's mask"},
    ),
    Subject(
        "packed attention",
        functools.partial(attention_call, mask="packed"),
        attention,
        {
            RIGHT: "plain, relies on causality",
            MASKING: "has no guard, takes the mask for causal",
        },
    ),
    Subject(
        "softmax in training",
        training_call,
        training_softmax,
        {
            RIGHT: "plain, writes through out=",
            TRAINING: "returns what it saves, drops weights in training",
        },
    ),
)
