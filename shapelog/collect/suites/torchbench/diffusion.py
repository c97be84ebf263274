"""Stable Diffusion 2, built from its published sizes when the hub's files are not on disk."""

import json
import string
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from shapelog.collect.suites.hub_configs import STABLE_DIFFUSION_2
from shapelog.collect.suites.torchbench.context import Context


def stand_in_for_pipeline(module: ModuleType, context: Context) -> None:
    if context.request.download:
        return
    from diffusers import EulerDiscreteScheduler, StableDiffusionPipeline

    def load_scheduler(name: str, **options: Any) -> Any:
        try:
            return EulerDiscreteScheduler.from_pretrained(name, **options)
        except OSError:
            context.caveats.add("config")
            return EulerDiscreteScheduler(**STABLE_DIFFUSION_2["scheduler"])

    def load_pipeline(name: str, scheduler: Any) -> Any:
        try:
            return StableDiffusionPipeline.from_pretrained(name, scheduler=scheduler)
        except OSError:
            context.caveats |= {"config", "weights", "data"}
        return StableDiffusionPipeline(
            **networks(),
            tokenizer=letter_tokenizer(Path("tokenizer")),
            scheduler=scheduler,
            safety_checker=None,  # this model is published without one
            feature_extractor=None,
            requires_safety_checker=False,
        )

    vars(module).update(
        EulerDiscreteScheduler=SimpleNamespace(from_pretrained=load_scheduler),
        StableDiffusionPipeline=SimpleNamespace(from_pretrained=load_pipeline),
    )


def networks() -> dict[str, torch.nn.Module]:
    from diffusers import AutoencoderKL, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel

    return {
        "text_encoder": CLIPTextModel(CLIPTextConfig(**STABLE_DIFFUSION_2["text_encoder"])).eval(),
        "unet": UNet2DConditionModel(**STABLE_DIFFUSION_2["unet"]).eval(),
        "vae": AutoencoderKL(**STABLE_DIFFUSION_2["vae"]).eval(),
    }


def letter_tokenizer(folder: Path) -> Any:
    """The pipeline pads every prompt to 77 tokens, so the vocabulary decides no shape."""
    from transformers import CLIPTokenizer

    letters = list(string.ascii_lowercase)
    word_ends = [f"{letter}</w>" for letter in letters]
    tokens = [*letters, *word_ends, "<|startoftext|>", "<|endoftext|>"]
    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return CLIPTokenizer.from_pretrained(folder, model_max_length=77)


def pipeline_networks(model: Any) -> list[torch.nn.Module]:
    """Not the scheduler, which hands its tables to NumPy."""
    return [model.pipe.text_encoder, model.pipe.unet, model.pipe.vae]
