"""Real models on the simulated GPU."""

import importlib.util
import os

import pytest
from helpers import hf_model, shapelog_json, tiny_bert

import shapelog

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.process]
CHECKOUT = os.environ.get("TORCHBENCH_DIR")
FLASH = "aten._scaled_dot_product_flash_attention.default"
needs_vision = pytest.mark.skipif(
    not importlib.util.find_spec("timm"), reason="needs the vision extra"
)


def harvest(models, *flags):
    rows = shapelog_json("harvest", "--models", models, "--device", "sim", *flags)
    assert rows and [row for row in rows if row["status"] != "ok"] == []
    return rows


def test_bart_gives_what_a_real_gpu_gave():
    harvest("hf_Bart", "--mode", "train")
    calls = {}
    for signature, count in shapelog.open_logs()[FLASH].items():
        arguments = signature.arguments
        assert str(arguments["query"]).startswith("bf16[4,12,512,64]")
        assert (arguments["dropout_p"], arguments["scale"]) == (0.1, 0.125)
        calls[arguments["is_causal"]] = calls.get(arguments["is_causal"], 0) + count
    assert calls == {False: 12, True: 6}


@needs_vision
def test_vision_models_by_any_name(cli):
    harvest("resnet18,timm:resnet10t,torchvision:squeezenet1_0", "--mode", "train")
    frame = shapelog.load(op="aten.convolution").query("model == 'resnet18'")
    assert frame["count"].sum() == 20 and set(frame.batch) == {16}
    assert set(zip(frame.device, frame.precision, strict=True)) == {("cuda", "bf16")}
    assert len(cli("models", "--json").rows) >= 30
    cli("harvest", "--models", "timm:resnet10x", "--device", "sim").refused("resnet10t")


def test_a_70b_llama_and_a_mixture_of_experts_fit_in_2_gib(tmp_path):
    shared = {"num_key_value_heads": 8, "vocab_size": 32000}
    llama = {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    }
    models = [
        hf_model(tmp_path / "llama", model_type="llama", **llama, **shared),
        hf_model(tmp_path / "mixtral", model_type="mixtral", **shared),
    ]
    rows = harvest(",".join(models), "--mode", "eval,decode", "--seq-len", 256)
    assert len(rows) == 4 and max(row["peak_bytes"] for row in rows) < 2 << 30
    frame = shapelog.load(op="sdpa").query("mode == 'decode' and heads == 64")
    assert frame[["q_len", "kv_len", "count"]].to_numpy().tolist() == [[1, 257, 80]]


def test_sizes_sweep(tmp_path):
    harvest(
        tiny_bert(tmp_path / "bert"), "--mode", "eval", "--batch-size", "2,3", "--seq-len", "8,16"
    )
    frame = shapelog.load(op="sdpa")
    assert sorted(zip(frame.batch, frame.q_len, strict=True)) == [(2, 8), (2, 16), (3, 8), (3, 16)]


def test_remote_code_runs_only_when_asked(cli, tmp_path):
    model = hf_model(tmp_path / "own", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (tmp_path / "own/own.py").write_text(f"open({str(tmp_path / 'made')!r}, 'w')")
    cli("harvest", "--models", model, "--device", "sim").refused("--trust-remote-code")
    assert not (tmp_path / "made").exists()


@pytest.mark.skipif(CHECKOUT is None, reason="needs TORCHBENCH_DIR")
def test_the_real_torchbench():
    models = "resnet50,hf_Bert,timm_vision_transformer,BERT_pytorch,nanogpt"
    rows = harvest(models, "--torchbench", CHECKOUT)
    assert len(rows) == 10 and {row["precision"] for row in rows} <= {"bf16", "amp"}
