"""Attention calls that state their meaning.

For a sliding window, transformers builds a [q_len, kv_len] mask. It then repeats K and V for every
query head, or in decode folds the query heads into the length. Here the window goes to flash
attention as a number, as it does in serving engines, and the heads stay as they are.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from shapelog._torch import llm as private

_NAME = "sdpa_with_windows"
_MAX_FLASH_HEAD_DIM = 256


@dataclass(frozen=True)
class _Window:
    """Stands for the mask in which a query sees itself and the `size - 1` keys before it."""

    size: int
    make_mask: Callable[[], Tensor]


def use_window_kernel(network: Any) -> None:
    has_window = getattr(network.config.get_text_config(), "sliding_window", None)
    if (
        has_window
        and private.attention_kind(network) == "sdpa"
        and private.passes_masks_on(network)
    ):
        transformers.AttentionInterface.register(_NAME, _attend)
        transformers.AttentionMaskInterface.register(_NAME, _mask)
        network.set_attn_implementation(_NAME)


def caveats(network: Any, mode: str) -> set[str]:
    config = network.config.get_text_config()
    found = set()
    if private.attention_kind(network) == "eager" and hasattr(config, "num_attention_heads"):
        found.add("unfused-attention")
    if getattr(config, "kv_lora_rank", None) and mode in ("prefill", "decode"):
        found.add("latent-cache")
    return found


def _mask(**settings: Any) -> _Window | Tensor | None:
    make_mask = functools.partial(transformers.AttentionMaskInterface()["sdpa"], **settings)
    size: Any = settings.get("local_size")
    # The library allows the skip only if nothing is laid over the causal pattern.
    is_plain = settings.get("allow_is_causal_skip") and settings.get("attention_mask") is None
    is_window = size is not None and size == getattr(settings["config"], "sliding_window", None)
    if is_plain and is_window and settings["kv_length"] >= size:
        return _Window(size, functools.cache(make_mask))
    return make_mask()


def _attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, head_dim], and gives [batch, length, heads, head_dim]."""
    sdpa = transformers.AttentionInterface()["sdpa"]
    if not isinstance(mask, _Window):
        return sdpa(module, query, key, value, mask, **options)
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    has_extras = any(options.get(name) is not None for name in ("softcap", "position_bias"))
    if has_extras or not _fits_flash(query, value, dtype):
        return sdpa(module, query, key, value, mask.make_mask(), **options)
    query, key, value = (tensor.to(dtype).transpose(1, 2) for tensor in (query, key, value))
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    return private.windowed_attention(query, key, value, mask.size, dropout, scale), None


def _fits_flash(query: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    head_dim = query.size(-1)
    return (
        query.is_cuda
        and torch.cuda.get_device_capability() >= (8, 0)
        and dtype in (torch.bfloat16, torch.float16)
        and head_dim == value.size(-1) <= _MAX_FLASH_HEAD_DIM
        and head_dim % 8 == 0
    )
