"""One train or eval step of any model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Stepper:
    """Runs a model's training or inference step."""

    model: torch.nn.Module
    args: list[Any]
    kwargs: dict[str, Any]
    loss: Callable[[Any], torch.Tensor]
    optimizer: torch.optim.Optimizer | None  # None in eval

    def __call__(self) -> None:
        if self.optimizer is None:
            with torch.no_grad():
                self.model(*self.args, **self.kwargs)
            return
        self.optimizer.zero_grad()
        self.loss(self.model(*self.args, **self.kwargs)).backward()
        self.optimizer.step()
