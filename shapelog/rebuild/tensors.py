"""One tensor from its spec: the recorded layout, filled from torch's global generator."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shapelog._torch.tensors import distinct_part
from shapelog.core.signature import Summary, TensorSpec
from shapelog.rebuild.resolve import CannotRebuild, resolve_dtype

# Drawing is slow on a CPU, so long tensors repeat a block. A prime, so that rows still differ.
_BLOCK = 1_000_003
_LONG_DIMENSION = 16
SMALL_INTEGERS = 1, 8  # for a tensor without a summary; never zero, in case it divides


@dataclass(frozen=True)
class Fill:
    """How floats are drawn: `offset + scale * standard normal`. 8-bit floats stay normal."""

    scale: float = 1.0
    offset: float = 0.0
    # The last slice of each long dimension is multiplied by the root of its length, up to this.
    # It then weighs as much in a sum as all the others together.
    tail_gain: float = 1.0
    block: int = _BLOCK


NORMAL = Fill()


def make_tensor(
    spec: TensorSpec, device: torch.device, room: int = 0, fill: Fill = NORMAL
) -> Tensor:
    """`room` is a least size for its storage, in elements."""
    if spec.layout in ("sparse_coo", "sparse_csr", "sparse_csc"):
        return _sparse(spec, device)
    if spec.strides is None or spec.layout != "strided":
        raise CannotRebuild(f"{spec.layout} tensors are logged but not rebuilt")
    offset = spec.offset // spec.itemsize
    dtype = resolve_dtype(spec.dtype)
    storage = torch.empty(max(offset + spec.extent, room), dtype=dtype, device=device)
    tensor = storage.as_strided(spec.shape, spec.strides, offset).detach()
    if device.type != "meta":
        if not dtype.is_floating_point or dtype.itemsize == 1:
            fill = NORMAL
        _fill(storage, spec.summary, fill)
        if fill.tail_gain != 1:
            _amplify_tails(distinct_part(tensor), fill.tail_gain)
        if spec.summary and (spec.summary.ascending or spec.summary.distinct):
            assign(tensor, _ordered(distinct_part(tensor), spec.summary))
    return tensor


def assign(tensor: Tensor, values: Tensor) -> None:
    """Like `copy_`, but it also takes broadcast targets."""
    target = distinct_part(tensor)
    if values.shape == tensor.shape:
        values = values[tuple(slice(size) for size in target.shape)]
    target.copy_(values)


def spaced_draw(count: int, bound: int, *batch: int) -> Tensor:
    """`count` ascending numbers below `bound`, one from each of equal stretches.

    So they are distinct if there is room for that, at a cost that does not grow with `bound`.
    """
    edges = torch.linspace(0, bound, count + 1, dtype=torch.float64).floor()
    return (edges[:-1] + torch.rand(*batch, count, dtype=torch.float64) * edges.diff()).long()


def _fill(flat: Tensor, summary: Summary | None, fill: Fill) -> None:
    size = flat.numel() if flat.is_cuda else min(flat.numel(), fill.block)
    if size == 0:
        return
    block = _draw(size, flat.dtype, flat.device, summary)
    if (fill.scale, fill.offset) != (1, 0):
        block.mul_(fill.scale).add_(fill.offset)
    repeats, rest = divmod(flat.numel(), size)
    flat[: repeats * size].view(repeats, size).copy_(block)
    flat[repeats * size :].copy_(block[:rest])


def _amplify_tails(tensor: Tensor, most: float) -> None:
    for dim, size in enumerate(tensor.shape):
        if size >= _LONG_DIMENSION:
            tensor.select(dim, -1).mul_(min(math.sqrt(size), most))


def _draw(size: int, dtype: torch.dtype, device: torch.device, summary: Summary | None) -> Tensor:
    if dtype.is_complex:
        return torch.randn(size, dtype=torch.complex64, device=device).to(dtype)
    if "float4" in str(dtype):
        return torch.randint(256, (size,), dtype=torch.uint8, device=device).view(dtype)
    if dtype.is_floating_point:
        native = dtype if dtype.itemsize > 1 and device.type == "cuda" else torch.float32
        values = torch.randn(size, dtype=native, device=device)
        return (values if dtype.is_signed else values.abs() + 0.5).to(dtype)
    if summary is None:
        low, high = (0, 1) if dtype == torch.bool else SMALL_INTEGERS
        return torch.randint(low, high + 1, (size,), device=device).to(dtype)
    values = torch.randint(
        summary.next_low, min(summary.high + 1, 2**63 - 1), (size,), device=device
    )
    lows = round(summary.low_share * size)
    places = torch.randperm(size, device=device)
    values[places[-1]] = summary.high
    values[places[: max(1, min(lows, size - 1))]] = summary.low
    return values.to(dtype)


def _ordered(values: Tensor, summary: Summary) -> Tensor:
    count, span = values.numel(), summary.high - summary.next_low
    if summary.distinct and count > 2 and count - 2 <= span:
        ends = torch.tensor([summary.low, summary.high])
        pool = torch.cat([ends, summary.next_low + spaced_draw(count - 2, span)])
        values = pool[torch.randperm(count)].view(values.shape)
    return values.long().sort(-1).values if summary.ascending else values


def _sparse(spec: TensorSpec, device: torch.device) -> Tensor:
    if device.type == "meta":
        raise CannotRebuild("a sparse tensor needs real indices")
    entries, dense_dims = spec.sparsity or (spec.numel // 10, 0)
    split = len(spec.shape) - dense_dims
    sparse_shape, dense_shape = spec.shape[:split], spec.shape[split:]
    batch = sparse_shape[:-2] if spec.layout != "sparse_coo" else ()
    plane = sparse_shape[len(batch) :]
    cells, batches = math.prod(plane), math.prod(batch)
    flat = spaced_draw(entries, cells, batches) + torch.arange(batches)[:, None] * cells
    indices = torch.zeros(0, flat.numel(), dtype=torch.int64)
    if sparse_shape:
        indices = torch.stack(
            torch.unravel_index(flat.flatten(), [max(n, 1) for n in sparse_shape])
        )
    size = flat.numel() * math.prod(dense_shape)
    values = _draw(size, resolve_dtype(spec.dtype), device, None).view(flat.numel(), *dense_shape)
    tensor = torch.sparse_coo_tensor(indices.to(device), values, spec.shape, check_invariants=True)
    if entries > cells:
        return tensor
    tensor = tensor.coalesce()
    if spec.layout == "sparse_coo":
        return tensor
    source, options = (
        (tensor.to_dense(), {"dense_dim": dense_dims}) if batch or dense_dims else (tensor, {})
    )
    return source.to_sparse(layout=getattr(torch, spec.layout), **options)
