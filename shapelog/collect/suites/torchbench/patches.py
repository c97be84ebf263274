"""Changes to single models, made as they are imported and built."""

import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from shapelog._torch.distributed import join_fake_group
from shapelog.collect.suites.torchbench import inputs
from shapelog.collect.suites.torchbench.context import Context
from shapelog.collect.suites.torchbench.datasets import AISHELL_LONGEST_TEXT

RANKS = 8  # the most that the simple_gpt models allow: one full machine
_CLIP_CONTEXT = 77  # tokens


def stand_in_for_clip_processor(module: ModuleType, context: Context) -> None:
    """hf_clip downloads a photo, which it crops to 224 pixels, and a tokenizer for four words."""
    if context.request.download:
        return

    def process(text: list[str], images: list, **_: Any) -> dict[str, torch.Tensor]:
        length = len(text[0].split()) + 2  # a token for each word, the start and the end
        tokens = torch.randint(1000, (len(text), length))
        return {
            "input_ids": tokens,
            "attention_mask": torch.ones_like(tokens),
            "pixel_values": torch.randn(len(images), 3, 224, 224),
        }

    photo = Path("photo.jpg")
    inputs.photo(photo, 1)
    vars(module).update(
        requests=SimpleNamespace(get=lambda *_, **__: SimpleNamespace(raw=photo)),
        CLIPProcessor=SimpleNamespace(from_pretrained=lambda _: process),
    )
    context.caveats.add("data")


def stand_in_for_clip_tokenizer(module: ModuleType, context: Context) -> None:
    """torch_multimodal_clip downloads a vocabulary, and pads every text to the same length."""
    if context.request.download:
        return

    def tokenize(texts: list[str]) -> torch.Tensor:
        tokens = torch.zeros(len(texts), _CLIP_CONTEXT, dtype=torch.int64)
        tokens[:, :3] = torch.tensor([49406, 1000, 49407])  # the start, one word and the end
        return tokens

    vars(module).update(CLIPTextTransform=lambda: tokenize)
    context.caveats.add("data")


def become_one_rank(module: ModuleType, context: Context) -> None:
    """The simple_gpt models expect a launcher to start a group, with a process for each GPU."""
    join_fake_group(RANKS)
    model_class = module.Model
    model_class._rank, model_class._world_size = 0, RANKS
    with_all_gpus = mock.patch.object(torch.cuda, "device_count", lambda: RANKS)
    model_class.validate_environment = with_all_gpus(model_class.validate_environment)
    context.caveats.add("group")


def become_one_dtensor_rank(module: ModuleType, context: Context) -> None:
    """simple_gpt also passes `tp_mesh_dim`, which torch has dropped. Its mesh has only one."""
    become_one_rank(module, context)
    parallelize = module.parallelize_module

    def parallelize_module(*, tp_mesh_dim: int = 0, **arguments: Any) -> Any:
        return parallelize(**arguments)

    vars(module).update(parallelize_module=parallelize_module)


def use_old_backward_hooks(_module: ModuleType, _context: Context) -> None:
    """As opacus did before 1.5.4. The full hooks that it uses now refuse an in-place ReLU."""
    module_class: Any = torch.nn.Module
    module_class.register_full_backward_hook = module_class.register_backward_hook


def stand_in_for_librosa(_context: Context) -> None:
    """tacotron2 prepares its clips with calls that librosa dropped in 0.10.

    It needs only a window and a filter bank, and importing librosa can compile for a minute.
    """
    from transformers.audio_utils import mel_filter_bank

    def mel(rate: int, fft_size: int, mels: int, lowest: float, highest: float) -> np.ndarray:
        bins = fft_size // 2 + 1
        return mel_filter_bank(bins, mels, lowest, highest, rate, "slaney", "slaney").T

    def pad_center(window: np.ndarray, size: int) -> np.ndarray:
        before = (size - len(window)) // 2
        return np.pad(window, (before, size - len(window) - before))

    filters = SimpleNamespace(mel=mel)
    util = SimpleNamespace(pad_center=pad_center, tiny=lambda values: np.finfo(values.dtype).tiny)
    modules: dict[str, Any] = {
        "librosa": SimpleNamespace(filters=filters, util=util),
        "librosa.filters": filters,
        "librosa.util": util,
    }
    sys.modules.update(modules)


def end_search_with_the_transcript(model: Any, context: Context) -> None:
    """Untrained, speech_transformer never predicts the end, and searches on for 100 steps."""
    if context.request.mode == "eval" and "sizes" in context.caveats:
        model.evalcfg.decode_max_len = AISHELL_LONGEST_TEXT + 1
        context.caveats.add("shortened")


def adapt_effdet(module: ModuleType, _context: Context) -> None:
    """What torchbench's installer patches into effdet: another data layout, and float labels."""
    from effdet import loss
    from effdet.data import dataset_factory

    def create_dataset(name: str, root: str, custom_dataset_cfg: Any) -> Any:
        with mock.patch.object(dataset_factory, "Coco2017Cfg", lambda: custom_dataset_cfg):
            return dataset_factory.create_dataset(name, root)

    one_hot = loss.one_hot
    loss.one_hot = lambda labels, classes: one_hot(labels.long(), classes)
    module.loader.create_dataset = create_dataset
