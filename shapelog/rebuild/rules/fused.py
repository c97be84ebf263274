"""Inputs of fused patterns."""

import math

import torch

from shapelog._torch.tensors import distinct_part
from shapelog.rebuild.inputs import Draft, change, positive, rule, spread


@rule("fused::rope")
def _angles(draft: Draft) -> None:
    """Both elements of a pair turn by one angle, so a kernel may read only half of each table."""
    shape = distinct_part(draft["cos"]).shape
    angles = torch.rand(shape, device=draft["cos"].device) * 2 * math.pi
    half = draft["x"].size(-1) // 2
    if shape[-1:] == (2 * half,) and draft.get("interleaved"):
        angles = angles[..., :half].repeat_interleave(2, -1)
    elif shape[-1:] == (2 * half,):
        angles = angles[..., :half].tile(2)
    draft["cos"], draft["sin"] = angles.cos(), angles.sin()


@rule("fused::cross_entropy")
def _classes(draft: Draft) -> None:
    spread(draft, draft["target"], draft["logits"].size(1), also=draft.get("ignore_index", -100))
    change(draft, "weight", positive)


@rule("fused::linear_cross_entropy")
def _vocabulary(draft: Draft) -> None:
    """Unscaled, the logits would be so large that only the largest counted."""
    classes, width = draft["weight"].shape
    spread(draft, draft["target"], classes, also=draft.get("ignore_index", -100))
    change(draft, "weight", lambda weight: weight * width**-0.5)
