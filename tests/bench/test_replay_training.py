"""A training kernel is called as in training, and judged on both of its passes together."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import recorded

from shapelog import ShapeLog
from shapelog.bench.replay.impls import ATEN, parse_impl
from shapelog.bench.replay.worker.registry import implement
from shapelog.rebuild.call import rebuild

KERNELS = """
import time, torch
import torch.nn.functional as F

PAUSE = 0.004

class Pause(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_early):
        ctx.is_early = is_early
        time.sleep(PAUSE * is_early)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(PAUSE * (not ctx.is_early))
        return gradient, None

def glu(gate, up):
    return F.silu(gate) * up

def early(gate, up):
    return Pause.apply(glu(gate, up), True)

def late(gate, up):
    return Pause.apply(glu(gate, up), False)

def off_in_training(gate, up):
    return glu(gate, up) + gate.requires_grad

@torch.library.custom_op("training_kernels::glu", mutates_args=())
def forward_only(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return glu(gate, up)

def attend_early(query, key, value, **options):
    return Pause.apply(F.scaled_dot_product_attention(query, key, value, **options), True)

def attend_off_in_training(query, key, value, **options):
    return F.scaled_dot_product_attention(query, key, value, **options) + query.requires_grad
"""


def glu_step(trains=True):
    gate, up = (torch.randn(8, 32, requires_grad=trains) for _ in range(2))
    with ShapeLog("log.parquet", fused=True):
        output = F.silu(gate) * up
        if trains:
            output.square().sum().backward()


def attention_step():
    inputs = [torch.randn(1, 2, 16, 8, requires_grad=True) for _ in range(3)]
    F.scaled_dot_product_attention(*inputs).square().sum().backward()


@pytest.fixture
def replay(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("training.py").write_text(KERNELS)
    here = "--logs", "log.parquet", "--device", "cpu", "--in-process", "--budget", 0.5, "--json"
    return lambda *flags: cli("replay", *flags, *here).rows


@pytest.mark.parametrize(("trains", "status"), [(True, "wrong"), (False, "ok")])
def test_inputs_require_gradients_where_the_models_did(replay, trains, status):
    glu_step(trains)
    assert replay("fused.glu", "--impl", "training.py:off_in_training")[0]["status"] == status


def test_a_backward_row_holds_both_passes_wherever_the_work_is(replay):
    glu_step()
    impls = "--impl", "training.py:early", "--impl", "training.py:late"
    rows = replay("fused.glu", "--phase", "backward", *impls)
    # A pause lasts at least as long as it was asked to, however busy the machine is.
    assert [(row["with_forward"], row["median_us"] > 4000) for row in rows] == [(True, True)] * 2
    assert rows[1]["verdict"]


def test_the_total_of_both_passes_leaves_nothing_out(replay, cli):
    glu_step()
    flags = "--phase", "forward,backward", "--impl", "aten", "--impl", "training.py:early"
    printed = cli("replay", "fused.glu", "--logs", "log.parquet", "--in-process", *flags).out
    assert "overall" in printed and "covers only" not in printed


def test_half_of_a_training_kernel_gets_no_verdict(replay):
    glu_step()
    names = "early", "late", "glu", "forward_only"
    rows = replay("fused.glu", "--impl", "aten", *(f"--impl=training.py:{name}" for name in names))
    assert [bool(row["verdict"]) for row in rows[1:]] == [False, False, True, True]
    assert all(row["median_us"] and not row["with_forward"] for row in rows)
    assert "backward" in rows[1]["reason"]


def test_an_attention_functions_backward_row_holds_both_passes(replay):
    with ShapeLog("log.parquet"):
        attention_step()
    backward = "sdpa", "--phase", "backward", "--impl", "aten"
    baseline, row = replay(*backward, "--impl", "sdpa:training.py:attend_early")
    assert baseline["with_forward"] and row["with_forward"] and row["median_us"] > 4000
    assert not replay(*backward)[0]["with_forward"]


def test_the_logged_backward_op_gets_its_own_forward_op_beside_an_attention_function():
    logs = recorded(attention_step)
    forward, backward = [op for op in logs if "attention" in op]
    [signature] = logs[backward]
    for others, expected in ([ATEN], [backward]), ([parse_impl("sdpa:math")], [forward, backward]):
        kernel = implement(ATEN, others).bind(rebuild(signature), "cpu")
        assert list(recorded(kernel.run)) == expected
