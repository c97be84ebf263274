"""The built-in models: torchbench's names, batch sizes, input sizes and optimizers."""

from dataclasses import dataclass
from typing import Any

from shapelog.collect.suites.hub_configs import HUB_CONFIGS


@dataclass(frozen=True)
class Model:
    """One row of the built-in suite."""

    library: str
    source: str  # the library's name for it; for transformers, the model's class
    batch_sizes: tuple[int | None, int]  # in train and eval; None where it does not train
    seq_lens: tuple[int, int] | None = None
    config: dict[str, Any] | None = None
    optimizer: str = "adam"


def _vision(name: str, train: int, evaluate: int) -> Model:
    return Model("torchvision", name, (train, evaluate))


def _timm(name: str, train: int, evaluate: int) -> Model:
    return Model("timm", name, (train, evaluate))


def _text(
    head: str, config: str | dict, train: int, seq_lens: tuple[int, int], optimizer: str = "adam"
) -> Model:
    fields = HUB_CONFIGS[config] if isinstance(config, str) else config
    return Model("transformers", f"AutoModelFor{head}", (train, 1), seq_lens, fields, optimizer)


def _audio(config: dict[str, Any], evaluate: int) -> Model:
    return Model("transformers", "AutoModelForAudioClassification", (None, evaluate), None, config)


_BERT_LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}

MODELS = {
    "alexnet": _vision("alexnet", 128, 128),
    "densenet121": _vision("densenet121", 256, 64),
    "mnasnet1_0": _vision("mnasnet1_0", 32, 32),
    "mobilenet_v2": _vision("mobilenet_v2", 96, 16),
    "mobilenet_v3_large": _vision("mobilenet_v3_large", 32, 32),
    "resnet18": _vision("resnet18", 16, 8),
    "resnet50": _vision("resnet50", 32, 32),
    "resnet152": _vision("resnet152", 32, 32),
    "resnext50_32x4d": _vision("resnext50_32x4d", 8, 8),
    "shufflenet_v2_x1_0": _vision("shufflenet_v2_x1_0", 128, 64),
    "squeezenet1_1": _vision("squeezenet1_1", 32, 16),
    "vgg16": _vision("vgg16", 64, 4),
    "timm_efficientnet": _timm("efficientnet_b0", 32, 64),
    "timm_nfnet": _timm("dm_nfnet_f0", 128, 128),
    "timm_regnet": _timm("regnety_120", 32, 32),
    "timm_resnest": _timm("resnest14d", 32, 32),
    "timm_vision_transformer": _timm("vit_small_patch16_224", 32, 32),
    "timm_vision_transformer_large": _timm("vit_giant_patch14_224", 32, 32),
    "timm_vovnet": _timm("vovnet39a", 32, 32),
    "hf_Albert": _text("MaskedLM", "albert-base-v2", 8, (512, 512)),
    "hf_Bart": _text("Seq2SeqLM", "facebook/bart-base", 4, (512, 512)),
    "hf_Bert": _text("MaskedLM", {"model_type": "bert"}, 4, (512, 512)),
    "hf_Bert_large": _text("MaskedLM", {"model_type": "bert", **_BERT_LARGE}, 4, (512, 512)),
    "hf_DistilBert": _text("MaskedLM", "distilbert-base-uncased", 8, (512, 512)),
    "hf_GPT2": _text("CausalLM", "gpt2", 4, (512, 1024)),
    "hf_GPT2_large": _text("CausalLM", "gpt2-large", 4, (512, 1024)),
    "hf_Longformer": _text("MaskedLM", "allenai/longformer-base-4096", 2, (1024, 4096)),
    "hf_Roberta_base": _text("MaskedLM", "xlm-roberta-base", 4, (512, 512)),
    "hf_T5": _text("Seq2SeqLM", "t5-small", 8, (1024, 2048)),
    "hf_T5_base": _text("Seq2SeqLM", "t5-base", 8, (1024, 2048)),
    "hf_T5_large": _text("Seq2SeqLM", "t5-large", 2, (512, 512)),
    "hf_Whisper": _audio({"model_type": "whisper"}, 8),
    "llama_v2_7b_16h": _text(
        "CausalLM", {"model_type": "llama", "num_hidden_layers": 16}, 1, (128, 512), "sgd"
    ),
}
