"""The collectives of tensor parallelism, each with the one that its gradient needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shapelog._torch import llm as private
from shapelog._torch.distributed import join_fake_group

_Exchange = Callable[[Tensor], Tensor]


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: _Exchange, backward: _Exchange) -> Tensor:
        ctx.exchange = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.exchange(grad), None, None


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


class Group:
    """Rank 0 of a process group whose other ranks do not exist, so no data moves."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self._name = join_fake_group(ranks)

    def copy(self, tensor: Tensor) -> Tensor:
        """For an input that every rank uses, and whose gradients must therefore be summed."""
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        return _Paired.apply(tensor, _unchanged, self._all_reduce)

    def sum(self, tensor: Tensor) -> Tensor:
        return _Paired.apply(tensor, self._all_reduce, _unchanged)

    def gather(self, tensor: Tensor) -> Tensor:
        """Joins the ranks' parts along the last dimension."""
        return _Paired.apply(tensor, self._all_gather, self._own_part)

    def scatter(self, tensor: Tensor) -> Tensor:
        """Keeps this rank's part of the last dimension."""
        return _Paired.apply(tensor, self._own_part, self._all_gather)

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        return private.all_reduce(tensor.contiguous(), self._name)

    def _all_gather(self, tensor: Tensor) -> Tensor:
        stacked = private.all_gather(tensor.contiguous(), self.ranks, self._name)
        return torch.cat(stacked.chunk(self.ranks), dim=-1)

    def _own_part(self, tensor: Tensor) -> Tensor:
        return tensor[..., : tensor.size(-1) // self.ranks].contiguous()
