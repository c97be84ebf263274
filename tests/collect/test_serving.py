"""Models as they are served: the same logits, a checkpoint's memory, images and denoisers."""

import copy
import json
import subprocess

import pandas as pd
import pytest
import torch
import transformers
from helpers import SHAPELOG, hf_model, recorded, shapelog_json

from shapelog._util.errors import ShapeLogError
from shapelog.collect.suites import Request
from shapelog.collect.suites.llm import attention, build, experts, norms, quantized, steps, versions
from shapelog.collect.suites.llm.configs import CONFIGS
from shapelog.collect.suites.llm.schemes import read_recipe

pytestmark = pytest.mark.skipif(not versions.has_transformers_5(), reason="needs transformers 5")

TINY = {
    "vocab_size": 101,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}
KINDS = {
    "llama": {},
    "gemma3_text": {"head_dim": 32, "sliding_window": 8},
    "gpt_oss": {"head_dim": 32, "num_local_experts": 4, "sliding_window": 8},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "kv_lora_rank": 32,
        "q_lora_rank": 48,
    },
    "llama4_text": {"head_dim": 32, "num_local_experts": 4, "intermediate_size_mlp": 64},
}


def tiny(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY | KINDS[kind])
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in network.parameters():
        weight.data += 0.05 * torch.randn_like(weight)  # so that no norm or sink is neutral
    return network


@pytest.mark.parametrize("length", [5, 20])
@pytest.mark.parametrize("kind", KINDS)
def test_served_code_gives_the_logits_of_transformers_own(kind, length):
    own, ids = tiny(kind), torch.randint(1, 101, (2, length + 2))
    with torch.no_grad():
        expected = own(ids).logits
    served = copy.deepcopy(own)
    experts.route_dense_experts(served)
    assert attention.use_fused_kernels(served, "decode") == set()
    norms.use_fused_norms(served)

    output = steps.Prefiller(served, {"input_ids": ids[:, :length]})()
    name, cache = steps.cache_of(output)
    logits = [output.logits[:, -1]]
    for token in ids[:, length:].split(1, dim=1):  # the second one finds no room in the cache
        with torch.no_grad(), steps.written_in_place():
            logits.append(served(token, **{name: cache}).logits[:, -1])
    torch.testing.assert_close(torch.stack(logits, 1), expected[:, -3:], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_decode_step_neither_copies_its_cache_nor_writes_scores_out(kind):
    network = tiny(kind)
    experts.route_dense_experts(network)
    attention.use_fused_kernels(network, "decode")
    decoder = steps.Decoder(network, {"input_ids": torch.randint(1, 101, (2, 500))})
    decoder.fill_cache()
    logs = recorded(decoder)
    joined = [call.output_tensors[0].shape for call in logs.get("aten.cat.default", ())]
    assert not [shape for shape in joined if 501 in shape]
    assert ("aten._grouped_mm.default" in logs) == (kind in ("gpt_oss", "llama4_text"))


def blocks(hidden, inner, keys):
    """The [outputs, inputs] of the seven linear layers of a Llama's block."""
    return [(hidden, hidden)] * 2 + [(keys, hidden)] * 2 + [(inner, hidden)] * 2 + [(hidden, inner)]


# Each gives the bytes of the tensors that its format saves for a weight of [n, k].
FORMATS = {
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 32},
        lambda n, k: k // 8 * n * 4 + k // 32 * (n // 8) * 4 + k // 32 * n * 2 + k * 4,
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 128},
        lambda n, k: k * (n // 8) * 4 + k // 128 * (n // 8) * 4 + k // 128 * n * 2,
    ),
    "nf4": (
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True},
        lambda n, k: n * k // 2 + n * k // 64 + n * k // 64 // 256 * 4,
    ),
    "int8": ({"load_in_8bit": True}, lambda n, k: n * k + n * 4),
    "fp8 by block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        lambda n, k: n * k + (n // 128) * (k // 128) * 4,
    ),
    "w4a16": (
        {
            "quant_method": "compressed-tensors",
            "ignore": ["lm_head"],
            "config_groups": {
                "0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}
            },
        },
        lambda n, k: n * (k // 8) * 4 + n * (k // 128) * 2,
    ),
    "nvfp4": (
        {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]},
        lambda n, k: n * k // 2 + n * k // 16,
    ),
}


def weights_bytes(fields, settings):
    fields = {name: value for name, value in fields.items() if name != "quantization_config"}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(fields))
    network = build.blank_network(config, torch.bfloat16, "meta")
    quantized.quantize(network, read_recipe(settings, "it"), torch.device("meta"))
    return sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers()))


@pytest.mark.parametrize("name", FORMATS)
def test_weights_take_the_bytes_of_their_checkpoints_tensors(name):
    settings, layer_bytes = FORMATS[name]
    unquantized = 2 * (2 * 128256 + 65) * 4096
    expected = 32 * sum(layer_bytes(*sizes) for sizes in blocks(4096, 14336, 1024)) + unquantized
    assert weights_bytes(CONFIGS["llama3_8b"], settings) == pytest.approx(expected, rel=1e-4)


def test_gpt_oss_takes_its_published_size():
    published = 13_761_264_768  # `total_size` in openai/gpt-oss-20b's index of safetensors
    found = weights_bytes(CONFIGS["gpt_oss_20b"], {"quant_method": "mxfp4"})
    assert found == pytest.approx(published, rel=1e-3)


@pytest.mark.parametrize(
    ("pattern", "skipped", "kept"),
    [
        ("visual", "model.visual.blocks.0.attn.qkv", "model.language_model.layers.0.mlp.up_proj"),
        ("model.layers.1", "model.layers.1.mlp.up_proj", "model.layers.10.mlp.up_proj"),
        ("model.layers.*.self_attn", "model.layers.3.self_attn.q_proj", "model.layers.3.mlp.up"),
        ("re:.*mlp.gate$", "model.layers.0.mlp.gate", "model.layers.0.mlp.gate_proj"),
        ("language_model.model.layers.0*", "model.language_model.layers.0.q", "model.layers.2.q"),
    ],
)
def test_layers_are_left_out_by_their_checkpoints_names(pattern, skipped, kept):
    recipe = read_recipe({"quant_method": "fp8", "modules_to_not_convert": [pattern]}, "it")
    assert recipe.scheme_of(skipped) is None and recipe.scheme_of(kept).name == "fp8"


@pytest.mark.parametrize(
    "settings", [{"quant_method": "aqlm"}, {"quant_method": "gptq", "bits": 3}]
)
def test_an_unknown_method_is_refused_by_name(settings):
    with pytest.raises(ShapeLogError, match=f"{settings['quant_method']}.*--unquantized"):
        read_recipe(settings, "it")


def harvest(folder, models, *flags, device="sim:h100"):
    flags = "--models", ",".join(models), "--device", device, "--logs", folder / "logs", *flags
    statuses = pd.DataFrame(shapelog_json("harvest", *flags, cwd=folder))
    assert list(statuses.fail_reason.dropna()) == []
    return statuses, pd.read_parquet(folder / "logs")


@pytest.mark.process
@pytest.mark.simulated_gpu
def test_each_format_runs_on_its_nearest_kernel_and_can_be_rebuilt(tmp_path):
    kernels = {
        "gptq": "_weight_int4pack_mm",
        "int8": "_int_mm",
        "fp8 by block": "_scaled_mm",
        "nvfp4": "_weight_int4pack_mm",
    }
    sizes = TINY | {"model_type": "mixtral", "num_key_value_heads": 4}
    models = {
        hf_model(tmp_path / name[:3], **sizes, quantization_config=FORMATS[name][0]): kernel
        for name, kernel in kernels.items()
    }
    _, rows = harvest(tmp_path, models, "--mode", "prefill", "--seq-len", 24)
    projections = rows.query("family == 'gemm' and module.str.contains('q_proj')")
    assert dict(zip(projections.model, projections.op.str.split(".").str[1], strict=True)) == models
    outcomes = shapelog_json("verify", "gemm", "--logs", tmp_path / "logs", cwd=tmp_path)
    assert {outcome["status"] for outcome in outcomes} <= {"ran", "shape-only"}


@pytest.mark.process
@pytest.mark.simulated_gpu
def test_a_vision_tower_runs_on_the_prompt_and_is_named_where_it_does_not(tmp_path):
    tower = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 56}
    tower |= {"model_type": "clip_vision_model", "patch_size": 14, "intermediate_size": 96}
    config = {"text_config": TINY, "vision_config": tower, "image_token_index": 100}
    model = hf_model(tmp_path / "sees", model_type="llava", **config)
    flags = "--mode", "train,prefill,decode", "--batch-size", 3, "--seq-len", 40
    statuses, rows = harvest(tmp_path, [model], *flags)
    patches = rows.query("family == 'conv' and phase == 'forward'")
    assert sorted(patches["mode"]) == ["prefill", "train"] and set(patches.batch) == {3}
    [note] = statuses.set_index("mode").notes["decode"]
    assert "never ran" in note and "vision_tower" in note and "projector" in note


@pytest.mark.process
@pytest.mark.simulated_gpu
def test_a_denoiser_harvests_from_its_config(tmp_path):
    pytest.importorskip("diffusers")
    configs = {
        "flux": {"_class_name": "FluxTransformer2DModel", "num_layers": 1, "num_single_layers": 1},
        "sd/unet": {"_class_name": "UNet2DConditionModel", "sample_size": 16},
    }
    for name, config in configs.items():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    _, rows = harvest(tmp_path, ["hf:flux", "hf:sd"], "--mode", "eval")
    keys = rows.query("family == 'sdpa'").groupby("model").kv_len.max()
    assert keys.to_dict() == {"hf:flux": 64 * 64 + 512, "hf:sd": 16 * 16}


@pytest.mark.process
@pytest.mark.simulated_gpu
def test_from_pretrained_needs_only_a_config(tmp_path):
    hf_model(tmp_path / "tied", model_type="llama", tie_word_embeddings=True, **TINY)
    (tmp_path / "load.py").write_text(
        "import torch, transformers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained('tied', dtype=torch.bfloat16)\n"
        "assert model.lm_head.weight is model.model.embed_tokens.weight\n"
        "model.cuda()(torch.zeros(1, 8, dtype=torch.int64, device='cuda'))\n"
    )
    command = *SHAPELOG, "record", "--device", "sim:h100", "--logs", "logs", "load.py"
    subprocess.run(command, cwd=tmp_path, check=True)
    [status] = shapelog_json("status", "--logs", "logs", cwd=tmp_path)
    assert (status["status"], status["precision"]) == ("ok", "bf16")
    assert "weights" in status["caveats"]


@pytest.mark.process
@pytest.mark.simulated_gpu
def test_compiled_layers_share_their_code_and_decode_from_a_graph(tmp_path):
    model = hf_model(tmp_path / "deep", **TINY | {"model_type": "llama", "num_hidden_layers": 10})
    statuses, rows = harvest(tmp_path, [model], "--mode", "decode", "--compile")
    kernels = rows.query("family == 'inductor'")
    assert statuses.recompiles[0] == 0 and kernels["count"].max() >= 10
    assert set(kernels.launch) == {"graph"}


def test_training_leaves_the_weights_unquantized():
    request = Request(model="qwen3_8b_awq", mode="train")
    config = build.load_config(request)
    assert build.adapt.recipe_of(config, request) is None
    assert build.adapt.recipe_of(config, Request(model="it", mode="decode")).method == "awq"
