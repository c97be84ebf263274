"""The recent calls of a program as a graph, which holds layouts and no tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shapelog._util.trees import leaves
from shapelog.capture.autograd import NodeName
from shapelog.core.run import NOWHERE, Place

VIEWS = (
    *("reshape", "squeeze", "unsqueeze", "expand", "t", "transpose", "permute", "slice", "select"),
    *("split", "split_with_sizes", "unbind", "view_as_complex", "view_as_real"),
)
NOISE = "bernoulli"  # traced so that dropout can be told apart, and no step of any pattern


@dataclass(eq=False, slots=True)
class Node:
    """What a tensor held between two writes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: str
    requires_grad: bool = False  # whether autograd tracks the calls that use it
    call: "TracedCall | None" = None  # None if no pattern could contain the call that made it
    users: list["TracedCall"] = field(default_factory=list)

    @property
    def function(self) -> str | None:
        return None if self.call is None else self.call.function

    @property
    def args(self) -> tuple[Any, ...]:
        """Those of the call that made it."""
        return self.call.args if self.call else ()

    def is_last_dim(self, dims: Any) -> bool:
        return tuple(dims if isinstance(dims, list) else [dims]) in ((-1,), (len(self.shape) - 1,))


@dataclass(eq=False, slots=True)
class TracedCall:
    """A recent call, between the nodes that it read and wrote."""

    function: str  # a key of `STEP_FUNCTIONS`
    args: tuple[Any, ...]  # with nodes for tensors
    kwargs: dict[str, Any]
    inputs: list[Node]
    outputs: list[Node] = field(default_factory=list)
    site: Any = None  # the recorder's; None for a call that a pattern has made up
    serial: int = -1  # its place in the program's order
    autograd_node: NodeName | None = None
    in_place: bool = False

    @property
    def place(self) -> Place:
        """Where the program made it, or for a made-up call its first input."""
        source = self.inputs[0].call if self.site is None else None
        return source.place if source else getattr(self.site, "place", NOWHERE)

    def argument(self, position: int, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else default


def made_up(function: str, like: Node, *args: Any, instead_of: TracedCall | None = None) -> Node:
    """A result with the layout of `like`, from a call that the program did not make just so."""
    inputs = leaves(Node, args)
    call = TracedCall(function, args, {}, inputs)
    if instead_of is not None:
        call = replace(instead_of, args=args, inputs=inputs, outputs=[])
    node = Node(like.shape, like.strides, like.offset, like.dtype, like.device, call=call)
    call.outputs.append(node)
    return node


def before_upcast(node: Node) -> Node:
    """A model that widens a tensor to compute with it would give a fused kernel the narrow one."""
    while node.function == "to":
        source = node.args[0]
        if not source.dtype.is_floating_point or source.dtype.itemsize >= node.dtype.itemsize:
            break
        node = source
    return node


def after_cast(node: Node, dtype: torch.dtype) -> Node:
    """A result as it is cast back to `dtype`, if it is."""
    if node.dtype == dtype:
        return node
    casts = (call.outputs[0] for call in node.users if call.function == "to")
    return next((cast for cast in casts if cast.dtype == dtype), node)


def reshaped(node: Node, shape: tuple[int, ...]) -> Node | None:
    """The view of this shape that the program took of it."""
    if node.shape == shape:
        return node
    views = (call.outputs[0] for call in node.users if call.function in ("reshape", "unsqueeze"))
    return next((view for view in views if view.shape == shape), None)


def viewed(node: Node) -> Iterator[Node]:
    """The nodes of which it is a view, the nearest first."""
    while node.function in VIEWS:
        node = node.args[0]
        yield node
