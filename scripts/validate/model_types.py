"""Harvests every causal and image-to-text model type of the installed transformers, at small sizes.

    python -m scripts.validate.model_types FOLDER [--mode MODE] [--shard I/N] [TYPE ...]

Each default config keeps its own widths, and is cut to a few layers. A type is left out if
transformers cannot build its own default. Exits with 1 below 90%.
"""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from scripts.common import SHAPELOG
from shapelog._util.shards import take_shard

_LAYERS = 2
_DEPTHS = (
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "depth",
    "encoder_layers",
    "decoder_layers",
)
_TARGET = 0.9
_SIGLIP = {"vision_config": {"image_size": 896, "patch_size": 14}}
_IDEFICS = {"vision_config": {"image_size": 364, "patch_size": 14}}
_GLM = {"text_config": {"rope_parameters": {"partial_rotary_factor": 0.5}}}
# The sizes of checkpoints, for the types whose defaults contradict one another.
_MENDED = {
    **dict.fromkeys(("gemma3", "shieldgemma2"), _SIGLIP),
    **dict.fromkeys(("idefics3", "smolvlm"), _IDEFICS),
    **dict.fromkeys(("glm4v", "glm46v", "glmga"), _GLM),
    "t5gemma2": {"encoder": _SIGLIP},
    "aria": {"vision_config": {"image_size": 980, "patch_size": 14}},
    "qwen2_vl": {"vision_config": {"hidden_size": 8192}},
    "llama4": {"vision_config": {"intermediate_size": 3072, "vision_output_dim": 4096}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "xmod": {"default_language": "en_XX"},
}
_HYBRID_FIELDS = {
    "attn_layer_indices",
    "attn_layer_period",
    "block_types",
    "H_cycles",
    "num_blocks",
}


def _merged(fields: dict, changes: dict) -> dict:
    inner = {k: _merged(fields[k], v) for k, v in changes.items() if isinstance(v, dict)}
    return fields | changes | inner


def _cut(fields: dict) -> dict:
    """A model with lists of layers' settings keeps its depth, as its other fields refer to them."""
    fields = {k: _cut(v) if isinstance(v, dict) else v for k, v in fields.items()}
    depths = {name: fields[name] for name in _DEPTHS if isinstance(fields.get(name), int)}
    lists = [name for name, value in fields.items() if isinstance(value, list) and value]
    lists = [name for name in lists if "layer" in name or "index" in name]
    if _HYBRID_FIELDS & fields.keys() or any(
        len(set(map(str, fields[n]))) > 1 or len(fields[n]) not in depths.values() for n in lists
    ):
        return fields
    return fields | dict.fromkeys(depths, _LAYERS) | {n: fields[n][:_LAYERS] for n in lists}


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path, help="Keep the configs and logs in this folder.")
    parser.add_argument("types", nargs="*", help="Try only these model types.")
    parser.add_argument("--mode", default="eval", help="Harvest in this mode.")
    parser.add_argument("--shard", help="Try only this part of the types.")
    parser.add_argument("--jobs", help="Run this many workers at once.")
    arguments = parser.parse_args()
    classes = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    classes = classes | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    kinds = take_shard(arguments.types or sorted(classes), arguments.shard)
    models = []
    for kind in kinds:
        with contextlib.suppress(Exception):  # transformers has no default config for a few
            fields = transformers.AutoConfig.for_model(
                kind, architectures=[classes[kind]]
            ).to_dict()
            # Some defaults have a tower that does not fit their own language model.
            if "out_hidden_size" in (vision := fields.get("vision_config") or {}):
                vision["out_hidden_size"] = fields["text_config"]["hidden_size"]
            (folder := arguments.folder / kind).mkdir(parents=True, exist_ok=True)
            (folder / "config.json").write_text(
                json.dumps(_cut(_merged(fields, _MENDED.get(kind, {}))))
            )
            with torch.device("meta"):
                getattr(transformers, classes[kind])(
                    transformers.AutoConfig.from_pretrained(folder)
                )
            models.append(kind)
    print("left out, as transformers cannot build them:", *sorted(set(kinds) - set(models)))
    flags = "--device", "sim:h100", "--mode", arguments.mode, "--seq-len", "32", "--timeout", "90"
    flags += ("--jobs", arguments.jobs) if arguments.jobs else ()
    names = ",".join(f"hf:{kind}" for kind in models)
    command = [*SHAPELOG, "harvest", "--models", names, *flags, "--logs", "logs", "--json"]
    done = subprocess.run(command, cwd=arguments.folder, stdout=subprocess.PIPE, check=False)
    statuses = json.loads(done.stdout)
    for status in statuses:
        if status["status"] != "ok" or status["notes"]:
            print(status["model"], status["status"], status["fail_reason"] or "", *status["notes"])
    harvested = sum(status["status"] == "ok" for status in statuses)
    print(f"{harvested} of {len(statuses)} types with a config harvested")
    return int(harvested < _TARGET * len(statuses))


if __name__ == "__main__":
    sys.exit(main())
