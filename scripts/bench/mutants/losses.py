"""A language model's loss as fused patterns, in both passes, and aten's other reduced losses."""

import functools
import math

import torch
import torch.nn.functional as F

from scripts.bench.mutants.subject import (
    BOUNDS,
    FORMULA,
    INDEXING,
    LABELS,
    MASKING,
    RANGE,
    RIGHT,
    TRAINING,
    Subject,
    recorded,
    widened,
)
from shapelog import ShapeLog
from shapelog.core.ops.regions import is_backward

aten = torch.ops.aten
_BLOCK = 128
_CHUNK = 48


def loss_call(dtype, small, *, op="cross_entropy", backward=False, softcap=None, **options):
    """A batch in which no label happens to be ignored, over GPT-2's vocabulary cut to a sixth."""
    rows, classes = (200, 601) if small else (500, 8377)
    x, weight = (torch.ones(n, 64, dtype=dtype, requires_grad=True) for n in (rows, classes))
    with ShapeLog(fused=True) as log:
        logits = x @ weight.T
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        F.cross_entropy(logits, torch.arange(rows) + 1, **options).sum().backward()
    return next(call for call in log.logs[f"fused.{op}"] if is_backward(call) == backward)


def _logsumexp(variant, logits):
    if variant == "subtracts no max":
        return logits.exp().sum(-1).log()
    if variant == "drops the last partial block":
        return logits[:, : logits.size(1) // _BLOCK * _BLOCK].logsumexp(-1)
    if variant in ("merges blocks", "merges empty blocks carelessly"):
        parts = logits.split(_BLOCK, -1)
        if variant == "merges blocks":
            return torch.stack([part.logsumexp(-1) for part in parts]).logsumexp(0)
        tops = torch.stack([part.amax(-1) for part in parts])
        sums = torch.stack(
            [(p - t[:, None]).exp().sum(-1) for p, t in zip(parts, tops, strict=True)]
        )
        return (tops + sums.log()).logsumexp(0)
    if variant not in ("online softmax", "online softmax without a guard"):
        return logits.logsumexp(-1)
    top, total = torch.full_like(logits[:, 0], -math.inf), 0
    for part in logits.split(_BLOCK, -1):
        new_top = torch.maximum(top, part.amax(-1))
        base = new_top.nan_to_num(neginf=0.0) if variant == "online softmax" else new_top
        total = total * (top - base).exp() + (part - base[:, None]).exp().sum(-1)
        top = new_top
    return top + total.log()


def _picked(variant, logits, classes):
    """The logit of each row's target."""
    if variant == "never reads the target":
        return logits.nan_to_num(neginf=0.0).mean(-1)
    if variant == "takes the top logit for the target's":
        return logits.amax(-1)
    if variant == "multiplies by a one-hot row":
        return (logits * F.one_hot(classes, logits.size(1))).sum(-1)
    if variant == "shifts the targets by a row":
        classes = classes.roll(1)
    if variant == "misreads four targets":
        classes = classes.index_copy(0, torch.arange(101, 105), classes[105:109])
    if variant == "keeps targets in 8 bits":
        classes = classes % 256
    picked = logits.gather(1, classes[:, None]).flatten()
    if variant == "misses a target in the last class":
        return picked.where(classes != logits.size(1) - 1, 0)
    return picked


def _mean(variant, losses, counted):
    if variant == "averages the means of chunks":
        chunks = zip(losses.split(_CHUNK), counted.split(_CHUNK), strict=True)
        return torch.stack([part[kept].mean() for part, kept in chunks if kept.any()]).mean()
    rows = torch.arange(len(losses))
    lost = {
        "drops the last row": rows == len(losses) - 1,
        "drops the first row": rows == 0,
        "drops each block's last row": rows % _BLOCK == _BLOCK - 1,
    }.get(variant, rows < 0)
    if variant == "samples every other row":
        counted = counted & (rows % 2 == 0)
    summed = ~lost if variant == "adds the ignored rows" else counted & ~lost
    count = len(losses) if variant == "divides by all rows" else counted.sum()
    return losses.where(summed, 0).sum() / count


def _loss(variant, logits, target, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    counted = target >= 0 if variant == "ignores only negative labels" else target != ignore_index
    total = _logsumexp(variant, logits)
    losses = total - _picked(variant, logits, target.clamp(min=0))
    if label_smoothing and variant != "ignores label_smoothing":
        losses = losses.lerp(total - logits.mean(-1), label_smoothing)
    if variant == "adds a z-loss in training" and logits.requires_grad:
        losses = losses + 1e-2 * total.square()
    if reduction == "none":
        return losses if variant == "adds the ignored rows" else losses.where(counted, 0)
    if reduction == "mean":
        return _mean(variant, losses, counted)
    if variant == "rescales a mean":
        return _mean(variant, losses, counted) * counted.sum()
    return losses.where(counted, 0)[: -1 if variant == "drops the last row" else None].sum()


class _EarlyGradient(torch.autograd.Function):
    """It makes the logits' gradient in the forward pass, as fused losses do."""

    @staticmethod
    def forward(ctx, variant, logits, target):
        counted, classes = target != -100, target.clamp(min=0)
        loss = _loss("plain", logits, target)
        if ctx.needs_input_grad[1]:
            slopes = logits.softmax(-1) - F.one_hot(classes, logits.size(1))
            if variant == "recovers probabilities by division":
                slopes = slopes * logits / logits
            if variant != "gives ignored rows a gradient":
                slopes *= counted[:, None]
            count = len(target) if variant == "divides the gradient by all rows" else counted.sum()
            ctx.slopes, ctx.variant = slopes / count, variant
            if variant == "reads the loss from its gradient":
                loss = _loss("plain", ctx.slopes, target)
        return loss

    @staticmethod
    def backward(ctx, gradient):
        ignores = ctx.variant == "ignores the incoming gradient"
        return None, ctx.slopes if ignores else ctx.slopes * gradient, None


_EARLY = (
    *("early gradient", "gives ignored rows a gradient", "divides the gradient by all rows"),
    *("reads the loss from its gradient", "ignores the incoming gradient"),
    "recovers probabilities by division",
)


def _wide_loss(variant, logits, target, **options):
    if variant in _EARLY:
        return _EarlyGradient.apply(variant, logits, target)
    return _loss(variant, logits, target, **options)


def cross_entropy(variant, logits, target, **options):
    return _wide_loss(variant, *widened(variant, logits), target, **options).to(logits.dtype)


def linear_cross_entropy(variant, x, weight, target, softcap=None, **options):
    if variant == "rounds its logits":
        logits = (x @ weight.T).float()
    else:
        logits = F.linear(*widened(variant, x, weight))
    if softcap and variant == "clamps at the cap":
        logits = logits.clamp(-softcap, softcap)
    elif softcap and variant == "omits the cap's gradient":
        logits = logits + (softcap * torch.tanh(logits / softcap) - logits).detach()
    elif softcap and variant == "caps with a sigmoid":
        logits = softcap * (2 * torch.sigmoid(2 * logits / softcap) - 1)
    elif softcap and variant != "ignores the cap":
        logits = softcap * torch.tanh(logits / softcap)
    return _wide_loss(variant, logits, target, **options).to(x.dtype)


def mse_call(dtype, small):
    """A diffusion model's, on its latents."""
    x = torch.ones(2 if small else 16, 4, 31, 31, dtype=dtype)
    return recorded(aten.mse_loss.default, x, x.clone())


def mse(variant, x, target):
    errors = torch.sub(*widened(variant, x, target)).flatten()
    kept = {
        "drops the last term": errors[:-1],
        "drops the last partial block": errors[: len(errors) // _BLOCK * _BLOCK],
    }
    return (kept.get(variant, errors).square().sum() / len(errors)).to(x.dtype)


def _subject(name, variants, kernel=cross_entropy, **options):
    op = kernel.__name__
    return Subject(name, functools.partial(loss_call, op=op, **options), kernel, variants)


SUBJECTS = (
    _subject(
        "cross entropy",
        {
            RIGHT: "plain, fp64, online softmax, merges blocks, early gradient",
            BOUNDS: """drops the last row, drops the first row, drops each block's last row,
                drops the last partial block, samples every other row""",
            INDEXING: """never reads the target, takes the top logit for the target's,
                shifts the targets by a row, misreads four targets, keeps targets in 8 bits,
                misses a target in the last class""",
            LABELS: "divides by all rows, adds the ignored rows, averages the means of chunks",
            MASKING: """online softmax without a guard, merges empty blocks carelessly,
                multiplies by a one-hot row""",
            RANGE: "subtracts no max",
            TRAINING: "adds a z-loss in training, reads the loss from its gradient",
        },
    ),
    _subject(
        "cross entropy that ignores class 0",
        {RIGHT: "plain", LABELS: "ignores only negative labels"},
        ignore_index=0,
    ),
    _subject(
        "summed cross entropy",
        {RIGHT: "plain", LABELS: "rescales a mean", BOUNDS: "drops the last row"},
        reduction="sum",
    ),
    _subject(
        "cross entropy by row",
        {RIGHT: "online softmax", LABELS: "adds the ignored rows"},
        reduction="none",
    ),
    _subject(
        "smoothed cross entropy",
        {RIGHT: "plain", FORMULA: "ignores label_smoothing", BOUNDS: "drops the last row"},
        label_smoothing=0.1,
    ),
    _subject(
        "cross entropy backward",
        {
            RIGHT: "plain, early gradient",
            LABELS: "gives ignored rows a gradient, divides the gradient by all rows",
            MASKING: "recovers probabilities by division",
            TRAINING: "ignores the incoming gradient",
        },
        backward=True,
    ),
    _subject(
        "linear cross entropy",
        {
            RIGHT: "plain, rounds its logits, online softmax",
            BOUNDS: "drops the last row, drops the last partial block",
            INDEXING: "never reads the target, misreads four targets",
            LABELS: "divides by all rows, averages the means of chunks",
        },
        linear_cross_entropy,
    ),
    _subject(
        "linear cross entropy backward",
        {RIGHT: "rounds its logits, early gradient", LABELS: "gives ignored rows a gradient"},
        linear_cross_entropy,
        backward=True,
    ),
    _subject(
        "capped cross entropy",
        {RIGHT: "plain, caps with a sigmoid", FORMULA: "ignores the cap, clamps at the cap"},
        linear_cross_entropy,
        softcap=30.0,
    ),
    _subject(
        "capped cross entropy backward",
        {RIGHT: "plain", TRAINING: "omits the cap's gradient"},
        linear_cross_entropy,
        softcap=30.0,
        backward=True,
    ),
    Subject(
        "mean squared error",
        mse_call,
        mse,
        {RIGHT: "plain, fp64", BOUNDS: "drops the last term, drops the last partial block"},
    ),
)
