"""Keeping a call's inputs as they were made, whatever a kernel does to them."""

from collections.abc import Callable

import torch
from torch import Tensor

from shapelog.rebuild.call import Call
from shapelog.trees import map_leaves


def with_tensors(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    """Arguments that are one tensor stay one tensor."""
    changed: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in changed:
            changed[id(tensor)] = change(tensor)
        return changed[id(tensor)]

    return Call(call.op, map_leaves(Tensor, once, call.arguments))


def _memory(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def exact_copy(tensor: Tensor) -> Tensor:
    """Unlike `clone`, it keeps gaps, overlaps and the offset."""
    if tensor.layout != torch.strided:
        return tensor.clone()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(_memory(tensor).clone().untyped_storage(), *layout)  # type: ignore[arg-type]


def poison_free_memory(like: list[Tensor]) -> None:
    """Leave NaNs where the next such tensors will be allocated.

    Or a kernel that skips part of its output could find the right answer already lying there.
    """
    sizes = [(t.numel() * t.itemsize, t.device) for t in like if t.layout == torch.strided]
    copies = 8 if sum(size for size, _ in sizes) < 1 << 20 else 1  # small blocks are many
    held = [torch.full((n,), 255, dtype=torch.uint8, device=place) for n, place in sizes * copies]
    held.clear()


def restorer(call: Call) -> Callable[[], None] | None:
    """A function that undoes the call, or None if it writes to nothing."""
    steps = [_restore_step(tensor) for tensor in call.written()]

    def restore() -> None:
        for step in steps:
            step()

    return restore if steps else None


def _restore_step(tensor: Tensor) -> Callable[[], object]:
    if tensor.layout != torch.strided:
        original = tensor.clone()
        return lambda: tensor.copy_(original)
    memory = _memory(tensor)
    values = memory.clone()
    layout = memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return lambda: (memory.copy_(values), tensor.set_(*layout))  # type: ignore[call-overload]
