"""Watching what a kernel allocates: new memory holds NaNs, and outputs have guard bands."""

from collections import deque
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog._util.trees import leaves, map_leaves
from shapelog.bench.correctness.memory import POISON, Guarded, bytes_of, exact_copy
from shapelog.core.ops import traits

_KEPT = 8  # allocations that are watched at a time, beyond one for each output


class WatchedAllocations(internals.Mode):
    """A kernel makes its own outputs, so any new tensor of an output's size is taken for one."""

    def __init__(self, output_bytes: Collection[int]) -> None:
        super().__init__()
        self._sizes = set(output_bytes) - {0}
        self._watched: deque[Guarded] = deque(maxlen=_KEPT + len(output_bytes))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [t for t in leaves(Tensor, [args, kwargs]) if _is_plain(t)]
        if inputs and "resize" in str(op):
            _release(inputs[0])
        result = op(*args, **(kwargs or {}))
        old_addresses = {tensor.untyped_storage().data_ptr() for tensor in inputs}

        def watch(tensor: Tensor) -> Tensor:
            if not _is_plain(tensor) or tensor.untyped_storage().data_ptr() in old_addresses:
                return tensor
            if op in traits.ALLOCATES_ONLY:
                bytes_of(tensor).fill_(POISON)
            if tensor.untyped_storage().nbytes() not in self._sizes:
                return tensor
            self._watched.append(Guarded(tensor))
            return self._watched[-1].tensor

        is_new = isinstance(op, internals.OpOverload) and not any(
            parameter.written for parameter in internals.parameters(op)
        )
        return map_leaves(Tensor, watch, result) if is_new else result

    def has_overrun(self) -> bool:
        return not all(guarded.is_intact() for guarded in self._watched)


def _release(tensor: Tensor) -> None:
    """Move it out from between guard bands, where it cannot grow."""
    if not tensor.untyped_storage().resizable():
        tensor.set_(exact_copy(tensor))  # type: ignore[call-overload]


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj()
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
    return is_dense and not is_special and internals.has_storage(tensor)
