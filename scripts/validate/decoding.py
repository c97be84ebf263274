"""Compares compiled decoding of Llama 2 with gpt-fast's published rates, which are in no fit.

    python -m scripts.validate.decoding GPU_TIMES

Exits with 1 if the median error is over 15%.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import pandas as pd

from scripts.common import shapelog

_LLAMA2 = {"model_type": "llama", "vocab_size": 32000, "max_position_embeddings": 4096}
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
_MODELS = {
    "Llama-2-7B": dict(zip(_SIZES, (32, 4096, 11008, 32), strict=True)),
    "Llama-2-70B": dict(zip(_SIZES, (80, 8192, 28672, 64), strict=True), num_key_value_heads=8),
}
# gpt-fast quantizes every linear layer, the head included.
_WEIGHTS = {
    "int8_weight_only": {"num_bits": 8},
    "int4_g32": {"num_bits": 4, "group_size": 32, "symmetric": False},
}
_TARGET = 0.15


def _config(model: str, quant: str) -> dict:
    config = _LLAMA2 | _MODELS[model]
    if quant in _WEIGHTS:
        groups = {"all": {"weights": _WEIGHTS[quant]}}
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "config_groups": groups,
        }
    return config


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path, help="Read the measurements in this folder.")
    rows, errors = pd.read_csv(parser.parse_args().folder / "steps/decode.csv"), []
    for row in rows.itertuples():
        length = row.prompt_len + row.new_tokens // 2  # that of the middle token's cache
        flags = "--mode", "decode", "--seq-len", length, "--tp", row.tp, "--compile"
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            Path("config.json").write_text(json.dumps(_config(row.model, row.quant)))
            [run] = shapelog("harvest", "--models", "hf:.", "--device", "sim:a100", *flags)
            if run["status"] != "ok":
                sys.exit(run["output"])
            rate = 1e6 / shapelog("estimate")[0]["wall_us"]
        errors.append(rate / row.tokens_per_s - 1)
        figures = f"{rate:6.1f} for {row.tokens_per_s:6.1f} tokens/s, {errors[-1]:+.0%}"
        print(f"{row.model:12} {row.quant:17} TP {row.tp}: {figures}", flush=True)
    median = pd.Series(errors).abs().median()
    print(f"median error: {median:.1%}")
    return int(median > _TARGET)


if __name__ == "__main__":
    sys.exit(main())
