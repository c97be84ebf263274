"""A cheap hashable stand-in for a call's arguments. This runs on every call, so it stays lean."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from shapelog.record.describe import tensor_spec

_STRIDED = torch.strided
_PLAIN = {int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


def argument_keys(values: Iterable[Any], tensors: list[int], any_floats: bool) -> tuple:
    """Equal only for arguments that are the same. Appends each tensor's `id` to `tensors`."""
    keys: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            keys.append(value)
        elif isinstance(value, Tensor):
            tensors.append(id(value))
            if value.layout is _STRIDED and not value.is_nested:
                offset = value.storage_offset()
                offset = offset and offset * value.itemsize % 16
                keys.append((value.shape, value.stride(), value.dtype, value.device, offset))
            else:
                keys.append(_unusual_tensor_key(value))
        elif kind is list or kind is tuple:
            keys.append(argument_keys(value, tensors, any_floats))
        elif kind is bool:
            keys.append(b"T" if value else b"F")  # True == 1
        elif kind is float:
            keys.append(float if any_floats else (float, value.hex()))  # 1.0 == 1, and nan != nan
        elif kind is complex or kind is torch.qscheme:
            keys.append((kind, repr(value)))
        elif isinstance(value, list | tuple):
            keys.append(argument_keys(value, tensors, any_floats))
        else:
            keys.append(kind)
    return tuple(keys)


def _unusual_tensor_key(tensor: Tensor) -> Any:
    spec = tensor_spec(tensor)
    return spec.shape, spec.dtype, spec.device, spec.layout
