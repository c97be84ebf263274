"""The real-GPU path."""

import subprocess
import sys

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, saved, tiny_bert

from shapelog import construct_input, open_logs

pytestmark = pytest.mark.cuda


@pytest.fixture
def log():
    a = torch.ones(1024, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    q = a.view(2, 8, 1024, 64)
    attend = F.scaled_dot_product_attention
    return saved(
        "log.parquet",
        lambda: ((a @ a).sum() + attend(q, q + 1, q + 2, dropout_p=0.1).sum()).backward(),
    )


def test_backward_calls_from_autograds_thread_are_recorded_and_rebuilt(log):
    assert set(pd.read_parquet(log).query("op == 'aten.mm.default'").phase) == {
        "forward",
        "backward",
    }
    assert torch.ops.aten.mm.default(
        **construct_input(open_logs(log), "aten.mm", "cuda")[0]
    ).is_cuda


def test_a_real_harvest_verifies(cli, tmp_path):
    found = cli("harvest", "--models", tiny_bert(tmp_path / "bert"), "--device", "cuda", "--json")
    assert {(row["status"], row["execution"]) for row in found.rows} == {("ok", "real")}
    assert {row["status"] for row in cli("verify", "--device", "cuda", "--json").rows} == {"ran"}


@pytest.mark.simulated_gpu
def test_the_simulator_agrees_with_this_gpu():
    script = ROOT / "scripts" / "compare_real_and_simulated.py"
    subprocess.run([sys.executable, script, "--models", "hf_Bert"], check=True)


def test_replay_reports_device_time_launch_time_and_kernels(cli, log):
    for row in cli("replay", "mm", "--logs", log, "--json").rows:
        assert row["timer"] == "CUDA events, cold L2" and row["launch_us"] > 0 and row["kernels"]


def test_attention_backends_agree(cli, log):
    impls = "--impl", "aten", "--impl", "sdpa:efficient", "--impl", "sdpa:math"
    assert [
        row["status"] for row in cli("replay", "sdpa", "--logs", log, *impls, "--json").rows
    ] == ["ok"] * 6


def test_profile_sees_device_time(cli, tmp_path):
    rows = cli("profile", tiny_bert(tmp_path / "bert"), "--json").rows
    assert all(row["mean_us"] > 0 for row in rows if row["op"] == "aten.mm.default") and rows
