"""RMSNorm as one kernel. transformers' own takes eight, which in decoding are mostly latency."""

import copy
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shapelog._torch import internals


def use_fused_norms(network: Any) -> None:
    offsets: dict[tuple, int | None] = {}
    for norm in network.modules():
        eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
        names = [name for name, _ in norm.named_parameters()]
        if type(norm).__name__.endswith("RMSNorm") and names == ["weight"] and eps:
            if (kind := (type(norm), norm.weight.shape)) not in offsets:
                offsets[kind] = _offset(norm, eps)
            if (offset := offsets[kind]) is not None:
                norm.rms_settings = eps, offset
                norm.forward = MethodType(_forward, norm)  # a partial would be compiled apart


def _forward(norm: Any, x: Tensor, *others: Any, **named: Any) -> Tensor:
    if others or named or x.shape[-1:] != norm.weight.shape:  # such as a gate
        return type(norm).forward(norm, x, *others, **named)
    return _normalize(norm, x, *norm.rms_settings)


def _normalize(norm: Any, x: Tensor, eps: float, offset: int) -> Tensor:
    return F.rms_norm(x, norm.weight.shape, norm.weight + 1 if offset else norm.weight, eps)


def _offset(norm: Any, eps: float) -> int | None:
    """What its scale adds to its weight, by a trial. None if it computes something else."""
    with internals.without_modes(), torch.device("cpu"):
        trial, width = copy.copy(norm), norm.weight.size(-1)
        vars(trial)["weight"] = torch.linspace(-2, 3, width)
        x = torch.linspace(-1, 4, 2 * width).view(1, 2, width)
        try:
            expected = trial.forward(x)
            results = [_normalize(trial, x, eps, offset) for offset in (0, 1)]
            return [torch.allclose(y, expected, atol=1e-5) for y in results].index(True)
        except (ValueError, TypeError, RuntimeError):
            return None
