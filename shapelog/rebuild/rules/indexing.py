"""Indices that fit what they index, and masks that select as many elements as the call expects."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from shapelog._torch.tensors import distinct_part
from shapelog.rebuild.inputs import Draft, is_summarised, rule, spread
from shapelog.rebuild.tensors import assign, spaced_draw


@rule("embedding _embedding_bag _embedding_bag_forward_only")
@rule("_embedding_bag_per_sample_weights_backward")
def _table_rows(draft: Draft) -> None:
    spread(draft, draft["indices"], len(draft["weight"]))


@rule("embedding_renorm")
def _own_rows(draft: Draft) -> None:
    spread(draft, draft["indices"], len(draft["self"]))


@rule("embedding_*backward _embedding_bag*backward")
def _gradient_rows(draft: Draft) -> None:
    if "num_weights" in draft:
        spread(draft, draft["indices"], draft["num_weights"])


@rule("gather scatter scatter_add scatter_reduce index_select index_add index_fill index_reduce")
def _along_dimension(draft: Draft) -> None:
    spread(draft, draft["index"], torch.atleast_1d(draft["self"]).size(draft["dim"]))


def _distinct(count: int, bound: int) -> Tensor:
    return spaced_draw(count, bound)[torch.randperm(count)]


@rule("index_copy scatter")
def _distinct_targets(draft: Draft) -> None:
    """Which of two writes to one place wins is undefined."""
    index = distinct_part(torch.atleast_1d(draft["index"]))
    dim = draft["dim"] if index.dim() > 1 else 0
    bound = torch.atleast_1d(draft["self"]).size(draft["dim"])
    if index.numel() and "reduce" not in draft:
        rows = index.movedim(dim, -1)
        start = torch.randint(bound, (*rows.shape[:-1], 1))
        assign(rows, (start + _distinct(rows.size(-1), bound)) % bound)


@rule("take put")
def _flat(draft: Draft) -> None:
    spread(draft, draft["index"], draft["self"].numel())


@rule("max_unpool?d")
def _unpooled(draft: Draft) -> None:
    spread(draft, draft["indices"], math.prod(draft["output_size"]))


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _select_exactly(mask: Tensor, count: int) -> None:
    cells = distinct_part(mask)
    if cells.numel() and count * cells.numel() % mask.numel() == 0:
        wanted = count * cells.numel() // mask.numel()
        if int(cells.count_nonzero()) != wanted:
            assign(mask, (torch.randperm(cells.numel()) < wanted).view(cells.shape))


@rule("index _unsafe_index index_put _index_put_impl _unsafe_index_put _unsafe_masked_index*")
def _advanced_indexing(draft: Draft) -> None:
    dim, used = 0, []
    for index in draft["indices"]:
        width = index.dim() if _is_mask(index) else 1
        if index is not None:
            used.append((index, range(dim, dim + width)))
            if not _is_mask(index):
                spread(draft, index, draft["self"].size(dim))
        dim += width
    masks = [index for index, _ in used if _is_mask(index)]
    if masks and (count := _selected(draft, used)) is not None:
        for mask in masks:
            _select_exactly(mask, count)
    if not masks and draft.get("accumulate") is False:
        _distinct_places([(index, draft["self"].size(dims[0])) for index, dims in used])


def _distinct_places(indices: list[tuple[Tensor, int]]) -> None:
    """Indices of one shape name places together, as coordinates. Each comes with its bound."""
    by_shape = defaultdict(list)
    for index, bound in indices:
        by_shape[distinct_part(index).shape].append((index, bound))
    for shape, group in by_shape.items():
        bounds = [bound for _, bound in group]
        if 1 < shape.numel() <= math.prod(bounds):
            flat = _distinct(shape.numel(), math.prod(bounds)).view(shape)
            for (index, _), values in zip(group, torch.unravel_index(flat, bounds), strict=True):
                assign(index, values)


def _selected(draft: Draft, used: list[tuple[Tensor, range]]) -> int | None:
    """How many elements each mask must select for the other shapes in the call to fit."""
    lengths = [index.size(-1) for index, _ in used if not _is_mask(index) and index.dim()]
    if any(length != 1 for length in lengths):
        return next(length for length in lengths if length != 1)
    dims = [dim for _, covered in used for dim in covered]
    adjacent = dims == list(range(dims[0], dims[0] + len(dims))) if dims else True
    kept = draft["self"].dim() - len(dims)
    trailing = kept - (dims[0] if adjacent and dims else 0)
    values = draft.get("values")
    shapes = (
        [values.shape] if values is not None else [t.shape for t in draft.signature.output_tensors]
    )
    if shapes and len(shapes[0]) > trailing and (values is None or shapes[0][-trailing - 1] != 1):
        return shapes[0][-trailing - 1]
    return int(used[0][0].count_nonzero()) if len(used) > 1 and not lengths else None


@rule("masked_scatter")
def _enough_source(draft: Draft) -> None:
    mask = draft["mask"]
    repeats = math.prod(torch.broadcast_shapes(mask.shape, draft["self"].shape)) // (
        mask.numel() or 1
    )
    if int(mask.count_nonzero()) * repeats > draft["source"].numel():
        unique = distinct_part(mask)
        _select_exactly(
            unique, draft["source"].numel() // (repeats * mask.numel() // unique.numel())
        )


@rule("masked_select nonzero")
def _as_many_as_recorded(draft: Draft) -> None:
    mask, outputs = draft.get("mask", draft["self"]), draft.signature.output_tensors
    if outputs and mask.shape == draft["self"].shape and mask.layout == torch.strided:
        _select_exactly(mask, outputs[0].shape[0])


@rule("_sparse_coo_tensor_with_dims_and_tensors")
def _coordinates(draft: Draft) -> None:
    indices = draft["indices"]
    for row, size in zip(indices, draft["size"], strict=False):
        assign(row, torch.randint(max(size, 1), row.shape))


@rule("bincount")
def _bins(draft: Draft) -> None:
    if not is_summarised(draft, draft["self"]) and draft.signature.output_tensors:
        spread(draft, draft["self"], draft.signature.output_tensors[0].shape[0])
