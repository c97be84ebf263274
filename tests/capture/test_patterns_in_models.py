"""The patterns of whole models on the simulator, against arithmetic from their published sizes."""

from collections import Counter

import pytest
from helpers import shapelog_json

import shapelog
from shapelog.collect.suites.llm import adapt

pytestmark = [
    pytest.mark.process,
    pytest.mark.simulated_gpu,
    pytest.mark.skipif(not adapt.has_transformers_5(), reason="needs transformers 5"),
]

# Each model's layers, and the RMSNorm modules in one. Another follows the last layer.
NORMS = {
    "llama3_8b": (32, 2),
    "llama3_70b": (80, 2),
    "qwen3_8b": (36, 4),
    "qwen3_30b_a3b": (48, 4),
    "mixtral_8x7b": (32, 2),
    "deepseek_v3": (61, 4),
    "gemma3_27b": (62, 6),
    "gpt_oss_20b": (24, 2),
}


def harvest(*flags):
    statuses = shapelog_json("harvest", "--device", "sim:h100", "--logs", "logs", *flags)
    assert {status["status"] for status in statuses} == {"ok"}


def calls_by_model(op):
    return shapelog.load("logs", op).groupby("model")["count"].sum().to_dict()


def test_llama_in_train_has_the_patterns_of_its_config(cli):
    harvest("--models", "llama3_8b", "--suite", "llm", "--mode", "train", "--seq-len", 512)
    tokens, layers, hidden, mlp, vocabulary = 512, 32, 4096, 14336, 128256
    expected = {
        ("fused.rms_norm", tokens, hidden): 2 * layers + 1,
        ("fused.rope", tokens * 32, 128): layers,
        ("fused.rope", tokens * 8, 128): layers,
        ("fused.glu", tokens, mlp): layers,
        ("fused.cross_entropy", tokens, vocabulary): 1,
        ("fused.linear_cross_entropy", tokens, hidden): 1,
    }
    for phase in ("forward", "backward"):
        found = Counter()
        for row in cli("show", "fused", "--logs", "logs", "--phase", phase, "--json").rows:
            found[row["op"], row["m"], row["n"]] += row["count"]
        assert found == expected


def test_every_llms_norms_and_rotations_are_found():
    harvest("--suite", "llm", "--models", ",".join(NORMS), "--mode", "prefill", "--seq-len", 16)
    assert calls_by_model("fused.rms_norm") == {m: n * each + 1 for m, (n, each) in NORMS.items()}
    assert calls_by_model("fused.rope") == {m: 2 * layers for m, (layers, _) in NORMS.items()}


def test_t5s_norms_are_found():
    harvest("--suite", "builtin", "--models", "hf_T5", "--mode", "eval")
    encoder, decoder = 6 * 2 + 1, 6 * 3 + 1
    assert calls_by_model("fused.rms_norm") == {"hf_T5": encoder + decoder}
