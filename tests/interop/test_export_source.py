"""The exports that are Python source: scripts, and KernelBench problems."""

import re
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F

from shapelog import ShapeLog
from shapelog._util.trees import leaves
from shapelog.core.ops.regions import is_backward
from shapelog.rebuild.call import op_of


@pytest.fixture
def log():
    x, table = torch.randn(2, 3, 8).bfloat16().requires_grad_(), torch.randn(9, 8).bfloat16()
    with ShapeLog("log.parquet", fused=True) as log:
        first, second = F.rms_norm(x, [8], table[0]).chunk(2, -1)
        cos, sin = table[:2, :4]
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        hidden = (F.silu(rotated) * x).flatten(0, 1)
        F.cross_entropy(F.linear(hidden, table).float(), torch.arange(6)).backward()
        F.layer_norm(x.detach(), [8])
    return log.logs


def test_a_script_makes_each_pattern_forward_and_backward(cli, log, monkeypatch):
    selection = "fused", "--logs", "log.parquet", "--phase", "forward,backward"
    assert cli("export", *selection, "--format", "script", "--out", "calls.py").status == 0
    monkeypatch.setattr(sys, "argv", ["calls.py", "cpu"])
    script = runpy.run_path("calls.py")
    signatures = [signature for calls in log.regions.values() for signature in calls]
    assert len(signatures) == 10
    for signature in signatures:
        with ShapeLog(fused=True) as again:
            results = leaves(torch.Tensor, script[f"call_{signature.id}"]())
        assert [t.shape for t in results] == [spec.shape for spec in signature.output_tensors]
        assert any(is_backward(s) == is_backward(signature) for s in again.logs[signature.op])


def run_as_kernelbench(path):
    """It casts every input, and the model's floats, to one dtype."""
    problem = runpy.run_path(str(path))
    model = problem["Model"](*problem["get_init_inputs"]()).to(torch.bfloat16)
    inputs = [tensor.to(torch.bfloat16) for tensor in problem["get_inputs"]()]
    return model, inputs, model(*inputs)


def test_a_kernelbench_problem_computes_the_baseline(cli, log):
    selection = "fused,mm,native_layer_norm,nll_loss_forward", "--logs", "log.parquet"
    assert cli("export", *selection, "--format", "kernelbench", "--out", "level").status == 0
    files = sorted(Path("level").glob("*.py"), key=lambda path: int(path.name.split("_")[0]))
    signatures = {s.id[:8]: s for calls in (log | log.regions).values() for s in calls}
    assert len(files) == 5 + 2 + 1 + 1
    for file in files:
        signature = signatures[file.stem[-8:]]
        model, inputs, output = run_as_kernelbench(file)
        assert output.shape == signature.output_tensors[0].shape
        if signature.region is not None:
            eps = [None] if signature.op == "fused.rms_norm" else []
            assert torch.equal(output, op_of(signature).forward(*inputs, *model.buffers(), *eps))


def test_a_kernelbench_file_holds_one_call_and_says_so(cli, log):
    export = "export", "--logs", "log.parquet", "--format", "kernelbench", "--out", "problem.py"
    assert "left out 4: a file holds one call" in cli(*export, "fused").err
    assert run_as_kernelbench("problem.py")[2].isfinite().all()
    cli(*export, "fused", "--phase", "backward").refused("no backward pass")


def test_exporting_a_huge_call_allocates_nothing(cli, monkeypatch):
    with ShapeLog("huge.parquet"):
        logits = torch.empty(60_000, 128_256, dtype=torch.bfloat16, device="meta")  # 15 GB
        F.nll_loss(logits, torch.empty(60_000, dtype=torch.int64, device="meta"))
        logits.masked_fill(logits > 0, 0)
    rows = pd.read_parquet("huge.parquet").drop(columns="id")
    rows.assign(args=rows["args"].str.replace('"meta"', '"cuda"')).to_parquet("cuda.parquet")

    def small_empty(size, *, device, empty=torch.empty, **options):
        assert device.type == "meta" or size < 1e7
        return empty(size, device=device, **options)

    monkeypatch.setattr(torch, "empty", small_empty)
    done = cli("export", "all", "--logs", "cuda.parquet", "--format", "script", "--out", "a.py")
    assert done.status == 0 and "left out" not in done.err
    targets = re.search(r"torch.int64, between=\(0, (\d+)\)", Path("a.py").read_text())
    assert 100_000 < int(targets[1]) < 128_256
