"""An attention mask from its recorded structure."""

import math

import torch
from torch import Tensor

from shapelog._torch.tensors import distinct_part
from shapelog.core.signature import Mask, TensorSpec
from shapelog.rebuild.inputs import Draft, rule
from shapelog.rebuild.tensors import assign


@rule("*attention*")
def _masks(draft: Draft) -> None:
    for name, spec in draft.signature.inputs:
        if isinstance(spec, TensorSpec) and spec.mask is not None:
            assign(draft[name], mask_values(spec.mask, distinct_part(draft[name])))


def mask_values(mask: Mask, noise: Tensor) -> Tensor:
    """`noise` has the mask's shape and dtype, and serves as the bias where there is one."""
    *_, q_len, kv_len = noise.shape
    keys = torch.arange(kv_len, device=noise.device)
    queries = torch.arange(q_len, device=noise.device)[:, None]
    visible = torch.ones(q_len, kv_len, dtype=torch.bool, device=noise.device)
    if mask.lowest is not None:
        visible &= keys >= queries + mask.lowest
    if mask.highest is not None:
        visible &= keys <= queries + mask.highest
    if mask.spans is not None:
        starts, ends = torch.tensor(mask.spans, device=noise.device).view(-1, 1, 1, 1, 2).unbind(-1)
        visible = visible & (keys >= starts) & (keys < ends)
    if mask.documents is not None:
        edges = [torch.tensor(lengths, device=noise.device).cumsum(0) for lengths in mask.documents]
        owners = torch.stack([torch.bucketize(keys, bounds, right=True) for bounds in edges])
        visible = visible & (owners[:, None, :, None] == owners[:, None, None, :])
    # Kernels disagree about a query that sees nothing, and models discard its result.
    visible = visible | ~visible.any(-1, keepdim=True)
    visible = visible.reshape(visible.shape[-noise.dim() :]).expand_as(noise)
    if noise.dtype == torch.bool:
        return visible
    hidden = torch.finfo(noise.dtype).min if mask.finite else -math.inf
    return torch.where(visible, noise if mask.biased else torch.zeros_like(noise), hidden)
