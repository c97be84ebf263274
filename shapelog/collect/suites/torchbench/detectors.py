"""Keeping a detector with random weights as busy as its config allows.

Untrained, its scores fall below every threshold or overflow, and its later heads get no boxes.
So the outputs of its predictors are overwritten, outside the recording, with well-spread values.
"""

import importlib.util
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shapelog._torch.modes import outside
from shapelog.capture.recorder import Recorder
from shapelog.collect.suites.protocol import Skip
from shapelog.collect.suites.torchbench.context import Context
from shapelog.collect.suites.torchbench.mirror import enter_detectron2

# The last layers of the heads, by their names in detectron2 and torchvision.
_OBJECTNESS = {"objectness_logits", "cls_logits"}
_SCORES = {"cls_score", "ctrness"}
_OFFSETS = {"anchor_deltas", "bbox_pred"}
_LARGEST_OFFSET = 0.5  # of the anchor's size
_FOREGROUND_SHARE = 4  # one proposal in this many; more than the 128 that training samples


def import_detectron2(context: Context) -> None:
    if context.detectron2:
        enter_detectron2(context.detectron2)
    elif importlib.util.find_spec("detectron2") is None:
        raise Skip(
            "needs detectron2: name a checkout of github.com/facebookresearch/detectron2 "
            "with --detectron2 or $DETECTRON2_DIR, or install it"
        )


def fill_heads_if_untrained(model: Any, context: Context) -> None:
    if "weights" in context.caveats:
        fill_heads(model, context)


def fill_heads(model: Any, context: Context) -> None:
    for path, module in model.model.named_modules():
        name = path.rpartition(".")[2]
        if name in _OBJECTNESS:
            module.register_forward_hook(_spread_objectness)
        elif name in _SCORES:
            module.register_forward_hook(_spread_scores)
        elif name in _OFFSETS:
            module.register_forward_hook(_spread_offsets)
        elif name == "roi_heads" and context.request.mode == "train":
            module.register_forward_pre_hook(_propose_true_boxes)
    context.caveats.add("proposals")


@contextmanager
def _unrecorded() -> Iterator[None]:
    with outside(Recorder), torch.no_grad():
        yield


def _spread_objectness(_module: Any, _inputs: Any, scores: torch.Tensor) -> None:
    """The best of n such draws are near log n, so the shift evens out a pyramid's levels."""
    with _unrecorded():
        scores.exponential_().sub_(math.log(scores.numel()))


def _spread_scores(_module: Any, _inputs: Any, scores: torch.Tensor) -> None:
    with _unrecorded():
        scores.normal_()


def _spread_offsets(_module: Any, _inputs: Any, offsets: torch.Tensor) -> None:
    with _unrecorded():
        offsets.uniform_(0, _LARGEST_OFFSET)  # positive, as FCOS reads them as distances


def _propose_true_boxes(_module: Any, inputs: tuple) -> None:
    """The mask head trains only on proposals that match an object."""
    targets = inputs[3]
    if isinstance(targets[0], dict):  # torchvision
        proposed = inputs[1]
        true = [target["boxes"] for target in targets]
    else:
        proposed = [image.proposal_boxes.tensor for image in inputs[2]]
        true = [target.gt_boxes.tensor for target in targets]
    with _unrecorded():
        for proposals, objects in zip(proposed, true, strict=True):
            if len(objects):
                count = len(proposals) // _FOREGROUND_SHARE
                turns = torch.arange(count, device=objects.device) % len(objects)
                proposals[:count] = objects[turns]
