"""The structure of the tensors on whose values a kernel's work depends: masks and group offsets."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog._torch.tensors import distinct_part
from shapelog.capture.recorder.summary import Peek
from shapelog.core.ops import family_of
from shapelog.core.ops.attention import MASK_NAMES
from shapelog.core.signature import Mask

_HIDDEN = -9_000  # models hide a score with -inf, the dtype's least value, or BERT's -10,000


@functools.cache
def mask_argument(op: Any) -> tuple[int, str] | None:
    """The position and name of an attention op's mask."""
    if not isinstance(op, internals.OpOverload) or family_of(str(op)) != "sdpa":
        return None
    names = [parameter.name for parameter in internals.parameters(op)]
    return next(((index, name) for index, name in enumerate(names) if name in MASK_NAMES), None)


def find_mask(op: Any, args: tuple, kwargs: dict[str, Any], peek: Peek) -> Mask | None:
    """None if the call has no mask, its values cannot be read, or they follow no known pattern."""
    if (argument := mask_argument(op)) is None:
        return None
    position, name = argument
    tensor = args[position] if position < len(args) else kwargs.get(name)
    if tensor is None or tensor.is_nested or not 2 <= tensor.dim() <= 4 or tensor.numel() == 0:
        return None
    with internals.without_modes():
        values = peek(tensor.detach())
        return None if values is None else mask_structure(values)


def mask_structure(mask: Tensor) -> Mask | None:
    values = distinct_part(mask)
    values = values.reshape(*(1,) * (4 - values.dim()), *values.shape)  # [batch, heads, q, keys]
    visible = values if values.dtype == torch.bool else values > _HIDDEN
    if not torch.equal(visible, visible[:, :1].expand_as(visible)):
        return None
    rows, keys = visible[:, 0], visible.size(-1)
    counts = rows.sum(-1).cpu()
    first = rows.view(torch.uint8).argmax(-1).cpu()
    end = keys - rows.flip(-1).view(torch.uint8).argmax(-1).cpu()
    seeing = counts > 0
    if not seeing.any() or not torch.equal((end - first)[seeing], counts[seeing]):
        return None
    # Some libraries let a padded query, which would see nothing, see everything.
    readings = (seeing, None), (seeing & (counts < keys), counts == keys)
    fits = (
        _fit_band(first, end, fitted, keys, unmasked, is_packed)
        for is_packed in ((False, True) if first.size(1) == keys else (False,))
        for fitted, unmasked in readings
    )
    fit = next(filter(None, fits), None)
    if fit is None or values.dtype == torch.bool:
        return fit
    biased = bool((values.ne(0) & visible).any())
    is_finite = not visible.all() and not values.isneginf().any()
    return replace(fit, biased=biased, finite=bool(is_finite))


def _fit_band(
    first: Tensor, end: Tensor, fitted: Tensor, keys: int, unmasked: Tensor | None, is_packed: bool
) -> Mask | None:
    """The mask that gives each `fitted` query, of [batch, q], its first key and its end."""
    if not fitted.any():
        return None
    queries = torch.arange(first.size(1))
    starts = first.masked_fill(~fitted, keys).amin(1, keepdim=True)
    ends = end.masked_fill(~fitted, 0).amax(1, keepdim=True)
    lowest, highest = int((first - queries)[fitted].min()), int((end - 1 - queries)[fitted].max())
    if unmasked is not None:  # the last query of an unpadded causal sequence also sees every key
        whole = (unmasked & (queries + highest >= keys - 1)).any(1, keepdim=True)
        starts, ends = starts.masked_fill(whole, 0), ends.masked_fill(whole, keys)
    spans = tuple(zip(starts.flatten().tolist(), ends.flatten().tolist(), strict=True))
    documents = None
    if is_packed:
        opens = _opens_document(first, end, fitted)
        edges = (row.nonzero().flatten() for row in opens)
        documents = tuple(tuple(at.diff(append=torch.tensor([keys])).tolist()) for at in edges)
        starts = torch.maximum(starts, queries.where(opens, 0).cummax(1).values)
        later_starts = queries.where(opens, keys).roll(-1, 1)
        later_starts[:, -1] = keys
        ends = torch.minimum(ends, _least_from_here(later_starts))
    fits_first = torch.maximum(starts, queries + lowest) == first
    fits_end = torch.minimum(ends, queries + highest + 1) == end
    if not (fits_first & fits_end)[fitted].all():
        return None
    has_lowest, has_highest = (first != starts)[fitted].any(), (end != ends)[fitted].any()
    # Keys that the band alone hides from every query are no padding.
    reach = (
        max(lowest, 0) if has_lowest else 0,
        min(len(queries) + highest, keys) if has_highest else keys,
    )
    return Mask(
        lowest if has_lowest else None,
        highest if has_highest else None,
        None if set(spans) == {reach} else spans,
        documents=documents,
    )


def _opens_document(first: Tensor, end: Tensor, fitted: Tensor) -> Tensor:
    """Whether no query looks across the edge just before each position, from either side."""
    positions = torch.arange(first.size(1))
    reach_back = _least_from_here(first.masked_fill(~fitted, len(positions)))
    reach_ahead = end.masked_fill(~fitted, 0).cummax(1).values.roll(1, 1)
    opens = fitted & (reach_back == positions) & (reach_ahead <= positions)
    opens[:, 0] = True
    return opens


def _least_from_here(values: Tensor) -> Tensor:
    return values.flip(1).cummin(1).values.flip(1)


def group_sizes(offsets: Tensor, peek: Peek) -> tuple[int, ...] | None:
    """The sizes of the groups that end at `offsets`, the largest first."""
    if offsets.dim() != 1 or (values := peek(offsets, plausible=True)) is None:
        return None
    ends = values.tolist()
    sizes = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    return tuple(sorted(sizes, reverse=True)) if any(sizes) and min(sizes) >= 0 else None
