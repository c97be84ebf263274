"""`explain` on small programs with one planted problem each, and the gates of `diff`."""

import subprocess

import pytest
from helpers import SHAPELOG

import shapelog

pytestmark = [pytest.mark.process, pytest.mark.simulated_gpu]

# ruff: noqa: E501
# Each has a faulty line, the mended one, and the kind of advice that the first should get.
PLANTED = {
    "vocabulary": ("y = F.linear(x, weight(50257, 1024))", "y = F.linear(x, weight(50264, 1024))", "alignment"),
    "hidden": ("y = F.linear(F.linear(x, weight(4001, 1024)), weight(1024, 4001))", "y = F.linear(F.linear(x, weight(4008, 1024)), weight(1024, 4008))", "alignment"),
    "fp32": ("y = F.linear(wide, wide[:4096])", "torch.set_float32_matmul_precision('high'); y = F.linear(wide, wide[:4096])", "tf32"),
    "scores": ("y = (q @ q.mT * 0.125).softmax(-1) @ q", "y = attend(q, q, q)", "attention"),
    "fallback": ("with sdpa_kernel(SDPBackend.MATH): y = attend(q, q, q, is_causal=True)", "y = attend(q, q, q, is_causal=True)", "attention"),
    "mask": ("y = attend(q, q, q, causal)", "y = attend(q, q, q, is_causal=True)", "attention"),
    "norm": ("h = x.float(); y = scale * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)", "y = F.rms_norm(x, (1024,), scale, 1e-6)", "fusion"),
    "gelu": ("y = 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.044715 * x**3)))", "y = F.gelu(x, approximate='tanh')", "fusion"),
    "layout": ("y = x.t().contiguous().t() * 2", "y = x * 2", "copy"),
    "cast": ("y = x.float().bfloat16() * 2", "y = x * 2", "copy"),
    "read": ("y = [row.sum().item() for row in x.split(4096)]", "y = [row.sum() for row in x.split(4096)]", "sync"),
    "loop": ("y = [row * 2 for row in x.split(16)]", "y = x * 2", "launches"),
}  # fmt: skip
PROGRAM = """\
import functools, sys, torch, shapelog
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
attend = F.scaled_dot_product_attention
weight = functools.cache(lambda *shape: torch.empty(shape, device="cuda", dtype=torch.bfloat16))
x, q, scale = weight(32768, 1024), weight(8, 16, 2048, 64), weight(1024)
wide = torch.empty(16384, 1024, device="cuda")
causal = torch.ones(2048, 2048, dtype=torch.bool, device="cuda").tril()
def run(name, step):
    torch.set_float32_matmul_precision("highest")
    step()
    with shapelog.ShapeLog(f"{name}.parquet", origins=True):
        F.linear(x, weight(1024, 1024))
        step()
"""


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The folder of each program's two logs, and its faulty line."""
    folder, lines, faulty = tmp_path_factory.mktemp("planted"), PROGRAM.splitlines(), {}
    for name, (fault, mended, _) in PLANTED.items():
        faulty[name] = f"train.py:{len(lines) + 2}"
        for version, line in (("before", fault), ("after", mended)):
            lines += ["def step():", f"    {line}", f"run('{name}-{version}', step)"]
    (folder / "train.py").write_text("\n".join(lines))
    flags = "--device", "sim:h100", "--logs", "all", "--allow-writes"
    subprocess.run([*SHAPELOG, "record", *flags, "train.py"], cwd=folder, check=True)
    return folder, faulty


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_problem_comes_first_and_its_saving_comes_true(planted, name):
    folder, faulty = planted
    before, after = (folder / f"{name}-{version}.parquet" for version in ("before", "after"))
    first = shapelog.explain(before).query("section == 'advice'").iloc[0]
    assert (first.kind, first.source) == (PLANTED[name][2], faulty[name])
    assert list(shapelog.explain(after).query("section == 'advice'").text) == []
    if first.kind == "launches":
        saved = shapelog.estimate(before).wall_us[0] - shapelog.estimate(after).wall_us[0]
    else:
        saved = -shapelog.diff(before, after).change_us.sum()
    assert first.kind == "sync" or saved == pytest.approx(first.saving_us, rel=0.25)


def test_the_gates_of_diff_trip_only_one_way(planted, cli):
    logs = [planted[0] / f"scores-{version}.parquet" for version in ("after", "before")]
    slower = cli("diff", *logs, "--fail-slower", 5)
    assert slower.status == 1 and "5% is allowed" in slower.err
    assert cli("diff", *logs[::-1], "--fail-slower", 5).status == 0
    assert cli("diff", *logs, "--fail-slower", 10000).status == 0


def test_time_and_memory_add_up_to_the_estimate():
    run = {"models": "llama3_8b", "mode": "train", "tp": 8, "seq_len": 4096, "run": "*/tp8"}
    found, estimate = shapelog.explain("reference", **run), shapelog.estimate("reference", **run)
    assert found.time_us.sum() == pytest.approx(estimate.time_us[0])
    assert found.bytes.sum() == estimate.gpu_peak_bytes[0]
    backward = found.query("phase == 'backward'").iloc[0]
    assert ".layers.*." in backward.module and backward.source.startswith("transformers/")
    by_kind = found.query("section == 'memory'").groupby("kind").bytes.sum()
    assert by_kind["optimizer"] == pytest.approx(2 * by_kind["weights"], rel=0.01)


def test_several_runs_are_listed_and_not_explained(cli):
    found = cli("explain", "--logs", "reference", "--models", "llama3_8b", "--mode", "train")
    assert found.status == 2 and found.err.count("llm/llama3_8b/train") > 1


def bundled_advice(model, kind):
    found = shapelog.explain("reference", models=model, mode="train")
    return found.query("section == 'advice' and kind == @kind")


def test_a_line_that_several_modules_run_is_named_once():
    assert bundled_advice("hf_T5", "attention").source.str.contains("t5.py").tolist() == [True]


def test_autograds_own_copy_is_blamed_on_the_in_place_op():
    texts = bundled_advice("mobilenet_v2", "copy").text
    assert len(texts) and texts.str.contains("out-of-place").all()
