"""The autograd engine's private APIs."""

from collections.abc import Callable

import torch


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Calls it when the backward pass that is running on this thread has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
