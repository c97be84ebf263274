"""A tensor that is filled by assigning to its two halves, seen as the join that it amounts to."""

from dataclasses import replace

from shapelog.capture.patterns.graph import Node, TracedCall, made_up
from shapelog.core.signature import contiguous_strides


def whole_of(first: Node, second: Node) -> tuple[Node, bool] | None:
    """The layout whose last dimension two views share out, and whether they alternate."""
    if not first.shape or (first.shape, first.strides) != (second.shape, second.strides):
        return None
    half, step, gap = first.shape[-1], first.strides[-1], second.offset - first.offset
    interleaved = step == 2 * gap
    if first.dtype != second.dtype or gap <= 0 or not (interleaved or gap == half * step):
        return None
    shape, strides = (*first.shape[:-1], 2 * half), (*first.strides[:-1], min(step, gap))
    return Node(shape, strides, first.offset, first.dtype, first.device), interleaved


def join(first: Node, second: Node, whole: Node, interleaved: bool) -> list[TracedCall]:
    """Made-up calls that give what `whole` holds. The last has its layout."""
    if interleaved:
        pairs = made_up("stack", _dense(whole, (*first.shape, 2)), [first, second], -1)
        nodes = [pairs, made_up("reshape", _dense(whole, whole.shape), pairs, list(whole.shape))]
    else:
        nodes = [made_up("cat", _dense(whole, whole.shape), [first, second], -1)]
    nodes.append(made_up("to", whole, nodes[-1], whole.dtype))
    for node in nodes:
        node.requires_grad = first.requires_grad or second.requires_grad
    return [node.call for node in nodes if node.call is not None]


def _dense(like: Node, shape: tuple[int, ...]) -> Node:
    return replace(like, shape=shape, strides=contiguous_strides(shape), offset=0)
