"""Triton launches: logging them, skipping them on the simulator, and replaying them."""

import importlib.util
from pathlib import Path

import pytest
import torch
from helpers import ROOT

import shapelog
from shapelog import ShapeLog
from shapelog.capture.triton_launches.kernels import written_parameters

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

KERNELS = """
import triton
import triton.language as tl

def time_once(call, quantiles):
    call()
    return [1.0] * len(quantiles)

@triton.autotune([triton.Config({"BLOCK": n}, 2) for n in (16, 32)], ["n"], do_bench=time_once)
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def gather(table, rows, out, n, KIND: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    picked = tl.load(table + tl.load(rows + places, mask=places < n), mask=places < n)
    target = out + places
    tl.store(target, picked.to(KIND), mask=places < n)

def right(table, rows, out, *constants):
    out.copy_(table[rows])

def wrong(table, rows, out, *constants):
    out[:-1] = table[rows[:-1]]
"""
SCRIPT = """
import sys, shapelog, torch, triton
from kernels import gather, tl

shapelog.cost_rule("triton.gather")(lambda n: {"flops": 2 * n})
table, rows = torch.arange(50.0).to(sys.argv[1]), torch.arange(40, device=sys.argv[1]) + 3
out = torch.full_like(table[:40], 7.0)
for _ in range(3):
    gather[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](table, rows, out, 40, tl.float32)
print("rows", rows.tolist()[-1])
if len(sys.argv) > 2:
    print("out", out.tolist()[-1])
"""


@pytest.fixture
def script():
    Path("kernels.py").write_text(KERNELS)
    Path("train.py").write_text(SCRIPT)
    return "--logs", "logs", "--", "train.py"


def assert_is_the_launch(logs):
    [(launch, count)] = logs["triton.gather"].items()
    arguments = launch.arguments
    assert count == 3 and [spec.shape for spec in launch.input_tensors] == [(50,), (40,), (40,)]
    constants = {"n": 40, "BLOCK": 16, "EVEN": False, "grid": (3,), "num_warps": 2}
    assert {name: arguments[name] for name in constants} == constants
    assert (str(arguments["KIND"]), arguments["rows"].summary.high) == ("tl.fp32", 42)


@pytest.mark.process
def test_an_interpreted_launch_is_logged_alone_and_replays(cli, script, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    recorded = cli("record", "--device", "cpu", *script, "cpu", "read")
    assert "out 42.0" in recorded.out
    logs = shapelog.open_logs("logs")
    assert_is_the_launch(logs)
    assert [row["flops"] for row in cli("show", "triton", "--logs", "logs", "--json").rows] == [80]
    assert not [op for op in logs if "copy" in op or "set_" in op]

    replay = "replay", "triton", "--logs", "logs", "--json"
    [row] = cli(*replay).rows
    assert row["status"] == "skipped" and "--import" in row["reason"]
    impls = "--impl", "aten", "--impl", "kernels.py:right", "--impl", "kernels.py:wrong"
    rows = cli(*replay, "--import", "kernels.py", "--check-only", *impls).rows
    assert [row["status"] for row in rows] == ["ok", "ok", "wrong"]


@pytest.mark.process
@pytest.mark.simulated_gpu
@pytest.mark.parametrize(("reads", "caveats"), [((), []), (("read",), ["values"])])
def test_the_simulator_skips_a_launch_and_forgets_only_what_it_writes(cli, script, reads, caveats):
    recorded = cli("record", "--device", "sim:h100", *script, "cuda", *reads)
    [status] = cli("status", "--logs", "logs", "--json").rows
    assert (status["status"], status["caveats"]) == ("ok", caveats)
    assert "rows 42" in recorded.out and "out 7" not in recorded.out
    assert_is_the_launch(shapelog.open_logs("logs"))


def test_stores_are_traced_back_to_their_pointers():
    tl = None

    def kernel(source, indices, sums, strided, unused):
        where = strided + tl.load(indices)
        row = where + 1
        tl.store(row, tl.load(source).to(unused.dtype.element_ty))
        tl.atomic_add(sums, 1)

    assert written_parameters(kernel) == ("sums", "strided")


@pytest.mark.process
def test_the_manuals_rms_norm_passes_and_its_mutants_are_wrong(cli):
    source = (ROOT / "examples" / "triton_rms_norm.py").read_text()
    mutants = {
        "right": ("", ""),
        "eps": ("tl.sqrt(mean_square + eps)", "(tl.sqrt(mean_square) + eps)"),
        "tail": ("tl.sum(row * row)", "tl.sum(tl.where(columns < width - 8, row * row, 0))"),
        "unwritten": ("* scale, mask=inside", "* scale, mask=columns < width - 8"),
    }
    impls = ["--impl", "aten"]
    for name, change in mutants.items():
        Path(f"{name}.py").write_text(source.replace(*change))
        impls += ["--impl", f"{name}.py:rms_norm"]
    with ShapeLog("log.parquet", fused=True):
        torch.nn.RMSNorm(5376, 1e-6).bfloat16()(torch.ones(1, 4, 5376).bfloat16())
    rows = cli(
        "replay", "fused.rms_norm", "--logs", "log.parquet", "--check-only", "--json", *impls
    )
    assert [row["status"] for row in rows.rows] == ["ok", "ok", "wrong", "wrong", "wrong"]
    assert rows.rows[1]["checked"] == "full"
