"""diffusers' transformers and UNets, from a config alone. A step is one of denoising."""

import importlib.util
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shapelog._util.errors import ShapeLogError
from shapelog.collect.suites.builtin.steps import Stepper
from shapelog.collect.suites.protocol import ModelStep, Request, Skip

_LATENT_SIDE = 128  # where the config has none: that of an image of 1,024 pixels
_VIDEO = 21, 60, 104  # likewise the latent frames, height and width of five seconds at 480p
_CLIP_TOKENS, _T5_TOKENS = 77, 512
_TEXT_WIDTHS = (
    *("joint_attention_dim", "caption_channels", "text_dim", "text_embed_dim", "cap_feat_dim"),
    *("encoder_hid_dim", "cross_attention_dim"),
)
_TIME_IDS = 6  # SDXL's sizes and crop of the image


def build(config: Mapping[str, Any], request: Request, device: str) -> ModelStep:
    if request.mode not in ("train", "eval"):
        raise Skip(f"has no {request.mode} mode; `--mode eval` is one denoising step")
    if (request.tp or 1) > 1 or request.dtype == "fp8":
        raise Skip("is no language model, so --tp and --dtype fp8 do not apply to it")
    if config.get("quantization_config") and not request.unquantized:
        raise Skip("is a quantized diffusion model; --unquantized runs it without that")
    if importlib.util.find_spec("diffusers") is None:
        raise Skip("needs diffusers: pip install diffusers (the `diffusion` extra)")
    import diffusers

    if not hasattr(diffusers, name := config["_class_name"]):
        raise ShapeLogError(f"diffusers {diffusers.__version__} has no {name}; upgrade it")
    batch, training = request.batch_size or 1, request.mode == "train"
    with torch.device(device):
        plain = {key: value for key, value in config.items() if key != "quantization_config"}
        network = getattr(diffusers, name).from_config(plain).to(device).train(training)
        inputs = _inputs(network, batch, request.seq_len)
    optimizer = torch.optim.Adam(network.parameters()) if training else None
    step = Stepper(network, [], inputs, lambda output: output[0].float().square().mean(), optimizer)
    return ModelStep(step=step, roots=step, batch_size=batch)


def _inputs(network: Any, batch: int, text_tokens: int | None) -> dict[str, Any]:
    """By the names of its arguments, which diffusers' models share."""
    config, accepted = network.config, inspect.signature(network.forward).parameters
    is_unet = "sample" in accepted
    side = config.get("sample_size") or _LATENT_SIDE
    grid = (side, side) if isinstance(side, int) else tuple(side)
    channels = config.get("in_channels") or 4
    latent: tuple[int, ...] = (channels, *grid)
    if {"img_ids", "img_shapes"} & accepted.keys():  # packed, two by two
        grid = grid[0] // 2, grid[1] // 2
        latent = math.prod(grid), channels
    elif "sample_frames" in config:
        frames = (config.sample_frames - 1) // config.temporal_compression_ratio + 1
        latent = frames, channels, config.sample_height, config.sample_width
    elif "3D" in type(network).__name__:
        latent = channels, *_VIDEO
    width = next(filter(None, map(config.get, _TEXT_WIDTHS)), None)
    width = width[0] if isinstance(width, list | tuple) else width
    tokens = text_tokens or config.get("max_text_seq_length")
    tokens = tokens or (_CLIP_TOKENS if is_unet else _T5_TOKENS)
    axes = len(config.get("axes_dims_rope") or ())

    def text_mask() -> torch.Tensor:
        return torch.ones(batch, tokens, dtype=torch.bool)

    def conditions() -> dict[str, Any]:
        if not is_unet:
            return {"resolution": torch.ones(batch, 2), "aspect_ratio": torch.ones(batch, 1)}
        of_ids = _TIME_IDS * config.addition_time_embed_dim
        pooled = torch.randn(batch, config.projection_class_embeddings_input_dim - of_ids)
        return {"text_embeds": pooled, "time_ids": torch.zeros(batch, _TIME_IDS)}

    has_classes = config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero"
    has_conditions = not is_unet or config.get("addition_embed_type") == "text_time"
    makers: dict[str, Callable[[], Any] | None] = {
        "sample" if is_unet else "hidden_states": lambda: torch.randn(batch, *latent),
        "timestep": lambda: torch.ones(batch),
        "encoder_hidden_states": width and (lambda: torch.randn(batch, tokens, width)),
        "pooled_projections": lambda: torch.randn(batch, config.pooled_projection_dim),
        "guidance": config.get("guidance_embeds") and (lambda: torch.ones(batch)),
        "img_ids": lambda: torch.zeros(latent[0], axes),
        "txt_ids": lambda: torch.zeros(tokens, axes),
        "img_shapes": lambda: [(1, *grid)] * batch,
        "class_labels": (lambda: torch.zeros(batch, dtype=torch.int64)) if has_classes else None,
        "added_cond_kwargs": conditions if has_conditions else None,
    }
    inputs = {name: make() for name, make in makers.items() if make and name in accepted}
    for name, parameter in accepted.items():
        if parameter.default is parameter.empty and name not in inputs and "kwargs" not in name:
            if not name.endswith("_mask"):
                raise Skip(f"takes {name}, which shapelog cannot make up; use `shapelog record`")
            inputs[name] = text_mask()
    return inputs
