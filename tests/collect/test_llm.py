"""The LLM suite. Expected shapes are worked out here from the models' published sizes."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import hf_model, only, recorded, shapelog_json, tiny_bert

from shapelog._util.errors import ShapeLogError
from shapelog.collect.suites import Request, find_suite
from shapelog.collect.suites.llm import attention, build, experts, steps, versions
from shapelog.core.ops import named_sizes
from shapelog.core.run import Run
from shapelog.query.matching import match_models
from shapelog.store.status import RunStatus, merged_status_file, write_statuses

pytestmark = pytest.mark.skipif(not versions.has_transformers_5(), reason="needs transformers 5")


def simulated(test):
    return pytest.mark.process(pytest.mark.simulated_gpu(test))


# Llama-3-8B and Mixtral-8x7B share these sizes.
LAYERS, HIDDEN, MLP, HEADS, KV_HEADS, HEAD_DIM = 32, 4096, 14336, 32, 8, 128
VOCABULARY = {"llama3_8b": 128256, "mixtral_8x7b": 32000}
EXPERTS, TOP_K = 8, 2
BATCH, LENGTH = 64, 2048

SMALL = {
    "vocab_size": 1001,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
SMALL_MODELS = {
    "windowed": SMALL | {"model_type": "gemma3_text", "head_dim": 64, "sliding_window": 16},
    "sinks": SMALL
    | {"model_type": "gpt_oss", "head_dim": 64, "num_local_experts": 8, "intermediate_size": 96},
    "latent": SMALL
    | {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 8,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 128,
        "n_routed_experts": 16,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    },
}


def harvest(folder, *flags):
    """The statuses, and the rows of every run."""
    logs = folder / "logs"
    statuses = shapelog_json("harvest", "--device", "sim:h100", "--logs", logs, *flags, cwd=folder)
    assert [status for status in statuses if status["status"] != "ok"] == []
    return pd.DataFrame(statuses), pd.read_parquet(logs)


def counts(rows, *columns):
    found = Counter()
    for *sizes, count in rows[[*columns, "count"]].itertuples(index=False):
        found[tuple(None if pd.isna(size) else size for size in sizes)] += count
    return found


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    sizes = "--batch-size", BATCH, "--seq-len", LENGTH, "--tp", "1,8"
    models = "--suite", "llm", "--models", ",".join(VOCABULARY)
    return harvest(tmp_path_factory.mktemp("llm"), *models, "--mode", "prefill,decode", *sizes)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    for name, config in SMALL_MODELS.items():
        hf_model(folder / name, **config)
    models = "--models", ",".join(f"hf:{name}" for name in SMALL_MODELS)
    sizes = "--batch-size", 3, "--seq-len", 40, "--tp", 4
    return harvest(folder, *models, "--mode", "train,prefill,decode", "--dtype", "fp8", *sizes)


@simulated
@pytest.mark.parametrize("tp", [1, 8])
@pytest.mark.parametrize("mode", ["prefill", "decode"])
@pytest.mark.parametrize("model", VOCABULARY)
def test_shapes_follow_from_the_config(full_size, model, mode, tp):
    rows = full_size[1].query("model == @model and mode == @mode and tp == @tp")
    q_len, kv_len = (LENGTH, LENGTH) if mode == "prefill" else (1, LENGTH + 1)
    tokens = BATCH * q_len
    layer = [
        (tokens, HEADS * HEAD_DIM // tp, HIDDEN, None),
        *2 * [(tokens, KV_HEADS * HEAD_DIM // tp, HIDDEN, None)],
        (tokens, HIDDEN, HEADS * HEAD_DIM // tp, None),
    ]
    if model == "llama3_8b":
        layer += [*2 * [(tokens, MLP // tp, HIDDEN, None)], (tokens, HIDDEN, MLP // tp, None)]
    else:
        layer += [
            (tokens, EXPERTS, HIDDEN, None),
            (tokens * TOP_K, 2 * MLP // tp, HIDDEN, EXPERTS),
            (tokens * TOP_K, HIDDEN, MLP // tp, EXPERTS),
        ]
    head = (BATCH, VOCABULARY[model] // tp, HIDDEN, None)
    products = rows.query("family == 'gemm' and k > 1")  # rotary angles are an outer product
    assert counts(products, "m", "n", "k", "groups") == Counter([*layer * LAYERS, head])

    names = "batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "head_dim_v"
    sizes = BATCH, HEADS // tp, KV_HEADS // tp, q_len, kv_len, HEAD_DIM, HEAD_DIM
    assert counts(rows.query("family == 'sdpa'"), *names) == {sizes: LAYERS}

    collectives = counts(rows[rows.op.str.contains("c10d.*all_")], "op")
    sums = ("_c10d_functional.all_reduce.default",)  # two in a layer, and the embedding's
    gather = ("_c10d_functional.all_gather_into_tensor.default",)
    assert collectives == ({sums: 2 * LAYERS + 1, gather: 1} if tp > 1 else {})


@simulated
def test_the_peak_of_a_decode_step_is_its_weights_and_cache(full_size):
    statuses = full_size[0]
    assert statuses.peak_bytes.max() < 2 << 30
    layer = 2 * HIDDEN * (HEADS + KV_HEADS) * HEAD_DIM + 3 * HIDDEN * MLP
    weights = LAYERS * layer + 2 * VOCABULARY["llama3_8b"] * HIDDEN
    cache = 2 * LAYERS * BATCH * LENGTH * KV_HEADS * HEAD_DIM
    runs = statuses.query("model == 'llama3_8b' and mode == 'decode'")
    assert dict(zip(runs.tp, runs.gpu_peak_bytes, strict=True)) == {
        tp: pytest.approx(2 * (weights + cache) / tp, rel=0.05) for tp in (1, 8)
    }


@simulated
def test_the_peak_of_a_train_step_is_what_torchs_tracker_finds(tmp_path):
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    # Large enough that cuBLAS's workspace, which only the GPU has, is about 1% of the peak.
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    config = {"model_type": "llama", "num_hidden_layers": 2, "vocab_size": 8192, **sizes}
    flags = "--mode", "train", "--batch-size", 32, "--seq-len", 256
    statuses, _ = harvest(tmp_path, "--models", hf_model(tmp_path / "llama", **config), *flags)

    with FakeTensorMode():
        config = transformers.AutoConfig.for_model(**config, use_cache=False)
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        optimizer, ids = torch.optim.Adam(network.parameters()), torch.randint(8192, (32, 256))
        tracker = MemTracker()
        tracker.track_external(network, optimizer)
        with tracker:
            for _ in range(2):  # the first step makes the optimizer's state
                network(ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                tracker.reset_mod_stats()
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    assert statuses.gpu_peak_bytes[0] == pytest.approx(peak, rel=0.05)


@simulated
@pytest.mark.parametrize(("mode", "q_len", "kv_len"), [("prefill", 40, 40), ("decode", 1, 16)])
def test_a_window_and_a_replicated_kv_head_are_stated(small, mode, q_len, kv_len):
    rows = small[1].query("model == 'hf:windowed' and mode == @mode and family == 'sdpa'")
    sizes = counts(rows, "heads", "kv_heads", "q_len", "kv_len", "window")
    assert sizes == {(2, 1, q_len, kv_len, 16): 2}


@simulated
def test_decoding_attends_to_the_latent_itself(small):
    rows = small[1].query("model == 'hf:latent' and mode == 'decode' and family == 'sdpa'")
    assert counts(rows, "heads", "kv_heads", "q_len", "head_dim") == {(2, 1, 1, 512 + 64): 2}


@simulated
def test_fp8_takes_the_blocks_products_and_leaves_the_head(small):
    rows = small[1].query(
        "model == 'hf:windowed' and mode == 'train' and family == 'gemm' and k > 1"
    )
    assert counts(rows, "op", "phase") == {
        ("aten._scaled_mm.default", "forward"): 2 * 7,
        ("aten._scaled_mm.default", "backward"): 2 * 7 * 2,
        ("aten.mm.default", "forward"): 1,
        ("aten.mm.default", "backward"): 2,
    }
    rows = small[1].query("model == 'hf:latent' and mode == 'decode' and groups == 16")
    scaled = "aten._scaled_grouped_mm.default"
    assert counts(rows, "op", "m", "n", "k") == {(scaled, 24, 64, 256): 1, (scaled, 24, 256, 32): 1}
    assert set(small[0].precision) == {"fp8"}


@simulated
def test_what_differs_from_a_serving_engine_is_said(small):
    runs = small[0].query("mode == 'decode'").set_index("model")
    assert runs.caveats.to_dict() == {
        "hf:windowed": ["group"],
        "hf:sinks": ["group", "routing"],
        "hf:latent": ["group", "quantization", "routing"],
    }
    assert "was not followed" in runs.notes["hf:latent"][0]


@pytest.mark.parametrize(
    ("model", "billions"),
    [
        ("llama3_8b", 8.03),
        ("llama3_70b", 70.6),
        ("qwen3_8b", 8.2),
        ("qwen3_30b_a3b", 30.5),
        ("mixtral_8x7b", 46.7),
        ("deepseek_v3", 671),
        ("gemma3_27b", 27.0),
        ("gpt_oss_20b", 20.9),
        ("qwen3_vl_8b", 8.77),
    ],
)
def test_each_config_gives_the_models_size(model, billions):
    config = build.load_config(Request(model=model, mode="prefill"))
    network = build.blank_network(config, torch.bfloat16, "meta")
    assert network.num_parameters() / 1e9 == pytest.approx(billions, rel=0.003)


def small_network(name):
    config = transformers.AutoConfig.for_model(**SMALL_MODELS[name])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def test_the_window_of_a_mask_is_a_named_size():
    x, mask = torch.randn(1, 2, 32, 8), torch.ones(32, 32, dtype=torch.bool).tril().triu(-4)
    logs = recorded(torch.nn.functional.scaled_dot_product_attention, x, x, x, mask)
    call = only(logs, "aten._scaled_dot_product_flash_attention_for_cpu.default")
    assert named_sizes(call)["window"] == 5


@pytest.mark.parametrize("kind", [steps.Decoder, steps.UniformDecoder])
@pytest.mark.parametrize("name", SMALL_MODELS)
def test_a_cache_made_directly_gives_the_calls_of_real_generation(name, kind):
    network, ids = small_network(name), torch.randint(1001, (2, 40))
    experts.use_grouped_products(network)
    attention.use_fused_kernels(network, "decode")
    experts.draw_ahead(network, tokens=len(ids))
    decoder = kind(network, {"input_ids": ids})
    decoder.fill_cache()
    direct = recorded(decoder)

    earlier = steps.Prefiller(network, {"input_ids": ids})()
    [name] = decoder.state.keys() - {"input_ids"}
    decoder.state[name] = earlier[name]
    assert recorded(decoder) == direct


def test_routing_is_uneven_and_repeats_no_expert_for_a_token():
    chosen = experts.draw_routing(4096, 8, 128)
    assert all(len(set(row)) == 8 for row in chosen)
    load = np.bincount(chosen.ravel(), minlength=128)
    assert 2 < load.max() / load.mean() < 4 and 0 < load.min() / load.mean() < 0.5


@pytest.mark.parametrize("tp", [3, 64])
def test_a_size_that_cannot_be_split_is_refused_with_those_that_can(tp):
    with pytest.raises(ShapeLogError, match=r"32 attention heads.*1, 2, 4, 8, 16, 32$"):
        find_suite("llm").check(Request(model="llama3_8b", mode="decode", tp=tp))


def test_a_model_without_a_plan_is_refused(tmp_path):
    with pytest.raises(ShapeLogError, match="no tensor-parallel plan"):
        find_suite("builtin").check(Request(model=tiny_bert(tmp_path / "bert"), mode="eval", tp=2))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--models", "resnet18", "--tp", "2"], ["--tp", "resnet18"]),
        (["--models", "resnet18", "--dtype", "fp8"], ["fp8", "resnet18"]),
        (["--suite", "llm", "--tp", "0"], ["--tp"]),
        (["--suite", "llm", "--dtype", "fp8", "--device", "cpu"], ["sim:h100"]),
        pytest.param(
            ["--suite", "llm", "--dtype", "fp8", "--device", "sim:a100"],
            ["A100", "sim:h100"],
            marks=pytest.mark.simulated_gpu,
        ),
        ([], ["--models"]),
    ],
)
def test_bad_flags(cli, flags, words):
    cli("harvest", *flags).refused(*words)


def test_tp_is_in_a_runs_name_only_when_given():
    fields = {"suite": "s", "model": "m", "device": "cpu", "execution": "real", "seq_len": 8}
    assert [Run(**fields, tp=tp).name for tp in (None, 1)] == ["s/m/cpu/s8", "s/m/cpu/s8/tp1"]


def test_models_go_by_short_names_unless_a_full_name_matches():
    known = ["hf:./x/llama-70b/", "hf:meta-llama/Llama-3-8B", "resnet50", "timm:resnet50"]
    assert match_models(["llama-70b", "resnet50"], known) == [known[0], known[2]]
    assert match_models(["Llama-3-*"], known) == [known[1]]
    with pytest.raises(ShapeLogError, match="unknown model"):
        match_models(["llama"], known)


@pytest.mark.parametrize(
    ("flags", "runs"),
    [
        (["--tp", "1"], "ab"),
        (["--tp", "8", "--seq-len", "512,4096"], "c"),
        (["--batch-size", "64"], "bc"),
        (["--gpu", "*h100*"], "bc"),
        (["--gpu", "none", "--models", "llama"], "a"),
        (["--batch-size", "5"], ""),
    ],
)
def test_status_filters(cli, tmp_path, flags, runs):
    shared = {"model": "hf:x/llama", "mode": "decode", "status": "ok", "suite": "builtin"}
    h100 = {"gpu": "NVIDIA H100 80GB HBM3", "batch_size": 64, "execution": "simulated"}
    statuses = [
        RunStatus(**shared, run="a", execution="real", batch_size=1, seq_len=512),
        RunStatus(**shared, **h100, run="b", seq_len=512, tp=1),
        RunStatus(**shared, **h100, run="c", seq_len=4096, tp=8),
    ]
    write_statuses(merged_status_file(tmp_path), statuses)
    found = cli("status", "--logs", tmp_path, "--json", *flags)
    assert "".join(row["run"] for row in found.rows) == runs
    assert cli("status", "--logs", tmp_path, *flags).status == 0
    last_row = cli("status", "--logs", tmp_path).out.splitlines()[3]
    assert last_row.split()[3:7] == ["64", "4096", "8", "H100"]
