"""Compiled and sharded scripts on the simulator, and the step's figures that follow from them."""

import subprocess

import pandas as pd
import pytest
from helpers import SHAPELOG

import shapelog

pytestmark = [pytest.mark.process, pytest.mark.simulated_gpu]

COMPILED = """\
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.up = torch.nn.Embedding(999, 256), torch.nn.Linear(256, 1024)

    def forward(self, ids):
        x = self.up(self.table(ids))
        x = torch.tanh(x) * x + 1
        torch._dynamo.graph_break()
        heads = x.view(4, 512, 16, 64).transpose(1, 2)
        return flex_attention(heads, heads, heads, block_mask=causal).float().square().mean()

causal = create_block_mask(lambda b, h, q, k: q >= k, None, None, 512, 512)
model = Block().cuda().bfloat16()
optimizer, model = torch.optim.SGD(model.parameters()), torch.compile(model, mode="reduce-overhead")
for _ in range(3):
    model(torch.randint(999, (4, 512), device="cuda")).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
SHARDED = """\
import torch
from torch.distributed.fsdp import fully_shard

torch.distributed.init_process_group("nccl")
layers = [torch.nn.Embedding(1024, 2048), *(torch.nn.Linear(2048, 2048) for _ in range(3))]
model = torch.nn.Sequential(*layers).cuda().bfloat16()
for part in (*layers, model):
    fully_shard(part)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(3):
    model(torch.randint(1024, (64, 512), device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def record(folder, script, logs, *flags):
    (folder / "train.py").write_text(script)
    window = "--device", "sim:h100", "--skip", "1", "--steps", "1", "--logs", logs
    subprocess.run([*SHAPELOG, "record", *window, *flags, "train.py"], cwd=folder, check=True)
    return folder / logs


def test_a_compiled_script_logs_inductors_kernels_and_diff_says_what_they_fused(tmp_path, cli):
    eager, compiled = record(tmp_path, COMPILED, "a", "--eager"), record(tmp_path, COMPILED, "b")
    rows = pd.read_parquet(compiled).query("count > 0")
    kernels = rows.query("family == 'inductor'")
    assert "aten.tanh.default" not in set(rows.op) and kernels.op.str.contains("tanh").any()
    assert set(kernels.launch) == {"graph"} and (kernels.bytes > 0).all()
    # A causal mask keeps 10 of the 16 blocks of 128 by 128 scores.
    flex = kernels.query("phase == 'forward' and q_len == 512")
    assert list(flex.flops) == [4 * 4 * 16 * 512 * 512 * 64 * 10 // 16]

    [step] = shapelog.estimate(compiled).itertuples()
    assert step.graph_breaks == 1 and step.compile_seconds > 0 and step.unpriced == []
    assert step.tokens_per_s == pytest.approx(4 * 512 / step.wall_us * 1e6)
    assert "train.py:11" in set(shapelog.explain(compiled).source)
    assert "fused:" in (printed := cli("diff", eager, compiled).out) and "tanh" in printed


def test_a_compiled_optimizer_runs_as_inductors_kernels(tmp_path):
    script = (
        "import torch\n"
        "model = torch.nn.Linear(256, 256, device='cuda')\n"
        "update = torch.compile(torch.optim.Adam(model.parameters()).step)\n"
        "for _ in range(3):\n"
        "    model(torch.ones(8, 256, device='cuda')).sum().backward()\n"
        "    update()\n"
    )
    rows = pd.read_parquet(record(tmp_path, script, "logs")).query("count > 0")
    assert "inductor" in set(rows.family) and "foreach" not in set(rows.family)
    assert set(rows.steps) == {1}


def test_collectives_are_priced_by_their_group_and_hide_behind_the_kernels(tmp_path):
    logs = [record(tmp_path, SHARDED, size, "--world-size", size) for size in ("8", "64")]
    one_node, several = (next(shapelog.estimate(folder).itertuples()) for folder in logs)
    assert 0 < one_node.comm_us < several.comm_us
    assert "collective" not in one_node.by_family
    assert one_node.time_us <= one_node.wall_us < one_node.time_us + one_node.comm_us
    # Forward, and backward for both the input and the weight.
    flops = 3 * 3 * 2 * 64 * 512 * 2048**2
    assert one_node.mfu == pytest.approx(flops / (989e6 * one_node.wall_us))
    assert one_node.tokens_per_s == pytest.approx(64 * 512 / one_node.wall_us * 1e6)
