"""Attention as serving engines call it: one fused kernel, with its true sizes.

For a sliding window, transformers builds a [q_len, kv_len] mask and repeats K and V for every query
head. Here the window goes to flash attention as a number. Sinks rescale its result, and a latent
cache is attended to as it is.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from shapelog._torch import llm as private
from shapelog.core.caveats import Caveat

_NAME = "served"
_MAX_FLASH_HEAD_DIM = 256


@dataclass(frozen=True)
class _Window:
    """Stands for the mask in which a query sees itself and the `size - 1` keys before it."""

    size: int
    make_mask: Callable[[], Tensor]


def use_fused_kernels(network: Any, mode: str) -> set[str]:
    """Gives the caveats that follow."""
    config = network.config.get_text_config()
    latents = [module for module in network.modules() if hasattr(module, "expand_kv")]
    has_sinks = any(hasattr(module, "sinks") for module in network.modules())
    is_fused = private.attention_kind(network) == "sdpa"
    has_window = is_fused and getattr(config, "sliding_window", None)
    is_served = (is_fused and latents) or (
        private.passes_masks_on(network) and (has_window or has_sinks)
    )
    if is_served:
        transformers.AttentionInterface.register(_NAME, _attend)
        transformers.AttentionMaskInterface.register(_NAME, _mask)
        private.set_attention_kind(network, _NAME)
        for module in latents:  # `_attend` expands it, and only for a prompt
            module.expand_kv = _unexpanded
    caveats: set[str] = set()
    if not (is_served or is_fused) and hasattr(config, "num_attention_heads"):
        caveats.add(Caveat.UNFUSED_ATTENTION)
    has_latent = any(getattr(module, "kv_lora_rank", None) for module in network.modules())
    if has_latent and mode == "decode" and not (is_served and latents):
        caveats.add(Caveat.LATENT_CACHE)
    return caveats


def _unexpanded(latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    return latent, rotary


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
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, head_dim], and gives [batch, length, heads, head_dim]."""
    mask = attention_mask  # which some models pass by that name
    window, sinks = mask if isinstance(mask, _Window) else None, options.pop("s_aux", None)
    dropout, scale = options.get("dropout", 0.0), options.get("scaling")
    if hasattr(module, "expand_kv"):
        if query.size(2) == 1 and sinks is None:
            mask = window.make_mask() if window else mask
            return _attend_to_latent(module, query, key, value, mask, scale), None
        key, value = type(module).expand_kv(module, key, value)
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    has_extras = any(options.get(name) is not None for name in ("softcap", "position_bias"))
    is_stated = window or (mask is None and sinks is not None)
    if is_stated and not has_extras and _fits_flash(query, value, dtype):
        query, key, value = (tensor.to(dtype).transpose(1, 2) for tensor in (query, key, value))
        size = window.size if window else None
        output, logsumexp = private.causal_attention(query, key, value, size, dropout, scale)
    else:
        mask = window.make_mask() if window else mask
        if sinks is None:
            sdpa = transformers.AttentionInterface()["sdpa"]
            return sdpa(module, query, key, value, mask, **options)
        groups = query.size(1) // key.size(1)
        key, value = (tensor.repeat_interleave(groups, dim=1) for tensor in (key, value))
        output, logsumexp = private.attention_with_logsumexp(query, key, value, mask, scale)
    if sinks is not None:  # one more score in the softmax's sum, with no value of its own
        kept = torch.sigmoid(logsumexp - sinks.view(-1, 1)).to(output.dtype)
        output = output * kept.mT.unsqueeze(-1)
    return output, None


def _attend_to_latent(
    module: Any, query: Tensor, latent: Tensor, rotary: Tensor, mask: Any, scale: float | None
) -> Tensor:
    """The expansion's weights move to the query and the result, so all heads share one key."""
    heads, rank, rotary_dim = query.size(1), latent.size(3), rotary.size(3)
    plain, rotated = query.squeeze(2).split([query.size(3) - rotary_dim, rotary_dim], dim=2)
    expansion = module.kv_b_proj.weight.view(heads, -1, rank)
    to_keys, to_values = expansion.tensor_split([plain.size(2)], dim=1)
    absorbed = torch.bmm(plain.transpose(0, 1), to_keys).transpose(0, 1)
    query = torch.cat([absorbed, rotated], dim=2).unsqueeze(2)
    if latent.stride(2) == rotary.stride(2) == rank + rotary_dim:  # as the cache keeps them
        key = latent.as_strided((*latent.shape[:3], rank + rotary_dim), latent.stride())
    else:
        key = torch.cat([latent, rotary], dim=3)
    key, value = (tensor.expand(-1, heads, -1, -1) for tensor in (key, latent))
    output = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    output = torch.bmm(output.squeeze(2).transpose(0, 1), to_values.mT)
    return output.transpose(0, 1).unsqueeze(1)


def _fits_flash(query: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    head_dim = query.size(-1)
    return (
        query.is_cuda
        and torch.cuda.get_device_capability() >= (8, 0)
        and dtype in (torch.bfloat16, torch.float16)
        and head_dim == value.size(-1) <= _MAX_FLASH_HEAD_DIM
        and head_dim % 8 == 0
    )
