"""Training in fp8. The weights stay in bf16, and are quantized by row at each use."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shapelog._torch import llm as private
from shapelog.collect.suites.llm.experts import expert_layers, projection_names
from shapelog.collect.suites.llm.packed import GROUPED_FP8_MAJORS, quantize_rows
from shapelog.collect.suites.llm.quantized import linear_layers
from shapelog.collect.suites.llm.schemes import FP8_BLOCKS
from shapelog.collect.suites.llm.versions import require_transformers_5
from shapelog.collect.suites.protocol import Skip
from shapelog.core.caveats import Caveat

_ALIGNMENT = 16  # of both sizes of a weight


def check_card(device: str) -> None:
    require_transformers_5("--dtype fp8")
    if device != "cuda" or torch.cuda.get_device_capability() < (8, 9):
        raise Skip("needs a GPU with fp8 products; use --device sim:h100, or --dtype bf16")


def convert_for_training(network: Any) -> set[str]:
    """Converts the blocks of a bf16 network in place. Gives the caveats that follow."""
    converted = []
    for linear, _ in linear_layers(network, FP8_BLOCKS):
        converted.append(isinstance(linear, torch.nn.Linear) and _is_aligned(linear.weight))
        if converted[-1]:
            linear.forward = MethodType(_linear, linear)
    for layer in expert_layers(network):
        weights = [getattr(layer, name) for name in projection_names(layer)]
        converted.append(all(map(_has_grouped_kernel, weights)))
        private.replace_grouped_product(layer, _grouped)
    if not any(converted):
        raise Skip("has no linear layer in its blocks that can run in fp8; use --dtype bf16")
    return set() if all(converted) else {Caveat.PARTLY_FP8}


def _is_aligned(weight: Tensor) -> bool:
    return all(size % _ALIGNMENT == 0 for size in weight.shape[-2:])


def _has_grouped_kernel(weight: Tensor) -> bool:
    return _is_aligned(weight) and torch.cuda.get_device_capability()[0] in GROUPED_FP8_MAJORS


def _linear(linear: Any, x: Tensor) -> Tensor:
    output = _TrainedProduct.apply(x.reshape(-1, x.size(-1)), linear.weight, None)
    output = output.view(*x.shape[:-1], -1)
    return output if linear.bias is None else output + linear.bias


def _grouped(x: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """[rows, k] @ [experts, k, n]."""
    if _has_grouped_kernel(weight):
        return _TrainedProduct.apply(x, weight.mT, offs)
    return private.grouped_mm(x, weight, offs)


def _product(x: Tensor, weight: Tensor, scale: Tensor, offsets: Tensor | None = None) -> Tensor:
    """`x @ weight.mT` in bf16, for a quantized weight of [n, k] or [experts, n, k]."""
    x, x_scale = quantize_rows(x)
    if offsets is None:
        return private.scaled_mm(x, weight.mT, x_scale, scale.view(1, -1))
    return private.scaled_grouped_mm(x, weight.mT, x_scale.view(-1), scale.squeeze(-1), offsets)


class _TrainedProduct(torch.autograd.Function):
    """`_product` with a bf16 weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, offsets)
        return _product(x, *quantize_rows(weight), offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, offsets = ctx.saved_tensors
        grad_x = _product(grad, *quantize_rows(weight.mT), offsets)
        if offsets is not None:  # in fp8, every group would need a multiple of 16 rows
            return grad_x, private.grouped_mm(grad.mT, x, offsets), None
        if padding := -x.size(0) % _ALIGNMENT:
            x, grad = (F.pad(tensor, (0, 0, 0, padding)) for tensor in (x, grad))
        return grad_x, _product(grad.mT, *quantize_rows(x.mT)), None
