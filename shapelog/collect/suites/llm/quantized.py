"""Giving a network's layers the quantized weights that a recipe names, for inference."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shapelog._torch import llm as private
from shapelog.collect.suites.llm import packed
from shapelog.collect.suites.llm.experts import expert_layers, projection_names
from shapelog.collect.suites.llm.schemes import Recipe, Scheme
from shapelog.core.caveats import Caveat

# Checkpoints leave routers alone, and serving engines multiply a latent's expansion in bf16.
_NEVER = ("gate", "router", "shared_expert_gate", "kv_b_proj")


def linear_layers(network: Any, recipe: Recipe) -> Iterator[tuple[Any, Scheme]]:
    embedding = network.get_input_embeddings().weight
    for name, module in network.named_modules():
        is_linear = isinstance(module, nn.Linear | Conv1D) and module.weight is not embedding
        is_linear = is_linear and name.rpartition(".")[2] not in _NEVER
        if is_linear and (scheme := recipe.scheme_of(name)):
            yield module, scheme


def quantize(network: Any, recipe: Recipe, device: torch.device) -> tuple[set[str], str | None]:
    """Gives the caveats that follow, and the name of the scheme that holds the most weights."""
    products = [_convert_linear(*layer, device) for layer in list(linear_layers(network, recipe))]
    experts = set(expert_layers(network))
    for name, layer in network.named_modules():
        if layer in experts:
            products += _convert_experts(layer, name, recipe, device)
    if not products:
        return set(), None
    _, largest = max((size, product.scheme.name) for product, size in products)
    is_exact = all(product.is_exact for product, _ in products)
    return set() if is_exact else {Caveat.NEAREST_KERNEL}, largest


def _store(module: nn.Module, name: str, product: packed.Product, *experts: int) -> Tensor:
    """The module holds as many bytes as the checkpoint has for it."""
    weight = nn.Parameter(product.draw_weight(*experts), requires_grad=False)
    size = product.scheme.scale_bytes(product.outputs, product.inputs)
    setattr(module, name, weight)
    scales = torch.zeros(*experts, size, dtype=torch.uint8, device=product.device)
    module.register_buffer(f"{name}_scales", scales)
    return weight


def _convert_linear(
    linear: Any, scheme: Scheme, device: torch.device
) -> tuple[packed.Product, int]:
    n, k = linear.weight.shape[:: -1 if isinstance(linear, Conv1D) else 1]
    linear.product = packed.nearest_product(scheme, device, False)(scheme, n, k, device)
    _store(linear, "weight", linear.product)
    linear.__class__ = QuantizedLinear
    return linear.product, n * k


class QuantizedLinear(nn.Module):
    """What a linear layer becomes. It keeps its hooks, which hold its collectives."""

    product: packed.Product
    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        output = self.product(x.reshape(-1, x.size(-1)), self.weight).view(*x.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def _convert_experts(
    layer: Any, path: str, recipe: Recipe, device: torch.device
) -> list[tuple[packed.Product, int]]:
    products: dict[int, Callable[[Tensor, Tensor], Tensor]] = {}  # by the address of a weight
    converted = []
    for name in projection_names(layer):
        scheme = recipe.scheme_of(f"{path}.{name}", f"{path}.0.{name.removeprefix('gate_')}")
        if scheme is not None:
            experts, *sizes = getattr(layer, name).shape
            n, k = sizes[:: -1 if layer.is_transposed else 1]
            product = packed.nearest_product(scheme, device, True)(scheme, n, k, device)
            weight = _store(layer, name, product, experts)
            products[weight.data_ptr()] = _expert_product(layer, product, weight)
            converted.append((product, experts * n * k))

    def multiply(x: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
        own = products.get(weight.data_ptr())
        return own(x, offs) if own else private.grouped_mm(x, weight, offs)

    if products:
        private.replace_grouped_product(layer, multiply)
    return converted


def _expert_product(layer: Any, product: packed.Product, weight: Tensor) -> Callable:
    is_fp8 = isinstance(product, packed.Fp8ByRow)
    if is_fp8 and torch.cuda.get_device_capability()[0] in packed.GROUPED_FP8_MAJORS:
        by_row: Any = product
        scales = by_row.expert_scales(weight.size(0))
        return lambda x, offsets: by_row.grouped(x, weight, scales, offsets)
    each = weight.unbind()
    return lambda x, _: product.by_expert(x, each, layer.loads)
