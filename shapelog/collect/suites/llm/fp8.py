"""The blocks' linear layers and experts as fp8 products, with a scale for each row.

Inference stores its weights in fp8. Training keeps them in bf16 and quantizes them at each use.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shapelog._torch import llm as private
from shapelog.collect.suites.llm.experts import expert_layers, projection_names
from shapelog.collect.suites.protocol import Skip

_FP8 = torch.float8_e4m3fn
_ALIGNMENT = 16  # of both sizes of a weight
_GROUPED_MAJORS = (9, 10)  # the compute capabilities on which torch allows scaled grouped products
_ROUTERS = ("gate", "router", "shared_expert_gate")  # checkpoints leave these unquantized


def convert(network: Any) -> set[str]:
    """Converts a bf16 network in place. Gives the caveats that follow."""
    if not network.device.type == "cuda" or torch.cuda.get_device_capability() < (8, 9):
        raise Skip("needs a GPU with fp8 products; use --device sim:h100, or --dtype bf16")
    converted = [_convert_linear(linear) for linear in _block_linears(network)]
    for layer in expert_layers(network):
        converted += _convert_experts(layer)
    if not any(converted):
        raise Skip("has no linear layer in its blocks that can run in fp8; use --dtype bf16")
    return set() if all(converted) else {"partly-fp8"}


def _block_linears(network: Any) -> list[nn.Linear]:
    """A block is an item of a `ModuleList`, so its name has a number in it."""
    return [
        module
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear)
        and any(part.isdecimal() for part in name.split("."))
        and name.rpartition(".")[2] not in _ROUTERS
    ]


def _is_aligned(weight: Tensor) -> bool:
    return all(size % _ALIGNMENT == 0 for size in weight.shape[-2:])


def _quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous fp8 rows, and the fp32 scale of each: [..., k] and [..., 1]."""
    largest = rows.abs().amax(dim=-1, keepdim=True).float()
    scale = largest.clamp(min=1e-12) / torch.finfo(_FP8).max
    return (rows / scale).to(_FP8, memory_format=torch.contiguous_format), scale


def _product(x: Tensor, weight: Tensor, scale: Tensor, offsets: Tensor | None = None) -> Tensor:
    """`x @ weight.mT` in bf16, for a quantized weight of [n, k] or [experts, n, k]."""
    x, x_scale = _quantize(x)
    if offsets is None:
        return private.scaled_mm(x, weight.mT, x_scale, scale.view(1, -1))
    return private.scaled_grouped_mm(x, weight.mT, x_scale.view(-1), scale.squeeze(-1), offsets)


class _TrainedProduct(torch.autograd.Function):
    """`_product` with a bf16 weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, offsets)
        return _product(x, *_quantize(weight), offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, offsets = ctx.saved_tensors
        grad_x = _product(grad, *_quantize(weight.mT), offsets)
        if offsets is not None:  # in fp8, every group would need a multiple of 16 rows
            return grad_x, private.grouped_mm(grad.mT, x, offsets), None
        if padding := -x.size(0) % _ALIGNMENT:
            x, grad = (F.pad(tensor, (0, 0, 0, padding)) for tensor in (x, grad))
        return grad_x, _product(grad.mT, *_quantize(x.mT)), None


def _convert_linear(linear: nn.Linear) -> bool:
    if not _is_aligned(linear.weight):
        return False
    scale = None
    if not linear.training:
        weight, scale = _quantize(linear.weight.detach())
        linear.weight = nn.Parameter(weight, requires_grad=False)

    def forward(x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.size(-1))
        if scale is None:
            output = _TrainedProduct.apply(rows, linear.weight, None)
        else:
            output = _product(rows, linear.weight, scale)
        output = output.view(*x.shape[:-1], -1)
        return output if linear.bias is None else output + linear.bias

    linear.forward = forward  # type: ignore[method-assign,assignment]
    return True


def _convert_experts(layer: Any) -> list[bool]:
    """Whether each of its two projections was converted."""
    has_kernel = torch.cuda.get_device_capability()[0] in _GROUPED_MAJORS
    scales: dict[int, Tensor | None] = {}  # by the address of each converted weight
    for name in projection_names(layer):
        weight, scale = getattr(layer, name), None
        if not has_kernel or not _is_aligned(weight):
            continue
        if not layer.training:
            rows, scale = _quantize(weight.detach().mT if layer.is_transposed else weight.detach())
            weight = nn.Parameter(rows.mT if layer.is_transposed else rows, requires_grad=False)
            setattr(layer, name, weight)
        scales[weight.data_ptr()] = scale

    def product(x: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
        """[rows, k] @ [experts, k, n]."""
        if weight.data_ptr() not in scales:
            return private.grouped_mm(x, weight, offs)
        scale = scales[weight.data_ptr()]
        if scale is None:
            return _TrainedProduct.apply(x, weight.mT, offs)
        return _product(x, weight.mT, scale, offs)

    private.replace_grouped_product(layer, product)
    return [getattr(layer, name).data_ptr() in scales for name in projection_names(layer)]
