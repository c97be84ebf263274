"""A function that stands for a forward call, or through autograd for a backward one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shapelog._util.trees import leaves


@dataclass(frozen=True)
class Passes:
    """A forward pass that is bound to its inputs, and for a backward call its gradient too."""

    forward: Callable[[], Any]
    tracked: list[Tensor]  # the inputs that require gradients
    gradient: Tensor | None = None  # of the output

    def run(self) -> Any:
        """The output, or the gradients after both passes, since either may do the other's work."""
        if not self.tracked:
            return self.forward()
        with torch.enable_grad():
            output = self.forward()
        if self.gradient is None or output is NotImplemented:
            return output
        return self.backward(output, self.gradient)

    def backward(self, output: Any, gradient: Tensor, retain_graph: bool = False) -> Any:
        """The gradients of the tracked inputs, or the only one."""
        output = _first_float(output)
        if output is None or not output.requires_grad:
            raise TypeError(
                "a backward call needs a result that autograd can differentiate; "
                "select only the forward phase"
            )
        found = torch.autograd.grad(
            output, self.tracked, gradient, retain_graph=retain_graph, materialize_grads=True
        )
        return found if len(found) > 1 else found[0]

    def has_own_backward(self) -> bool:
        """Whether this is the first half of a kernel whose author also wrote the second."""
        if not self.tracked or self.gradient is not None:
            return False
        output = _first_float(self.run())
        if output is None or not _has_custom_node(output):
            return False
        try:
            self.backward(output, torch.ones_like(output))
        except Exception:  # a custom op has such a node even if it has no backward pass
            return False
        return True


def _first_float(results: Any) -> Tensor | None:
    return next((tensor for tensor in leaves(Tensor, results) if tensor.is_floating_point()), None)


def _has_custom_node(output: Tensor) -> bool:
    pending, seen = [output.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name():
            return True
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]
    return False
