"""Configs of the Hugging Face models that torchbench names, so that none need be downloaded.

Each row holds the fields that decide shapes, where they differ from the defaults of its
`model_type`. docs/torchbench.md names the source of each.
"""

from typing import Any


def _t5(width: int, feed_forward: int, heads: int, layers: int) -> dict[str, Any]:
    sizes = {"d_model": width, "d_ff": feed_forward, "num_heads": heads, "num_layers": layers}
    return {"model_type": "t5", "decoder_start_token_id": 0, **sizes}


def _both_stacks(**fields: int) -> dict[str, int]:
    return {f"{stack}_{k}": v for stack in ("encoder", "decoder") for k, v in fields.items()}


_ROBERTA = {"type_vocab_size": 1, "layer_norm_eps": 1e-5, "pad_token_id": 1}

HUB_CONFIGS: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "gpt2-large": {"model_type": "gpt2", "n_embd": 1280, "n_head": 20, "n_layer": 36},
    "t5-small": _t5(512, 2048, 8, 6),
    "t5-base": _t5(768, 3072, 12, 12),
    "t5-large": _t5(1024, 4096, 16, 24),
    "facebook/bart-base": {
        "model_type": "bart",
        "d_model": 768,
        "attention_dropout": 0.1,
        "activation_dropout": 0.1,
        **_both_stacks(layers=6, attention_heads=12, ffn_dim=3072),
    },
    "albert-base-v2": {
        "model_type": "albert",
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
    },
    "distilbert-base-uncased": {"model_type": "distilbert"},
    "xlm-roberta-base": {
        "model_type": "xlm-roberta",
        "vocab_size": 250002,
        "max_position_embeddings": 514,
        **_ROBERTA,
    },
    "allenai/longformer-base-4096": {
        "model_type": "longformer",
        "vocab_size": 50265,
        "max_position_embeddings": 4098,
        "attention_window": [512] * 12,
        **_ROBERTA,
    },
    "distil-whisper/distil-medium.en": {
        "model_type": "whisper",
        "d_model": 1024,
        **_both_stacks(layers=24, attention_heads=16, ffn_dim=4096),
        "decoder_layers": 2,
    },
    "openai/clip-vit-base-patch32": {"model_type": "clip"},
    # transformers' own classes read none of the sizes in these two, and build their defaults.
    "liuhaotian/llava-v1.5-13b": {"model_type": "llava", "vocab_size": 32000},
    "vikhyatk/moondream1": {"model_type": "phi"},
}

# The parts of stabilityai/stable-diffusion-2, where they differ from their classes' defaults.
STABLE_DIFFUSION_2: dict[str, dict[str, Any]] = {
    "text_encoder": {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_attention_heads": 16,
        "num_hidden_layers": 23,
        "hidden_act": "gelu",
    },
    "unet": {
        "sample_size": 96,
        "attention_head_dim": (5, 10, 20, 20),  # despite its name, the number of heads
        "cross_attention_dim": 1024,
        "use_linear_projection": True,
    },
    "vae": {
        "sample_size": 768,
        "block_out_channels": (128, 256, 512, 512),
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "layers_per_block": 2,
    },
    "scheduler": {
        "beta_schedule": "scaled_linear",
        "beta_start": 0.00085,
        "beta_end": 0.012,
        "prediction_type": "v_prediction",
        "steps_offset": 1,
    },
}
