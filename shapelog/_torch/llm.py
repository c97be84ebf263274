"""The private parts of torch and transformers that the LLM suite needs."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor


def all_reduce(tensor: Tensor, group: str) -> Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_reduce(tensor, "sum", group))


def all_gather(tensor: Tensor, ranks: int, group: str) -> Tensor:
    """Joins the ranks' tensors along the first dimension."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_gather_into_tensor(tensor, ranks, group))


def scaled_mm(left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor) -> Tensor:
    return torch._scaled_mm(left, right, left_scale, right_scale, out_dtype=torch.bfloat16)


def grouped_mm(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(left, right, offsets)


def scaled_grouped_mm(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, offsets: Tensor
) -> Tensor:
    return torch._scaled_grouped_mm(
        left, right, left_scale, right_scale, offsets, out_dtype=torch.bfloat16
    )


def int_mm(left: Tensor, right: Tensor) -> Tensor:
    return torch._int_mm(left, right)


def int8_weight_mm(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return torch._weight_int8pack_mm(x, weight, scales)


def int4_weight_mm(x: Tensor, weight: Tensor, scales_and_zeros: Tensor) -> Tensor:
    multiply = torch._weight_int4pack_mm_for_cpu if x.is_cpu else torch._weight_int4pack_mm
    return multiply(x, weight, x.size(1) // scales_and_zeros.size(0), scales_and_zeros)


def attention_with_logsumexp(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Takes heads before length, and gives them as `causal_attention` does. No mask is causal."""
    aten, is_causal = torch.ops.aten, seen is None and query.size(2) > 1
    bias = None
    if seen is not None:  # the kernel needs aligned rows
        rows = query.new_zeros(*seen.shape[:3], seen.size(3) + -seen.size(3) % 16)
        bias = rows[..., : seen.size(3)].masked_fill_(~seen, -torch.inf)
        bias = bias.expand(*query.shape[:3], -1)
    if query.is_cpu:
        output, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale
        )
    else:
        output, logsumexp, *_ = aten._scaled_dot_product_efficient_attention(
            query, key, value, bias, True, 0.0, is_causal, scale=scale
        )
    return output.transpose(1, 2), logsumexp[..., : query.size(2)]


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    dropout: float,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Flash attention on [batch, length, heads, head_dim], and its [batch, heads, length] sums."""
    output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=query.size(1),
        max_k=key.size(1),
        dropout_p=dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window and window - 1,
        window_size_right=window and 0,
    )
    return output, logsumexp


def attention_kind(network: Any) -> str:
    """`sdpa` or `eager`, as transformers chose for the network's text layers."""
    return network.config.get_text_config()._attn_implementation


def set_attention_kind(network: Any, name: str) -> None:
    network.config.get_text_config()._attn_implementation_internal = name


def choose_grouped_products(layer: Any) -> None:
    layer.config._experts_implementation = "grouped_mm"


def image_processor_class(config: Any) -> Any:
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING

    known = IMAGE_PROCESSOR_MAPPING[type(config)]
    return next(filter(None, known.values() if isinstance(known, dict) else known[::-1]))


def passes_masks_on(network: Any) -> bool:
    """Whether its layers hand a mask to attention unread, as flex attention's masks require."""
    return network._supports_flex_attn


def replace_grouped_product(layer: Any, product: Callable[..., Tensor]) -> None:
    """Has an expert layer call `product(input, weight, offs)` for each of its projections."""
    layer.forward = mock.patch("transformers.integrations.moe._grouped_mm", product)(layer.forward)
