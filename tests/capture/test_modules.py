"""Modules as regions, and calls by the modules and lines that made them."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from helpers import only
from torch import nn
from torch.utils.checkpoint import checkpoint

import shapelog
from shapelog import ShapeLog
from shapelog.core.ops import count_flops
from shapelog.rebuild.call import op_of, rebuild
from shapelog.rebuild.resolve import CannotRebuild


class Mlp(nn.Module):
    def __init__(self, width=32, inner=48):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(32, 96)
        self.gain = torch.tensor(0.5)  # neither a parameter nor a buffer

    def forward(self, x, *, tables, cache=None, causal=True):
        parts = (self.qkv(x) * tables[0] + tables[1]).view(*x.shape[:2], 3, 4, 8)
        with torch.no_grad():
            size = parts.abs().amax()
        query, key, value = (parts / size).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(query, key, value, is_causal=causal)
        return out.transpose(1, 2).flatten(2).clone().mul_(self.gain), None


class Net(nn.Module):
    def __init__(self, run=lambda layer, x: layer(x)):
        super().__init__()
        self.layers, self.run = nn.ModuleList(Mlp() for _ in range(3)), run

    def forward(self, x):
        for layer in self.layers:
            x = x + self.run(layer, x)
        return x


def mlp(x, *, gate_proj_weight, up_proj_weight, down_proj_weight):
    x, gate, up = x.double(), gate_proj_weight.double(), up_proj_weight.double()
    return (F.silu(x @ gate.T) * (x @ up.T) @ down_proj_weight.double().T).to(up_proj_weight.dtype)


def swapped(x, *, gate_proj_weight, up_proj_weight, **others):
    return mlp(x, gate_proj_weight=up_proj_weight, up_proj_weight=gate_proj_weight, **others)


def trained(path="net.parquet", net=None, dtype=torch.float32, **options):
    net, x = (net or Net()).to(dtype), torch.randn(2, 20, 32, dtype=dtype, requires_grad=True)
    with ShapeLog(path, **options) as log:
        net(x).sum().backward()
    return log


def test_a_module_is_counted_in_both_passes_and_in_no_sum():
    logs = trained(regions=Mlp).logs
    forward, backward = logs["region.Mlp"]
    assert list(logs["region.Mlp"].values()) == [3, 3]
    assert count_flops(forward) == 3 * 2 * 40 * 32 * 48 == count_flops(backward) / 2
    assert logs == trained("plain.parquet").logs
    assert shapelog.load("net.parquet")["count"].sum() == sum(c.total() for c in logs.values())


def test_the_steps_compute_what_the_module_did_and_its_gradients():
    module, x = Attends(), torch.randn(2, 20, 32, requires_grad=True)
    tables = torch.randn(20, 96), torch.randn(20, 96)
    with ShapeLog(regions="Attends") as log:
        wanted, _ = module(x, tables=tables, cache=object())
    signature = only(log.logs, "region.Attends")
    assert signature.region.keywords == ("tables", "cache", "qkv_weight", "qkv_bias", "state_0")
    weights = {"qkv_weight": module.qkv.weight, "qkv_bias": module.qkv.bias}
    found, none = op_of(signature)(x, tables=tables, cache=None, **weights, state_0=module.gain)
    assert torch.equal(found, wanted) and none is None
    gradients = (torch.autograd.grad(out.square().sum(), x)[0] for out in (found, wanted))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_function_of_the_weights_is_judged_in_both_passes(dtype):
    trained(regions="Mlp", dtype=dtype)
    options = {"phase": "forward,backward", "check_only": True, "in_process": True}
    frame = shapelog.benchmark("region.Mlp", mlp, swapped, logs="net.parquet", **options)
    assert list(frame.status) == ["ok", "ok", "wrong"] * 2


def test_a_module_that_changes_its_input_and_its_buffers_replays():
    block = nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    with ShapeLog("block.parquet", regions=nn.Sequential) as log:
        block(torch.randn(2, 3, 8, 8, requires_grad=True) * 2).sum().backward()
    forward, _ = log.logs["region.Sequential"]
    assert forward.region.written[0] == "input" and "1_weight" in forward.region.weights
    frame = shapelog.benchmark("region", logs="block.parquet", phase="backward", in_process=True)
    assert list(frame.status) == ["ok"]


def test_a_module_that_branches_on_its_values_is_not_replayed():
    class Branches(nn.Module):
        def forward(self, x):
            return x * 2 if x.sum() > 0 else x * 3

    with ShapeLog(regions=Branches) as log:
        Branches()(torch.randn(4))
    with pytest.raises(CannotRebuild, match="depend on values"):
        rebuild(only(log.logs, "region.Branches"))


def test_a_region_is_priced_as_its_calls(cli):
    trained(regions="Mlp")
    estimate = "estimate", "--logs=net.parquet", "--on=h100", "--json"
    [inside] = cli(*estimate, "--module=layers.*", "--phase=forward").rows
    [whole] = cli(*estimate, "--phase=forward", "--speedup=region.Mlp=1e9").rows
    assert whole["speedup"] == pytest.approx(1 / (1 - inside["time_us"] / whole["time_us"]), 0.2)


@pytest.mark.parametrize(
    ("run", "products"),
    [
        (lambda layer, x: layer(x), 3),
        (lambda layer, x: checkpoint(layer, x, use_reentrant=False, early_stop=False), 4),
        (lambda layer, x: checkpoint(layer, x, use_reentrant=True), 4),
    ],
)
def test_each_layer_gets_its_own_calls_in_both_passes(run, products, cli):
    trained(net=Net(run), origins=True)
    shown = cli("show", "mm", "--logs=net.parquet", "--module=layers.1.up_proj", "--json").rows
    assert sum(row["count"] for row in shown) == products
    frame = shapelog.load("net.parquet", "mm")
    origins = [origin for listed in frame.origins for origin in listed]
    line = inspect.getsourcelines(Mlp.forward)[1] + 1
    assert {origin["source"] for origin in origins} == {f"test_modules.py:{line}"}
    assert sum(origin["count"] for origin in origins) == frame["count"].sum() == 9 * products


def test_a_module_filter_takes_the_modules_inside_and_refuses_unknown_ones(cli):
    trained(origins=True, fused=True)
    show = "show", "--logs=net.parquet", "--json"
    assert sum(row["count"] for row in cli(*show, "mm", "--module=Net.layers.[02]").rows) == 18
    assert [row["count"] for row in cli(*show, "fused.glu", "--module=layers.2").rows] == [1]
    cli(*show, "mm", "--module=layers.*.gate_prj").refused("layers.*.gate_proj")


def test_a_log_without_origins_says_so_when_it_is_filtered_by_module(cli):
    trained()
    assert "only the module of its first" in cli("show", "--logs=net.parquet", "--module=0").err
