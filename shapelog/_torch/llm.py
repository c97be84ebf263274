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


def windowed_attention(
    query: Tensor, key: Tensor, value: Tensor, window: int, dropout: float, scale: float | None
) -> Tensor:
    """Causal flash attention on [batch, length, heads, head_dim], over the last `window` keys."""
    output, *_ = torch.ops.aten._flash_attention_forward(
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
        window_size_left=window - 1,
        window_size_right=0,
    )
    return output


def attention_kind(network: Any) -> str:
    """`sdpa` or `eager`, as transformers chose for the network's text layers."""
    return network.config.get_text_config()._attn_implementation


def passes_masks_on(network: Any) -> bool:
    """Whether its layers hand a mask to attention unread, as flex attention's masks require."""
    return network._supports_flex_attn


def replace_grouped_product(layer: Any, product: Callable[..., Tensor]) -> None:
    """Has an expert layer call `product(input, weight, offs)` for each of its projections."""
    layer.forward = mock.patch("transformers.integrations.moe._grouped_mm", product)(layer.forward)
