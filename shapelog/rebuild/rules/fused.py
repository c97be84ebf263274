"""Inputs of regions."""

import functools
import math

import torch

from shapelog._torch.tensors import distinct_part
from shapelog.core.signature import TensorSpec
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


@rule("region::*.")
def _weights(draft: Draft) -> None:
    """Each layer keeps its input's size, or the later ones would see only extremes."""
    assert draft.signature.region is not None
    for name in draft.signature.region.weights:
        if name.endswith("running_var"):
            change(draft, name, positive)
        elif (scale := weight_scale(draft.signature.arguments[name])) != 1:
            change(draft, name, functools.partial(torch.mul, other=scale))


def weight_scale(weight: TensorSpec) -> float:
    """One over the root of its fan-in. A stack of experts has three dimensions."""
    if len(weight.shape) < 2 or not weight.is_floating or weight.itemsize == 1:
        return 1.0
    return (
        max(math.prod(weight.shape[1:]) if weight.shape[3:] else max(weight.shape[1:]), 1) ** -0.5
    )
