"""Turning a program's calls into the graph."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog._util.trees import leaves
from shapelog.capture.autograd import latest_node
from shapelog.capture.patterns.graph import NOISE, VIEWS, Node, TracedCall, made_up
from shapelog.capture.patterns.halves import join, whole_of
from shapelog.core.ops import bare_name
from shapelog.core.ops.regions import STEP_FUNCTIONS

_FUNCTION_OF_OP = {
    "_to_copy": "to",
    "view": "reshape",
    "_unsafe_view": "reshape",
    "_log_softmax": "log_softmax",
    "_fused_rms_norm": "rms_norm",
    "nll_loss_forward": "nll_loss",
    "nll_loss2d_forward": "nll_loss2d",
}
_BINARY = ("add", "sub", "mul", "div", "pow")
_RETURN_STATISTICS = ("rms_norm", "nll_loss", "nll_loss2d")  # after their one real result
_ASSIGNED = "assigned"  # among a storage's nodes, the view that `copy_` filled last
_tracers = itertools.count()


class _Traits(NamedTuple):
    function: str | None  # None for an op that no pattern contains
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it writes


def _traits(op: Any) -> _Traits:
    if not isinstance(op, internals.OpOverload):
        return _Traits(None, ())
    parameters = internals.parameters(op)
    written = tuple((place, p.name) for place, p in enumerate(parameters) if p.written)
    name = bare_name(op).removesuffix("_")
    function = _FUNCTION_OF_OP.get(name, name)
    if name == "bernoulli":
        return _Traits(NOISE, written)
    is_step = op.namespace == "aten" and function in STEP_FUNCTIONS and str(op) != "aten.view.dtype"
    writes_elsewhere = written and (written != ((0, "self"),) or function in VIEWS)
    return _Traits(function if is_step and not writes_elsewhere else None, written)


class Tracer:
    """Tensors are known by their storage and layout.

    Nodes hang on the storage, so that they go with it. A weak reference to each tensor would do
    as well, but `torch.utils.swap_tensors` refuses tensors that have one.
    """

    def __init__(self) -> None:
        self._attribute = f"_shapelog_nodes_{next(_tracers)}"
        self._traits: dict[int, _Traits] = {}  # by the `id` of an op, which the recorder holds
        self._homes: dict[Node, tuple[dict, tuple]] = {}
        self._serials = itertools.count()

    def trace(
        self, op: Any, args: tuple, kwargs: dict[str, Any], result: Any, site: Any
    ) -> list[TracedCall]:
        """Notes a call that has returned. Gives the calls that a pattern could now contain."""
        if op is torch.ops.aten.copy_.default and all(map(_is_dense, leaves(Tensor, args))):
            return self._assignment(args[0], args[1], site)
        traits = self._traits.get(id(op)) or self._traits.setdefault(id(op), _traits(op))
        call = None
        if traits.function is not None:
            call = self._call(traits.function, args, kwargs, result)
        for place, name in traits.written:
            self.overwritten(args[place] if place < len(args) else kwargs.get(name))
        if call is None:
            return []
        call.site, call.in_place = site, bool(traits.written)
        results = result if isinstance(result, list | tuple) else [result]
        for tensor in results[:1] if call.function in _RETURN_STATISTICS else results:
            is_inexact = tensor.is_floating_point() or tensor.is_complex()
            is_tracked = is_inexact and call.autograd_node is not None
            call.outputs.append(self._node(tensor, is_tracked, call))
        return [call]

    def _assignment(self, view: Tensor, source: Any, site: Any) -> list[TracedCall]:
        """`view[...] = source`. It enters the graph only once the view's other half is assigned."""
        value = self._known(source) if isinstance(source, Tensor) else None
        before = vars(view.untyped_storage()).pop(self._attribute, {})
        if value is None or value.shape != view.shape or value.device != view.device.type:
            return []
        piece = made_up("to", Node(*_layout(view), value.device), value, view.dtype)
        assert piece.call is not None
        piece.call.site, piece.call.serial = site, next(self._serials)
        if value.requires_grad:  # autograd wraps the node of a copy into a view in the next node
            piece.requires_grad, piece.call.autograd_node = True, latest_node(later=1)
        nodes = vars(view.untyped_storage()).setdefault(self._attribute, {})
        earlier = before.pop(_ASSIGNED, piece)
        first, second = sorted((earlier, piece), key=lambda node: node.offset)
        if (found := whole_of(first, second)) is None:
            # The other half is untouched, and a rotation in place reads it again.
            nodes |= {k: n for k, n in before.items() if whole_of(piece, n) or whole_of(n, piece)}
            nodes[_ASSIGNED] = piece
            return []
        calls = [earlier.call, piece.call, *join(first, second, *found)]
        for call in calls:
            for node in call.inputs:
                node.users.append(call)
        whole = calls[-1].outputs[0]
        key = whole.shape, whole.strides, whole.offset, whole.dtype, whole.requires_grad
        nodes[key], self._homes[whole] = whole, (nodes, key)
        return calls

    def overwritten(self, tensors: Any) -> None:
        for tensor in filter(_is_dense, leaves(Tensor, tensors)):
            vars(tensor.untyped_storage()).pop(self._attribute, None)

    def _call(
        self, function: str, args: tuple, kwargs: dict[str, Any], result: Any
    ) -> TracedCall | None:
        tensors = leaves(Tensor, args)
        if not all(map(_is_dense, (*tensors, *leaves(Tensor, result)))):
            return None
        if function == NOISE:
            return TracedCall(NOISE, (), {}, [], serial=next(self._serials))
        if function in _BINARY and (len(args) > 2 or kwargs):  # `alpha`, or a rounding mode
            return None
        if function == "to":
            if result.device != args[0].device:
                return None
            args, kwargs = (args[0], result.dtype), {}
        elif function == "log_softmax":  # its last argument asks for an fp32 result
            args = (*args[:2], result.dtype) if args[2] else args[:2]

        call = TracedCall(function, (), kwargs, [], serial=next(self._serials))
        call.args = tuple(self._argument(arg, call) for arg in args)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            call.autograd_node = latest_node()
        return call

    def _argument(self, value: Any, call: TracedCall) -> Any:
        if isinstance(value, list | tuple):
            return [self._argument(item, call) for item in value]
        if not isinstance(value, Tensor):
            return value
        node = self._node(value, value.requires_grad and torch.is_grad_enabled())
        node.users.append(call)
        call.inputs.append(node)
        return node

    def _known(self, tensor: Tensor) -> Node | None:
        nodes = vars(tensor.untyped_storage()).get(self._attribute, {})
        return nodes.get((*_layout(tensor), tensor.requires_grad and torch.is_grad_enabled()))

    def _node(self, tensor: Tensor, requires_grad: bool, call: TracedCall | None = None) -> Node:
        """A view that was taken before keeps its first node. A detached tensor gets another."""
        nodes = vars(tensor.untyped_storage()).setdefault(self._attribute, {})
        layout = _layout(tensor)
        key = *layout, requires_grad
        node = nodes.get(key)
        if node is None:
            node = nodes[key] = Node(*layout, tensor.device.type, requires_grad, call)
            self._homes[node] = nodes, key
        return node

    def forget(self, call: TracedCall) -> None:
        """Cuts an old call out of the graph, so that a long program's graph stays small."""
        for node in call.inputs:
            node.users.remove(call)
        for node in call.outputs:
            if node.call is call:
                node.call = None
        for node in (*call.inputs, *call.outputs):
            if not node.users and node.call is None and node in self._homes:
                nodes, key = self._homes.pop(node)
                del nodes[key]


def _layout(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int, torch.dtype]:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
