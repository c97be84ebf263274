"""Models built straight from torchvision, timm and transformers, with random weights."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shapelog.collect.suites.builtin.table import MODELS, Model
from shapelog.collect.suites.protocol import ModelStep, Request, Skip

PREFIXES = ("timm:", "torchvision:", "hf:")


def _lookup(name: str) -> Model:
    prefix, _, source = name.partition(":")
    if prefix == "hf":
        return Model("transformers", source, (1, 1), (512, 512))
    return MODELS.get(name) or Model(prefix, source, (32, 32))


@dataclass
class Builtin:
    """The suite that needs no checkout and no download."""

    folder: Path  # what a relative `hf:` folder is relative to
    name: str = "builtin"

    def models(self) -> list[str]:
        return sorted(MODELS, key=str.lower)

    def other_models(self) -> list[str]:
        return []

    def takes_seq_len(self, model: str) -> bool:
        return _lookup(model).seq_lens is not None

    def libraries(self, models: Sequence[str]) -> list[str]:
        modules = set()
        for model in map(_lookup, models):
            modules.add(model.library)
            if model.library == "transformers":
                modules.update(
                    ("transformers.modeling_utils", "transformers.models.auto.modeling_auto")
                )
            if model.config:
                kind = model.config["model_type"].replace("-", "_")
                modules.add(f"transformers.models.{kind}.modeling_{kind}")
        return sorted(modules)

    def check(self, request: Request) -> None:
        from shapelog.collect.suites.builtin import vision

        model = _lookup(request.model)
        if model.library == "transformers":
            from shapelog.collect.suites.builtin import hf

            hf.check(model, request, self.folder)
        elif importlib.util.find_spec(model.library):
            vision.check_name(model)

    def bf16_obstacle(self, request: Request) -> str | None:
        return None

    def build(self, request: Request, device: str) -> ModelStep:
        from shapelog.collect.suites.builtin import vision

        model = _lookup(request.model)
        if importlib.util.find_spec(model.library) is None:
            raise Skip(f"needs {model.library}: pip install torchvision timm (the `vision` extra)")
        batch_size = self.adjustable_batch_size(request)
        is_generating = request.mode in ("prefill", "decode")
        if batch_size is None or (is_generating and model.seq_lens is None):
            raise Skip(f"has no {request.mode} mode")
        batch_size = request.batch_size or batch_size
        if model.library == "transformers":
            from shapelog.collect.suites.builtin import hf

            return hf.build(model, request, batch_size, device, self.folder)
        return vision.build(model, request, batch_size, device)

    def adjustable_batch_size(self, request: Request) -> int | None:
        train, inference = _lookup(request.model).batch_sizes
        return train if request.mode == "train" else inference
