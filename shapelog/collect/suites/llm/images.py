"""One image for each sequence of a vision-language model.

A config does not say how its images are laid out, so the usual ways are tried until one runs.
"""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog._torch import llm as private
from shapelog._util.errors import first_line
from shapelog._util.trees import leaves, map_leaves
from shapelog.collect.suites.protocol import Skip

_ANY_SIZE = 896  # for a tower that takes any; patches of 14 and 16 both divide it
_INSTRUCTION_TOKENS = 32
_TOKEN_NAMES = ("image_token_id", "image_token_index")
Inputs = dict[str, Any]


def takes_images(network: Any) -> bool:
    """Whether it writes text about images."""
    accepted = inspect.signature(network.forward).parameters
    has_tower = getattr(network.config, "vision_config", True) is not None
    return has_tower and network.can_generate() and {"pixel_values", "input_ids"} <= accepted.keys()


def needs_only_tokens(network: Any) -> bool:
    """Whether an image is no more to its language model than some tokens of the prompt."""
    attends = getattr(network.config.get_text_config(), "cross_attention_layers", None)
    has_token = any(hasattr(network.config, name) for name in _TOKEN_NAMES)
    return has_token and not attends and not network.config.is_encoder_decoder


def with_images(network: Any, text: Inputs, notes: list[str]) -> Inputs:
    """The image takes the place of the first tokens, or comes before them if they are too few."""
    failure: Exception | None = None
    for make_images in _ways(network):
        try:
            inputs = _joined(network, text, _placed(network, make_images(len(text["input_ids"]))))
            with torch.no_grad():
                network(**inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # whatever a model's own code raises
            traceback.print_exc()
            failure = error
            continue
        if added := inputs["input_ids"].size(1) - text["input_ids"].size(1):
            notes.append(f"its image takes {added} tokens, which were added to the prompt")
        return inputs
    cause = f"{type(failure).__name__}: {first_line(failure or Exception(), 120)}"
    raise Skip(f"takes its images in a way that shapelog cannot make up ({cause}); use `record`")


def _ways(network: Any) -> Iterator[Callable[[int], Inputs]]:
    config = network.config
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or _ANY_SIZE
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    patch = getattr(vision, "patch_size", None)
    sides = {"height": height, "width": width}
    settings: dict[str, Any] = {
        "patch_size": patch,
        "merge_size": getattr(vision, "spatial_merge_size", None),
        "temporal_patch_size": getattr(vision, "temporal_patch_size", None),
        "image_grid_pinpoints": getattr(config, "image_grid_pinpoints", None),
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    tiles = {"size": {"shortest_edge": height}, "crop_size": sides}
    splits = {"size": {"longest_edge": height}, "max_image_size": {"longest_edge": height}}
    for changes in (settings, {}, settings | {"size": sides}, settings | tiles, splits):
        yield lambda batch, changes=changes: _processed(config, changes, batch, height, width)  # type: ignore[misc]
    channels = getattr(vision, "num_channels", 3)
    if isinstance(patch, int):  # as patches, with the grid that they come from
        grid = 1, height // patch, width // patch
        values = channels * settings.get("temporal_patch_size", 1) * patch**2
        yield lambda batch: {
            "pixel_values": torch.randn(batch * math.prod(grid), values),
            "image_grid_thw": torch.tensor([grid] * batch),
            "image_merge_sizes": torch.ones(batch, dtype=torch.int64),
        }
    for extra in ((1,), ()):
        yield lambda batch, extra=extra: {  # type: ignore[misc]
            "pixel_values": torch.randn(batch, *extra, channels, height, width)
        }


def _processed(config: Any, changes: dict, batch: int, height: int, width: int) -> Inputs:
    """By the image processor that transformers has for this kind of model."""
    with internals.without_modes(), torch.device("cpu"):
        processor = private.image_processor_class(config)(**changes)
        image = torch.randint(256, (3, height, width), dtype=torch.uint8)
        return dict(processor([[image]] * batch, return_tensors="pt"))


def _placed(network: Any, images: Inputs) -> Inputs:
    def place(tensor: Tensor) -> Tensor:
        return tensor.to(network.device, network.dtype if tensor.is_floating_point() else None)

    accepted = inspect.signature(network.forward).parameters
    return map_leaves(Tensor, place, {k: v for k, v in images.items() if k in accepted})


def _joined(network: Any, text: Inputs, images: Inputs) -> Inputs:
    config, ids = network.config, text["input_ids"]
    if "qformer_input_ids" in inspect.signature(network.forward).parameters:
        images = images | {"qformer_input_ids": torch.ones_like(ids[:, :_INSTRUCTION_TOKENS])}
    if getattr(config, "image_token_index", 0) is None:  # as in BLIP-2's older configs
        config.image_token_index = 1
    found = (getattr(config, name, None) for name in _TOKEN_NAMES)
    token = next((token for token in found if token is not None), None)
    owner = network if hasattr(network, "get_image_features") else network.base_model
    if token is None or not hasattr(owner, "get_image_features"):
        return text | images  # it attends to the image, or puts it first by itself
    accepted = inspect.signature(owner.get_image_features).parameters
    with torch.no_grad():
        features = owner.get_image_features(**{k: v for k, v in images.items() if k in accepted})
    features = leaves(Tensor, getattr(features, "pooler_output", features))
    tokens = sum(part.numel() // part.size(-1) for part in features) // len(ids)
    length = ids.size(1) + tokens * (ids.size(1) <= tokens)
    is_image = (torch.arange(length, device=ids.device) < tokens).repeat(len(ids), 1)
    # No other token may be one that stands for a picture or a sound.
    special = [v for k, v in config.to_dict().items() if "_token_i" in k and isinstance(v, int)]
    word = next(word for word in range(len(special) + 1) if word not in special)
    inputs = text | images | {"input_ids": torch.where(is_image, token, word)}
    accepted = inspect.signature(network.forward).parameters
    if "mm_token_type_ids" in accepted:
        inputs["mm_token_type_ids"] = is_image.long()
    elif "token_type_ids" in accepted and network.training:
        inputs["token_type_ids"] = is_image.long()
    if "labels" in text:
        inputs["labels"] = torch.where(is_image, -100, word)
    return inputs
