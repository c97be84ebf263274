"""A tensor's geometry, and memory for it that costs nothing until it is touched."""

import math
import mmap
import sys
from dataclasses import dataclass

import torch

CPU = torch.device("cpu")
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_HUGE = 1 << 30  # bytes; from here on, `malloc` may refuse for want of memory to back it


@dataclass(frozen=True, slots=True)
class Layout:
    """A tensor without its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0
    device: torch.device = CPU

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        offset = int(tensor.storage_offset())
        return cls(tensor.shape, tensor.stride(), tensor.dtype, offset, tensor.device)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Of the storage that it needs."""
        span = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.numel and (self.offset + span + 1) * self.dtype.itemsize

    def allocate(self) -> torch.Tensor:
        if self.device.type == "cpu" and self.nbytes >= _HUGE:
            pages = mmap.mmap(-1, self.nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            return self.over(torch.frombuffer(pages, dtype=torch.uint8).untyped_storage())
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """A tensor with this geometry that shares `storage`."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


def zeroed(nbytes: int) -> torch.UntypedStorage:
    return torch.zeros(nbytes, dtype=torch.uint8, device=CPU).untyped_storage()


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
