"""A cheap hashable stand-in for a call's arguments. This runs on every call, so it stays lean."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from shapelog.capture.recorder.describe import tensor_spec

_PLAIN = {int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_TENSORS: set[type] = {Tensor, Parameter}  # `isinstance` is slow for tensors


def argument_keys(values: Iterable[Any], any_floats: bool, tensors: dict[int, int]) -> tuple:
    """Equal only for arguments that are the same. `tensors` numbers those met so far, by `id`."""
    keys: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _TENSORS:
            try:
                offset = value.storage_offset()
                keys += (
                    value.shape,
                    value.is_contiguous() or value.stride(),
                    value.dtype,
                    value.layout,
                    value.is_cpu or value.device,
                    offset and offset * value.itemsize % 16,
                    tensors.setdefault(id(value), len(tensors)),
                )
            except RuntimeError:  # compressed sparse and nested tensors lack some of these
                keys += (_unusual_tensor_key(value), tensors.setdefault(id(value), len(tensors)))
        elif kind in _PLAIN:
            keys.append(value)
        elif kind is float:
            # 1.0 == 1, 0.0 == -0.0 and nan != nan
            keys += (float, any_floats or (value if value and value == value else repr(value)))
        elif kind is bool:
            keys.append(b"T" if value else b"F")  # True == 1
        elif kind is list or isinstance(value, list | tuple):
            keys.append(argument_keys(value, any_floats, tensors))
        elif isinstance(value, Tensor):
            _TENSORS.add(kind)
            keys += argument_keys([value], any_floats, tensors)
        else:
            keys.append((kind, repr(value)) if kind is complex or kind is torch.qscheme else kind)
    return tuple(keys)


def _unusual_tensor_key(tensor: Tensor) -> Any:
    spec = tensor_spec(tensor)
    return spec.shape, spec.dtype, spec.device, spec.layout
