"""Whether two tensors of floats agree, with every part judged on its own scale.

An error is measured in allowances. An element's allowance is the tolerance times its own size or
the mean size in its row, whichever is more. Errors that right kernels make average out, so the
larger a part is, the fewer allowances its root-mean-square error may be.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shapelog.bench.correctness.tolerance import Tolerance

_SHORTEST_ROW = 8  # shorter ones are joined, as they give no steady scale
_TILE = 16
_BLOCK = {"cpu": 1 << 16}  # elements at a time, so that the work stays in the cache
_GPU_BLOCK = 1 << 24
_MEAN_TO_RMS = math.sqrt(math.pi / 2)  # for normal values; squares could overflow


class Excess(NamedTuple):
    """A part of a result that is too far off."""

    times: float  # how many times what is allowed
    part: str


@dataclass(frozen=True)
class Expected:
    """A result, and how near to it a kernel must come."""

    values: Tensor
    tolerance: Tolerance
    huge: float  # values beyond this, like infinities and NaNs, set no scale
    before: Tensor | None = None  # of an update in place, which is then judged by its change
    spread: Tensor | None = None  # each element's error, if roundings on the way are known to grow
    ignored: Tensor | None = None  # true where any value will do

    def excess(self, found: Tensor) -> Excess | None:
        """The first part of `found` that is too far off, if one is."""
        if not found.numel():
            return None
        shape = _as_real(self.values).shape
        width = _row_length(shape)
        height = shape.numel() // width
        sides = self.values, found, self.before, self.spread, self.ignored
        tables = [side if side is None else _as_table(side, self.values, width) for side in sides]
        columns = torch.zeros(width if height >= _TILE else 0, device=found.device)
        total = bias = 0.0
        for rows, part in _blocks(height, width, found.device):
            block: list[Any] = [table if table is None else table[rows, part] for table in tables]
            errors = self._errors(*block)
            if rows.start == part.start == 0:  # one block is sample enough
                bias = self._bias(errors, block[0])
            squares = errors.square_()
            if excess := _local_excess(squares, rows.start, part.start, shape):
                return excess
            sums = squares.sum(0)
            total += float(sums.sum())
            if columns.numel():
                columns[part] += sums
        if columns.numel() and (times := _times(columns.max() / height, height)) > 1:
            return Excess(times, f"column {int(columns.argmax())}")
        # One rounding, as of a row's norm, can move a whole row the same way.
        limit = 1 + 6 / math.sqrt(shape.numel()) + 0.5 / math.sqrt(height)
        times = math.sqrt(total / shape.numel()) / limit
        return Excess(max(times, bias), "the whole") if max(times, bias) > 1 else None

    def _bias(self, errors: Tensor, wanted: Tensor) -> float:
        """How far a block is too large or too small on average, over the limit of that."""
        if self.tolerance.bias is None or self.before is not None:
            return 0.0
        wanted = wanted.to(errors.dtype).nan_to_num(0.0, 0.0, 0.0)
        weight = float((wanted.abs() / _smoothed(wanted.abs(), self.tolerance.floor)).sum())
        shared = self.tolerance.bias * weight * (1 + 0.5 / math.sqrt(len(errors)))
        return abs(float((errors * wanted.sign()).sum())) / (shared + 7 * errors.numel() ** 0.5)

    def _errors(
        self,
        wanted: Tensor,
        found: Tensor,
        before: Tensor | None,
        spread: Tensor | None,
        ignored: Tensor | None,
    ) -> Tensor:
        """Of one block, in allowances."""
        dtype = torch.float64 if torch.float64 in (wanted.dtype, found.dtype) else torch.float32
        wanted = wanted.to(dtype)
        errors = found.to(dtype, copy=True).sub_(wanted)
        sizes = (wanted if before is None else wanted - before.to(dtype)).abs()
        wild = None
        if not float(sizes.max()) < self.huge:
            wild = ~(sizes < self.huge)
            alike = (wanted == found.to(dtype)) | (wanted.isnan() & found.to(dtype).isnan())
            errors.masked_fill_(alike, 0)
            sizes.masked_fill_(wild, 0)
        allowed = _smoothed(sizes, self.tolerance.floor).mul_(self.tolerance.relative)
        if wild is not None:
            own = wanted.abs().nan_to_num(1.0, 1.0) * self.tolerance.relative
            allowed = torch.where(wild, own, allowed)
        if before is not None:
            allowed.add_(wanted.abs().nan_to_num(0.0, 0.0), alpha=self.tolerance.stored)
        if spread is not None:
            allowed = torch.maximum(allowed, _smoothed(spread.to(dtype, copy=True), 0.0))
        errors.div_(allowed)
        if ignored is not None:
            errors.masked_fill_(ignored, 0)
        return errors


def _smoothed(sizes: Tensor, floor: float) -> Tensor:
    """Raises each size, in place, to the typical one of its row."""
    typical = sizes.mean(1, keepdim=True).mul_(_MEAN_TO_RMS).clamp_(min=floor)
    return torch.maximum(sizes, typical, out=sizes)


def _times(mean_square: Tensor, count: int) -> float:
    """The error of a part with `count` elements, over its limit."""
    times = math.sqrt(mean_square) / (1.5 + 5.5 / math.sqrt(count))
    return math.inf if math.isnan(times) else times


def _local_excess(squares: Tensor, top: int, left: int, shape: torch.Size) -> Excess | None:
    """Among the elements, rows and tiles of a block that starts at (`top`, `left`)."""
    height, width = squares.shape

    def place(row: int, column: int) -> list[int]:
        flat = (top + row) * _row_length(shape) + left + column
        # Not `torch.unravel_index`, which would have each new worker import sympy.
        return [flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape or [1])]

    worst = squares.max()
    if (times := _times(worst, 1)) > 1:
        return Excess(times, f"element {place(*divmod(int(squares.argmax()), width))}")
    if _times(worst, squares.numel()) <= 1:  # then no part can be over its limit
        return None
    rows = squares.mean(1)
    if (times := _times(rows.max(), width)) > 1:
        return Excess(times, f"the row from {place(int(rows.argmax()), 0)}")
    tall, wide = min(_TILE, height), min(_TILE, width)
    whole_tiles = squares[: height - height % tall, : width - width % wide]
    tiles = whole_tiles.unflatten(0, (-1, tall)).mean(1).unflatten(1, (-1, wide)).mean(2)
    if (times := _times(tiles.max(), tall * wide)) > 1:
        row, column = divmod(int(tiles.argmax()), tiles.size(1))
        return Excess(times, f"the tile from {place(row * tall, column * wide)}")
    return None


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _as_table(tensor: Tensor, like: Tensor, width: int) -> Tensor:
    if like.is_complex() and not tensor.is_complex():  # one value serves both parts
        tensor = tensor.unsqueeze(-1).expand(*tensor.shape, 2)
    return _as_real(tensor).reshape(-1, width)


def _row_length(shape: torch.Size) -> int:
    length = 1
    for size in reversed(shape):
        if length >= _SHORTEST_ROW:
            break
        length *= size
    return length


def _blocks(height: int, width: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
    """Whole tiles, and whole rows unless those are very long."""
    size = _BLOCK.get(device.type, _GPU_BLOCK)
    tall = max(size // width // _TILE, 1) * _TILE
    wide = math.ceil(width / math.ceil(width / (4 * size)))
    for top in range(0, height, tall):
        for left in range(0, width, wide):
            yield slice(top, top + tall), slice(left, left + wide)
