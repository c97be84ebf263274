"""`F.cross_entropy` with class indices, which torch runs as a log-softmax and an NLL loss."""

from dataclasses import replace
from typing import Any

from shapelog.capture.patterns.formula import evaluate, results
from shapelog.capture.patterns.graph import (
    Node,
    TracedCall,
    before_upcast,
    made_up,
    reshaped,
    viewed,
)
from shapelog.capture.patterns.match import Match, PatternRule
from shapelog.core.signature import contiguous_strides

_REDUCTIONS = ("none", "mean", "sum")


def match_loss(call: TracedCall) -> Match | None:
    scores, target = before_upcast(call.args[0]), call.args[1]
    if scores.function != "log_softmax":
        scores = next((node for node in viewed(scores) if node.function == "log_softmax"), scores)
    if scores.function != "log_softmax" or len(scores.shape) < 2:
        return None
    logits, dim = scores.args[:2]
    target_shape = (logits.shape[0], *logits.shape[2:])
    target = next((n for n in (target, *viewed(target)) if n.shape == target_shape), None)
    reduction = _REDUCTIONS[call.argument(3, 1)]
    loss = reshaped(call.outputs[0], target_shape if reduction == "none" else ())
    if dim % len(logits.shape) != 1 or target is None or loss is None:
        return None

    keywords: dict[str, Any] = {}
    if call.argument(2) is not None:
        keywords["weight"] = before_upcast(call.args[2])
    if call.argument(4, -100) != -100:
        keywords["ignore_index"] = call.args[4]
    if reduction != "mean":
        keywords["reduction"] = reduction
    if smoothed := _smoothed(loss, scores):
        loss, keywords["label_smoothing"] = smoothed
    narrow, rewired = _before_upcast_and_views(logits)
    return Match(loss, {"logits": narrow, "target": target}, keywords, rewired)


def _smoothed(loss: Node, scores: Node) -> tuple[Node, float] | None:
    """torch adds `1 - smoothing` times the loss to a multiple of the sum of all the scores."""
    weighted = [call.outputs[0] for call in scores.users if call.function == "mul"]
    if not any(call.function == "sum" for node in (scores, *weighted) for call in node.users):
        return None
    for total, rest in results(loss, [loss]):
        if rest is not None and total.function == "add" and rest.function == "mul":
            smoothing = 1 - evaluate(total, {loss: 1.0, rest: 0.0})
            factor = rest.args[1]
            if isinstance(factor, float) and abs(factor * scores.shape[1] - smoothing) < 1e-9:
                return total, round(smoothing, 12)
    return None


def _before_upcast_and_views(logits: Node) -> tuple[Node, dict[Node, Node]]:
    """Models widen their logits and then flatten them. A fused kernel gets them flat and narrow."""
    wide = logits
    while wide.function == "reshape":
        wide = wide.args[0]
    narrow = before_upcast(wide)
    if wide is logits or narrow is wide:
        return before_upcast(logits), {}
    strides = contiguous_strides(logits.shape)
    flat = replace(narrow, shape=logits.shape, strides=strides, call=None, users=[])
    return flat, {logits: made_up("to", logits, flat, logits.dtype, instead_of=wide.call)}


PATTERN = PatternRule("fused.cross_entropy", ("nll_loss", "nll_loss2d"), match_loss)
