"""The memory that an interpreted launch sees. Each access is held against its own tensor.

Every tensor gets a vast stretch of made-up addresses, so a pointer says which tensor it came from,
however far it has strayed.
"""

import ctypes
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shapelog.bench.interpreter.faults import BadAccess, CannotJudge, TooSlow

_STRETCH_BITS = 52  # real addresses lie in the first half of stretch 0
_MIDDLE = 1 << (_STRETCH_BITS - 1)

# For a rehearsal: a tensor's values, or None where they are unknown.
Values = Callable[[Tensor], Tensor | None]


@dataclass
class _Operand:
    name: str
    tensor: Tensor
    base: int
    size: int  # in bytes
    values: Tensor | None
    writers: np.ndarray | None = None  # for each element, the last program that stored to it

    def elements(self, dtype: np.dtype) -> np.ndarray:
        assert self.values is not None
        raw: Any = (ctypes.c_char * self.size).from_address(self.values.data_ptr())
        return np.frombuffer(raw, dtype, self.size // dtype.itemsize)


class Memory:
    """The tensors of one launch. With `values` it is hollow: stores are checked and dropped."""

    def __init__(self, values: Values | None, deadline: float) -> None:
        self._values, self.deadline = values, deadline
        self._operands: list[_Operand] = []
        self.program = 0  # the number of the one that is running, from 1
        self.is_guessing = False  # whether an address may rest on integers that are made up
        self.uses_atomics = False
        self.falls_short = False  # whether a sampled grid has too few programs to fill a tensor
        self.race: BadAccess | None = None

    def address_of(self, name: str, tensor: Tensor) -> int:
        """It has the alignment of the real one."""
        dims = zip(tensor.shape, tensor.stride(), strict=True)
        extent = tensor.numel() and 1 + sum((size - 1) * stride for size, stride in dims)
        base = ((len(self._operands) + 1) << _STRETCH_BITS) + tensor.data_ptr() % 256
        values = tensor if self._values is None else self._values(tensor)
        self._operands.append(_Operand(name, tensor, base, extent * tensor.itemsize, values))
        return base

    def load(self, pointers: np.ndarray, mask: np.ndarray, other: np.ndarray) -> np.ndarray:
        result = np.array(np.broadcast_to(other, pointers.shape))
        for operand, chosen, places in self._reach(pointers, mask, other.dtype, "reads"):
            if operand.values is None:
                self.is_guessing |= not operand.tensor.is_floating_point()
                result[chosen] = 0
                continue
            elements = operand.elements(other.dtype)
            result[chosen] = elements.take(places)
            if operand.writers is not None and len(operand.writers) == len(elements):
                writers = operand.writers.take(places)
                if self.race is None and ((writers != 0) & (writers != self.program)).any():
                    self.race = located(
                        f"it reads what another program writes to `{operand.name}`, "
                        "and a GPU runs programs in no order"
                    )
        return result

    def store(self, pointers: np.ndarray, mask: np.ndarray, values: np.ndarray) -> None:
        for operand, chosen, places in self._reach(pointers, mask, values.dtype, "writes"):
            if self._values is not None:
                operand.values = None
                continue
            elements = operand.elements(values.dtype)
            elements[places] = np.broadcast_to(values, pointers.shape)[chosen]
            if operand.writers is None or len(operand.writers) != len(elements):
                operand.writers = np.zeros(len(elements), np.int32)
            operand.writers[places] = self.program

    def update(
        self, pointers: np.ndarray, mask: np.ndarray, values: np.ndarray, change: Callable
    ) -> np.ndarray:
        """An atomic. `change` makes the new values from the old ones, which are returned."""
        self.uses_atomics = True
        old, waiting = np.zeros(pointers.shape, values.dtype), np.array(mask, bool)
        while waiting.any():  # lanes that share an address take turns
            lanes = np.flatnonzero(waiting)
            turn = np.zeros(pointers.shape, bool)
            turn.flat[lanes[np.unique(pointers.flat[lanes], return_index=True)[1]]] = True
            old = self.load(pointers, turn, old)
            self.store(pointers, turn, change(old).astype(values.dtype))
            waiting &= ~turn
        return old

    def written(self) -> list[Tensor]:
        """The tensors that a hollow launch has left unknown, or that a real one has stored to."""
        return [o.tensor for o in self._operands if o.values is None or o.writers is not None]

    def mark_unwritten(self, programs: int) -> None:
        """After only some programs have run, makes NaNs of all that the others might write.

        The edges of a grid should reach a tensor's last element, so that one is left to be judged.
        """
        for operand in self._operands:
            if (writers := operand.writers) is None:
                continue
            if self.uses_atomics or not operand.tensor.is_floating_point():
                raise TooSlow
            kind = np.dtype(f"i{operand.size // len(writers)}")
            operand.elements(kind)[:-1][writers[:-1] == 0] = -1  # a NaN in every float dtype
            if not writers[-1]:
                last = operand.tensor.data[(-1,) * operand.tensor.dim()]
                last.copy_(last.float().nan_to_num(torch.finfo(last.dtype).max / 32))
                most = np.bincount(writers)[1:].max(initial=0)
                self.falls_short |= bool(most * programs < operand.tensor.numel())

    def _reach(
        self, pointers: np.ndarray, mask: np.ndarray, dtype: np.dtype, verb: str
    ) -> list[tuple[_Operand, Any, np.ndarray]]:
        """For each tensor that is reached: which lanes reach it, and which of its elements."""
        if time.monotonic() > self.deadline:
            raise TooSlow
        chosen: Any = ... if mask.all() else np.broadcast_to(mask, pointers.shape)
        addresses = pointers[chosen].view(np.int64)
        if not addresses.size:
            return []
        low, high = int(addresses.min()), int(addresses.max())
        first, last = ((address + _MIDDLE) >> _STRETCH_BITS for address in (low, high))
        if first != last:  # `tl.where` chose between two tensors' pointers
            is_first = pointers.view(np.int64) < (first << _STRETCH_BITS) + _MIDDLE
            parts = (mask & is_first, mask & ~is_first)
            return [found for part in parts for found in self._reach(pointers, part, dtype, verb)]
        if not 0 < first <= len(self._operands):
            raise CannotJudge("it follows a pointer that is none of its arguments")
        operand = self._operands[first - 1]
        if low < operand.base or high + dtype.itemsize > operand.base + operand.size:
            at = (low if low < operand.base else high) - operand.base
            hint = ", as when an offset overflows int32" if at < -(1 << 20) else ""
            raise located(
                f"it {verb} byte {at:,} of `{operand.name}`, which has {operand.size:,} bytes{hint}"
            )
        return [(operand, chosen, (addresses - operand.base) >> dtype.itemsize.bit_length() - 1)]


def located(fault: str) -> BadAccess:
    """With the line of the kernel that is running."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(("shapelog.", "triton.")):
        frame = frame.f_back
    code = frame.f_code
    return BadAccess(
        f"{fault}, in {code.co_name} at {Path(code.co_filename).name}:{frame.f_lineno}"
    )
