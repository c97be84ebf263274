"""A step's figures do not depend on how the training loop is written."""

import subprocess
from pathlib import Path

import pytest
from helpers import SHAPELOG, shapelog_json

pytestmark = [pytest.mark.process, pytest.mark.simulated_gpu]

SCRIPT = """
import sys, torch
from torch import nn

class Net(nn.Sequential):
    def forward(self, rows=32768, labels=None):
        x = torch.randn(rows, 2048, device="cuda", dtype=torch.bfloat16)
        return {"loss": super().forward(x).float().square().mean()}

way = sys.argv[1]
model = Net(*(nn.Linear(2048, 2048, bias=False) for _ in range(4))).to("cuda", torch.bfloat16)
groups = [list(model.parameters())]
if way in ("two optimizers", "in backward"):
    groups = [groups[0][:2], groups[0][2:]] if "two" in way else [[p] for p in groups[0]]
optimizers = [torch.optim.SGD(group, lr=0.1) for group in groups]
schedule = torch.optim.lr_scheduler.StepLR(optimizers[0], 2)
scaler = torch.amp.GradScaler(enabled=way == "scaler")
if way in ("scaler", "autocast"):
    model.float()
    model.forward = torch.autocast("cuda", torch.bfloat16)(model.forward)
if way == "in backward":
    for [weight], optimizer in zip(groups, optimizers):
        weight.register_post_accumulate_grad_hook(lambda _, step=optimizer.step: step())
if way == "trainer":
    from transformers import Trainer, TrainingArguments
    settings = TrainingArguments("out", max_steps=7, max_grad_norm=0, save_strategy="no")
    rows = [{"labels": torch.zeros(1)}] * 64
    Trainer(model, settings, train_dataset=rows, optimizers=(*optimizers, schedule)).train()
    sys.exit()
for step in range(7):
    if way == "closure":
        optimizers[0].step(lambda: model()["loss"].backward())
    for rows in {"accumulation": [16384] * 2, "closure": []}.get(way, [32768]):
        scaler.scale(model(rows)["loss"]).backward()
    for optimizer in optimizers if way not in ("closure", "in backward") else ():
        scaler.step(optimizer)
    scaler.update()
    model.zero_grad()
    if way == "scheduler":
        schedule.step()
    if way == "logger":
        torch.cuda.reset_peak_memory_stats()
    if way == "evaluation" and step == 3:
        with torch.no_grad():
            model()
"""
ONE, FIVE = "--skip 1 --steps 1", "--skip 1 --steps 5"


def estimate(folder, way, window):
    Path(folder, "train.py").write_text(SCRIPT)
    record = [*SHAPELOG, "record", "--device", "sim:h100", *window.split(), "--", "train.py", way]
    subprocess.run(record, cwd=folder, check=True)
    [row] = shapelog_json("estimate", cwd=folder)
    return row


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return estimate(tmp_path_factory.mktemp("plain"), "plain", ONE)


@pytest.mark.parametrize(
    ("way", "window", "steps"),
    [
        ("plain", FIVE, 5),
        ("evaluation", "", 7),
        ("two optimizers", ONE, 1),
        ("in backward", FIVE, 5),
        ("scheduler", FIVE, 5),
        ("scaler", FIVE, 5),
        ("logger", FIVE, 5),
        ("closure", ONE, 1),
        ("accumulation", FIVE, 5),
        ("trainer", FIVE, 5),
    ],
)
def test_each_way_of_writing_a_step_takes_the_same_time(plain, way, window, steps):
    row = estimate(".", way, window)
    if way == "scaler":  # which needs fp32 weights, and so casts
        (folder := Path("autocast")).mkdir()
        plain = estimate(folder, "autocast", ONE)
    print(f"{way}: {row['time_us'] / plain['time_us'] - 1:+.2%}")
    assert row["steps"] == steps and row["time_us"] == pytest.approx(plain["time_us"], rel=0.02)
    assert row["fits"] and row["gpu_reserved_bytes"] >= row["gpu_peak_bytes"]
    if way in ("plain", "logger"):
        assert row["gpu_peak_bytes"] == plain["gpu_peak_bytes"]


FIGURES = """
import torch
torch.ones(2**16, 2**17, device="cuda", dtype=torch.bfloat16).neg_()
torch.cuda.reset_peak_memory_stats()
square = torch.ones(8192, 8192, device="cuda")
square @ square
torch.set_float32_matmul_precision("high")
square @ square
raise SystemExit(3)
"""


def test_the_peak_tf32_and_an_early_end(cli):
    Path("figures.py").write_text(FIGURES)
    assert cli("record", "--device", "sim:h100", "figures.py").status == 1
    found = cli("estimate", "--exit-code", "--json")
    [row] = found.rows
    assert (found.status, row["fits"], row["caveats"]) == (1, None, ["partial"])
    assert row["gpu_peak_bytes"] == 16 << 30
    assert row["by_family"]["gemm"] == pytest.approx(18_000 + 3_000, rel=0.1)


GROWING = """
import os, sys, torch
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{sys.argv[1]}"
for gib in 1, 2, 3, 4:
    torch.ones(gib << 30, dtype=torch.uint8, device="cuda")
"""


@pytest.mark.parametrize(("expands", "reserved_gib"), [(False, 1 + 2 + 3 + 4), (True, 4)])
def test_reserved_memory_follows_the_scripts_allocator_settings(cli, expands, reserved_gib):
    Path("growing.py").write_text(GROWING)
    assert cli("record", "--device", "sim:h100", "growing.py", expands).status == 0
    [row] = cli("estimate", "--json").rows
    assert row["gpu_reserved_bytes"] == pytest.approx(reserved_gib << 30, rel=0.01)


def test_a_module_may_give_parameters_another_meaning(cli):
    Path("learner.py").write_text(
        "import torch\n"
        "class Learner(torch.nn.Linear):\n"
        "    def parameters(self): return [self.weight]\n"
        "Learner(512, 512, bias=False, device='cuda')(torch.ones(8, 512, device='cuda'))"
    )
    assert cli("record", "--device", "sim:h100", "learner.py").status == 0
    held = [row for row in cli("explain", "--json").rows if row.get("kind") == "weights"]
    assert sum(row["bytes"] for row in held) == 4 * 512 * 512
