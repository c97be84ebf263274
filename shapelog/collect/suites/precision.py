"""Putting any workload into a lower precision, with no help from the model."""

import types
from collections.abc import Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch

_CASTS = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CAST_METHODS = {torch.bfloat16: "bfloat16", torch.float16: "half", torch.float32: "float"}
_MAX_DEPTH = 6
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.optim.Optimizer)


def applied(root: Any, method: str, device: str) -> AbstractContextManager:
    """Casts for `bf16` or `fp16`, and gives the context to run in, which for `amp` is autocast."""
    if method in _CASTS:
        cast(root, _CASTS[method])
    return autocast(device) if method == "amp" else nullcontext()


def cast(root: Any, dtype: torch.dtype) -> None:
    """Cast every module and fp32 tensor that `root` holds, wherever it keeps them."""
    done: dict[int, tuple[Any, Any]] = {}  # holds each original, so that its id stays its own

    def convert(value: Any, depth: int) -> Any:
        if id(value) not in done:
            done[id(value)] = value, value
            done[id(value)] = value, convert_anew(value, depth + 1)
        return done[id(value)][1]

    def convert_anew(value: Any, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            return _cast_tensor(value, dtype)
        if isinstance(value, torch.nn.Module):
            for tensor in (*value.parameters(), *value.buffers()):
                done[id(tensor)] = tensor, tensor
            # Not `to`, which would turn complex buffers real.
            getattr(value, _CAST_METHODS[dtype])()
            for name, parameter in value.named_parameters():
                if not _kept_in_fp32(value).isdisjoint(name.split(".")):
                    parameter.data = parameter.data.float()
            return value
        if depth > _MAX_DEPTH or isinstance(value, _OPAQUE):
            return value
        if type(value) is tuple:
            return tuple(convert(item, depth) for item in value)
        if isinstance(value, list):
            value[:] = [convert(item, depth) for item in value]
        elif isinstance(value, MutableMapping):
            for key, item in list(value.items()):
                converted = convert(item, depth)
                if converted is not item:
                    value[key] = converted
        elif isinstance(getattr(value, "__dict__", None), dict):
            convert(vars(value), depth - 1)
        return value

    convert(root, 0)


def _kept_in_fp32(module: torch.nn.Module) -> set[str]:
    """The parts that transformers loads in fp32, whatever dtype is asked for."""
    return set(getattr(module, "_keep_in_fp32_modules_strict", None) or ())


def _cast_tensor(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    if tensor.is_leaf and tensor.requires_grad:  # an optimizer may hold this very object
        tensor.data = tensor.data.to(dtype)
        return tensor
    return tensor.to(dtype)


@contextmanager
def autocast(device: str) -> Iterator[None]:
    """bf16 autocast around a whole step, but off in its backward passes, as torch advises."""
    backward = torch.autocast(device, enabled=False)(torch.autograd.backward)
    to_numpy = torch.Tensor.numpy

    def numpy(tensor: torch.Tensor, **options: Any) -> Any:  # NumPy has no bf16
        return to_numpy(tensor.float() if tensor.dtype == torch.bfloat16 else tensor, **options)

    cross_entropy = torch.nn.functional.binary_cross_entropy

    @torch.autocast(device, enabled=False)  # CUDA's autocast refuses this loss
    def fp32_cross_entropy(
        input: torch.Tensor, target: torch.Tensor, *args: Any, **options: Any
    ) -> Any:
        return cross_entropy(input.float(), target.float(), *args, **options)

    # A step may update its weights and run again, so cached casts would be stale.
    with (
        torch.autocast(device, torch.bfloat16, cache_enabled=False),
        mock.patch.object(torch.autograd, "backward", backward),
        mock.patch.object(torch.Tensor, "numpy", numpy),
        mock.patch.object(torch.nn.functional, "binary_cross_entropy", fp32_cross_entropy),
    ):
        yield
