"""What holds a GPU's memory at its peak, by kind and by the place that made it."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog._torch.tensors import weights_of
from shapelog._util.trees import leaves
from shapelog.core.run import NOWHERE, Holding, Place, folded

_ROUNDING = 512  # bytes, of each block that torch's allocator hands out


@dataclass(slots=True, eq=False)
class _Block:
    """A storage. Its kind can change later, as when it turns out to be a gradient."""

    kind: str
    place: Place
    size: int = 0
    born: int = 0  # the number of peaks that there had been when it took this size
    watcher: Any = None


class Holdings:
    """Follows the storages that calls return. What kernels take for themselves is not seen."""

    def __init__(self, starts_late: bool) -> None:
        """`starts_late` says that any other storage was there before the recording began."""
        self._starts_late = starts_late
        self._blocks: dict[int, _Block] = {}  # by the `id` of a storage
        self._freed: list[tuple[_Block, int]] = []  # those that the latest peak held, by size
        self._total = self._peak = self._peaks = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """FSDP frees and takes memory by resizing storages, which no dispatch mode sees."""
        real_resize = torch.UntypedStorage.resize_

        def resize(storage: torch.UntypedStorage, size: int) -> Any:
            resized = real_resize(storage, size)
            if block := self._blocks.get(id(storage)):
                self._resize(block, size)
            return resized

        with mock.patch.object(torch.UntypedStorage, "resize_", resize):
            yield

    def note(self, results: Any, kind: str, place: Place) -> None:
        """Takes what a call returned."""
        for tensor in (results,) if type(results) is Tensor else leaves(Tensor, results):
            if block := self._block(tensor, kind, place, is_old=False):
                block.kind = kind if kind == "gradients" else block.kind

    def note_inputs(self, inputs: Any, place: Place) -> None:
        for tensor in leaves(Tensor, inputs):
            block = self._block(tensor, "other", place._replace(source=None), self._starts_late)
            if block and isinstance(tensor, torch.nn.Parameter):
                block.kind = "weights"

    def note_model(self, model: torch.nn.Module, path_of: Any) -> None:
        for module in model.modules():
            own = *weights_of(module, recurse=False), *module.buffers(recurse=False)
            for block in self._mark(own, "weights"):
                block.place = block.place._replace(module=path_of(module))

    def note_optimizer(self, optimizer: Any) -> None:
        for group in getattr(optimizer, "param_groups", ()):
            for parameter in group["params"]:
                owners = self._mark([parameter], "weights")
                state = leaves(Tensor, getattr(optimizer, "state", {}).get(parameter))
                gradients = self._mark(leaves(Tensor, parameter.grad), "gradients")
                for block in (*self._mark(state, "optimizer"), *gradients) if owners else ():
                    module = block.place.module or owners[0].place.module
                    block.place = block.place._replace(module=module)

    def _mark(self, tensors: Any, kind: str) -> list[_Block]:
        inner = (part for tensor in tensors for part in internals.inner_tensors(tensor))
        blocks = [self._block(tensor, kind, NOWHERE, self._starts_late) for tensor in inner]
        for block in filter(None, blocks):
            block.kind = kind
        return list(filter(None, blocks))

    def _block(self, tensor: Tensor, kind: str, place: Place, is_old: bool) -> _Block | None:
        if not tensor.is_cuda or tensor.layout is not torch.strided:
            return None
        if internals.handles_dispatch(type(tensor)) or not internals.has_storage(tensor):
            return None
        storage = tensor.untyped_storage()
        if (block := self._blocks.get(key := id(storage))) is None:
            block = self._blocks[key] = _Block(kind, place)
            block.watcher = weakref.ref(storage, lambda _: self._resize(self._blocks.pop(key), 0))
            self._resize(block, storage.nbytes(), is_old)
        return block

    def _resize(self, block: _Block, size: int, is_old: bool = False) -> None:
        if block.size and block.born < self._peaks:
            self._freed.append((block, block.size))
        size += -size % _ROUNDING
        self._total += size - block.size
        block.size, block.born = size, -1 if is_old else self._peaks
        if is_old:  # so it was part of every peak so far
            self._peak += size
        elif self._total > self._peak:
            self.restart()

    def restart(self) -> None:
        """Takes this moment for the peak."""
        self._peak, self._peaks, self._freed = self._total, self._peaks + 1, []

    def at_peak(self) -> tuple[Holding, ...]:
        held = [(b, b.size) for b in list(self._blocks.values()) if b.born < self._peaks]
        sizes: Counter[tuple[str, Place]] = Counter()
        for block, size in (*held, *self._freed):
            sizes[block.kind, block.place] += size
        by_layer: Counter[tuple] = Counter()
        for (kind, (module, source)), size in sizes.items():
            by_layer[kind, module and folded(module), source] += size
        return tuple(Holding._make((*key, size)) for key, size in (+by_layer).most_common())
