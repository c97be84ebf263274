"""`F.cross_entropy(x @ weight.T, target)`, whose logits a fused kernel need never store."""

import math
from dataclasses import replace

from shapelog.capture.patterns.cross_entropy import match_loss
from shapelog.capture.patterns.formula import computes, evaluate, sources
from shapelog.capture.patterns.graph import Node, TracedCall, before_upcast, made_up
from shapelog.capture.patterns.match import Match, PatternRule


def _match(call: TracedCall) -> Match | None:
    loss = match_loss(call)
    if loss is None or "weight" in loss.keywords:  # class weights would take the matrix's name
        return None
    product = _before_copies(next(iter(loss.rewired), loss.arguments["logits"]))
    keywords = dict(loss.keywords)
    if capped := _before_softcap(product):
        product, keywords["softcap"] = capped
    if product.function != "mm" or product.shape != loss.arguments["logits"].shape:
        return None
    x, columns = product.args
    weight = replace(
        columns, shape=columns.shape[::-1], strides=columns.strides[::-1], call=None, users=[]
    )
    arguments = {"x": x, "weight": weight, "target": loss.arguments["target"]}
    return Match(loss.output, arguments, keywords, {columns: made_up("t", columns, weight)})


def _before_copies(node: Node) -> Node:
    while node.function in ("reshape", "clone") or before_upcast(node) is not node:
        node = node.args[0]
    return node


def _before_softcap(logits: Node) -> tuple[Node, float] | None:
    """The product behind `cap * tanh(product / cap)`, and the cap.

    A constant may be added, as where a sigmoid does the capping, because softmax ignores it.
    """
    for source in sources(logits):
        if source is logits or (product := _before_copies(source)).function != "mm":
            continue
        shift = evaluate(logits, {source: 0.0})
        cap = float(f"{evaluate(logits, {source: math.inf}) - shift:.7g}")

        def capped(x: float, cap: float = cap, shift: float = shift) -> float:
            return cap * math.tanh(x / cap) + shift

        if 0 < cap < math.inf and computes(logits, [source], capped, [[cap / 3], [-1.7 * cap]]):
            return product, cap
    return None


PATTERN = PatternRule("fused.linear_cross_entropy", ("nll_loss",), _match)
