"""The calls whose results cannot be known from their inputs' layouts alone."""

import functools
from typing import Any

import torch
from torch import Tensor

from shapelog._util.trees import leaves

aten = torch.ops.aten

# These depend on values but are not tagged so, or depend on those of only one argument.
_DECIDED_BY = {
    aten._pack_padded_sequence.default: "lengths",
    aten._nested_tensor_from_mask.default: "mask",
    aten._nested_tensor_from_mask_left_aligned.default: "mask",
    aten.masked_select.default: "mask",
    aten._ctc_loss.Tensor: "target_lengths",
}


@functools.cache
def reads_values(op: Any) -> bool:
    """Whether the op's result has a shape or a number that only its inputs' values give."""
    tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    ruled = op in (aten.index.Tensor, aten._ctc_loss.default)
    return op in _DECIDED_BY or (any(tag in op.tags for tag in tags) and not ruled)


def depends_on_values(op: Any, arguments: dict[str, Any]) -> bool:
    """Whether the shapes of a call's results do."""
    if op is aten.index.Tensor:
        return bool(masks_in(arguments["indices"]))
    return reads_values(op) or str(op) == "torchvision.nms.default"


def deciding_tensors(op: Any, arguments: dict[str, Any]) -> list[Tensor]:
    """Those whose values shape the results. Outside aten, as for NMS, assume that all do."""
    if op in _DECIDED_BY:
        return [arguments[_DECIDED_BY[op]]]
    return leaves(Tensor, arguments) if reads_values(op) or op.namespace != "aten" else []


def masks_in(indices: list[Tensor | None]) -> list[Tensor]:
    return [i for i in indices if i is not None and i.dtype in (torch.bool, torch.uint8)]
