"""A KV cache that is written in place, where transformers' own is copied whole at every token."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

_GROW, _GROW_WINDOW = DynamicLayer.update, DynamicSlidingWindowLayer.update


@contextmanager
def written_in_place() -> Iterator[None]:
    """A prompt leaves room for one more token, which is all that a step needs."""
    with (
        mock.patch.object(DynamicLayer, "update", _update),
        mock.patch.object(DynamicSlidingWindowLayer, "update", _update),
    ):
        yield


def _update(layer: Any, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple:
    is_window, tokens = isinstance(layer, DynamicSlidingWindowLayer), key.size(-2)
    room, layer.room = getattr(layer, "room", None), None
    if not layer.is_initialized and key.dim() == value.dim() == 4:
        kept = min(tokens, layer.sliding_window - 1) if is_window else tokens
        layer.room = _allocate(key, value, kept + 1)
        layer.keys, layer.values = (store[:, :, :kept] for store in layer.room)
        layer.keys.copy_(key[:, :, tokens - kept :])
        layer.values.copy_(value[:, :, tokens - kept :])
        layer.dtype, layer.device, layer.is_initialized = key.dtype, key.device, True
    elif room is not None and tokens == 1:
        room[0][:, :, -1:].copy_(key)
        room[1][:, :, -1:].copy_(value)
        key, value = room
        first = max(key.size(2) - layer.sliding_window + 1, 0) if is_window else 0
        layer.keys, layer.values = key[:, :, first:], value[:, :, first:]
    else:
        return (_GROW_WINDOW if is_window else _GROW)(layer, key, value, *args, **kwargs)
    if is_window:
        layer.cumulative_length += tokens
    return key, value


def _allocate(key: Tensor, value: Tensor, length: int) -> Sequence[Tensor]:
    """The two parts of a latent lie side by side, since attention reads them as one key."""
    widths = key.size(3), value.size(3)
    if key.size(1) == value.size(1) == 1 and widths[0] != widths[1] and key.dtype == value.dtype:
        return key.new_empty(key.size(0), 1, length, sum(widths)).split(widths, dim=3)
    return [part.new_empty(*part.shape[:2], length, part.size(3)) for part in (key, value)]


def is_plain(cache: Any) -> bool:
    """Whether it holds nothing but each layer's keys and values."""
    kinds = DynamicLayer, DynamicSlidingWindowLayer
    return type(cache) is DynamicCache and all(type(layer) in kinds for layer in cache.layers)


def fill(layer: Any, key: Tensor, value: Tensor, length: int) -> None:
    """Makes it hold one token `length` times, without the cost of running the model on them."""
    layer.is_initialized, layer.cumulative_length = False, 0
    _update(layer, *(held.expand(-1, -1, length, -1) for held in (key, value)))


class _LayersOwn(DynamicCache):
    own: Any

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return self.own.update(*args[:2])  # the key and the value, without the layer's number


def hide_layer_numbers(layers: Sequence[nn.Module]) -> None:
    """Gives each layer its part of the cache, or each number would be compiled apart."""

    def narrowed(value: Any, layer: nn.Module) -> Any:
        if not is_plain(value) or len(value.layers) != len(layers):
            return value
        cache = copy.copy(value)
        cache.__class__, cache.own = _LayersOwn, value.layers[layers.index(layer)]
        return cache

    def narrow(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple:
        return args, {name: narrowed(value, layer) for name, value in kwargs.items()}

    for layer in layers:
        layer.register_forward_pre_hook(narrow, with_kwargs=True)
