import subprocess
import sys
import threading
import tracemalloc

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import only, recorded, saved, train_step
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from shapelog import ShapeLog, ShapeLogError, open_logs

aten = torch.ops.aten


@pytest.mark.parametrize("kind", ["cnn", "transformer", "lstm"])
def test_results_and_the_random_stream_are_unchanged(kind):
    def outcome(context):
        torch.manual_seed(1)
        step = train_step(kind)
        with context:
            return [step().item() for _ in range(3)], torch.rand(1).item()

    assert outcome(ShapeLog()) == outcome(torch.enable_grad())


def test_phases_and_modules():
    frame = pd.read_parquet(saved("step.parquet", train_step("cnn")))
    phases = frame.groupby("op").phase.agg(set)
    assert phases["aten.convolution.default"] == {"forward"}
    assert phases["aten.convolution_backward.default"] == {"backward"}
    assert phases["aten.addcdiv_.default"] == {"optimizer"}
    assert frame[frame.op == "aten.convolution.default"].module.item() == "Sequential.0"
    assert set(zip(frame.model, frame.suite, frame.execution, strict=True)) == {
        ("step", "user", "real")
    }
    assert not frame.op.str.startswith("profiler").any()


def test_an_optimizers_changing_floats_add_no_signatures():
    step = train_step("cnn")
    step()
    once, often = recorded(step), recorded(lambda: [step() for _ in range(5)])
    assert {op: set(calls) for op, calls in once.items()} == {op: set(c) for op, c in often.items()}


def test_calls_after_a_step_that_raised_are_not_the_optimizers():
    class Failing(torch.optim.SGD):
        def step(self):
            raise KeyError

    with ShapeLog("log.parquet"):
        with pytest.raises(KeyError):
            Failing([torch.ones(1)]).step()
        torch.ones(2).neg()
    assert set(pd.read_parquet("log.parquet").phase) == {"forward"}


def test_defaults_are_filled_in():
    q = torch.ones(1, 2, 4, 8)
    logs = recorded(F.scaled_dot_product_attention, q, q, q, is_causal=True)
    text = str(only(logs, "aten._scaled_dot_product_flash_attention_for_cpu.default"))
    assert "dropout_p:0.0|is_causal:True|attn_mask:None|scale:None" in text


def test_inputs_are_read_before_an_in_place_op_changes_them():
    assert str(only(recorded(torch.ones(3).unsqueeze_, 0), "aten.unsqueeze_.default")) == (
        "self:f32[3]|dim:0->f32[1,3]"
    )


def test_the_log_is_saved_when_the_body_raises():
    x = torch.ones(2)
    with pytest.raises(KeyError), ShapeLog("log.parquet"):
        x.neg()
        raise KeyError
    assert list(open_logs("log.parquet")) == ["aten.neg.default"]


def test_a_bad_path_is_refused_before_the_work(tmp_path):
    with pytest.raises(ShapeLogError, match="is a folder"), ShapeLog(tmp_path):
        pytest.fail("the body ran")


@pytest.mark.parametrize("ops", [[aten.mm.default], [aten.mm], "mm", ["gemm"], aten.mm])
def test_specific_ops(ops):
    with ShapeLog(specific_ops=ops) as log:
        (torch.ones(2, 2) @ torch.ones(2, 2)).relu()
    assert list(log.logs) == ["aten.mm.default"]


def test_one_switch_leaves_values_out():
    secret = torch.tensor([271828, 314159])
    for values in (True, False):
        with ShapeLog("log.parquet", values=values):
            secret.neg()
            secret[0].item()
        assert ("271828" in pd.read_parquet("log.parquet").to_json()) == values


def test_memory_does_not_grow_with_calls():
    x = torch.ones(2)
    with ShapeLog():
        x.neg()
        tracemalloc.start()
        for _ in range(20_000):
            x.neg()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 20_000


def test_inference_mode_logs_what_no_grad_does():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Softmax(-1)), torch.ones(2, 3, 8)
    plain, inference = (
        recorded(mode()(model), x) for mode in (torch.no_grad, torch.inference_mode)
    )
    assert plain == inference and "aten.addmm.default" in plain


def test_autograd_grad_and_double_backward():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4, requires_grad=True)

    def second_derivative():
        [first] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    with ShapeLog() as log:
        found = second_derivative()
    assert torch.equal(found, second_derivative()) and "aten.tanh_backward.default" in log.logs


def test_vmap_logs_the_batched_call():
    logs = recorded(torch.vmap(torch.mm), torch.ones(5, 2, 3), torch.ones(5, 3, 4))
    assert str(only(logs, "aten.bmm.default")).endswith("->f32[5,2,4]")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.eye(3).to_sparse_csr(),
        lambda: torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)]),
        lambda: torch.nested.nested_tensor(
            [torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged
        ),
        lambda: torch.ones(2, 2).to_mkldnn(),
        lambda: torch.ones(2, device="meta"),
    ],
)
def test_unusual_tensors_do_not_break_the_program(make):
    with ShapeLog("log.parquet"):
        result = make().relu()
    assert result.layout == make().layout and "aten.relu.default" in open_logs("log.parquet")


def test_a_subclass_is_logged_by_the_calls_that_it_makes():
    pair = TwoTensor(torch.ones(2, 2), torch.ones(2, 2))
    assert recorded(torch.sin, pair)["aten.sin.default"].total() == 2


def test_a_dtensor_is_logged_by_its_local_shape():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        mesh = init_device_mesh("cpu", (4,))
        a = DTensor.from_local(torch.ones(2, 8), mesh, [Shard(0)])
        logs = recorded(torch.mm, a, DTensor.from_local(torch.ones(8, 3), mesh, [Replicate()]))
    finally:
        torch.distributed.destroy_process_group()
    assert str(only(logs, "aten.mm.default")) == "self:f32[2,8]|mat2:f32[8,3]->f32[2,3]"


def test_other_threads_are_not_recorded_as_the_docs_say():
    thread = threading.Thread(target=torch.ones(2).neg)
    assert recorded(lambda: (thread.start(), thread.join())) == {}


@pytest.fixture
def fresh_compiler():
    yield
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("fresh_compiler")
def test_higher_order_ops_run_and_are_logged():
    from torch.nn.attention.flex_attention import flex_attention

    q, flag = torch.randn(1, 2, 16, 16), torch.tensor(True)
    with ShapeLog("log.parquet"):
        attended = flex_attention(q, q, q)
        chosen = torch.cond(flag, torch.sin, torch.cos, (q,))
    torch.testing.assert_close(attended, F.scaled_dot_product_attention(q, q, q))
    assert torch.equal(chosen, q.sin())
    assert {"higher_order.flex_attention", "higher_order.cond"} <= set(open_logs("log.parquet"))


@pytest.mark.usefixtures("fresh_compiler")
def test_compiling_stays_on():
    graphs, x = [], torch.ones(2)
    compiled = torch.compile(lambda t: t.sin() + 1, backend=lambda g, _: graphs.append(g) or g)
    with ShapeLog() as log:
        compiled(x)
    compiled(x.double())
    assert len(graphs) == 2 and list(log.logs) == ["aten.sin.default", "aten.add.Tensor"]


@pytest.mark.process
def test_imports_stay_light():
    code = """
import sys, shapelog
from shapelog.construct_input import construct_input
assert shapelog.construct_input is construct_input
assert not {"torch", "pandas", "pyarrow"} & set(sys.modules)
assert len(shapelog.load("reference", op="aten.mm")) and shapelog.open_logs
from shapelog.cli import run
assert run(["show", "aten.mm"]) == 0 and "torch" not in sys.modules
import torch
with shapelog.ShapeLog():
    torch.ones(2)
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
