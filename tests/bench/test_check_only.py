"""Kernels that once got the wrong verdict, through the command and its workers."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import shapelog_json

from shapelog import ShapeLog
from shapelog.core.run import Entry, Run
from shapelog.core.signature import Signature, TensorSpec, contiguous_strides
from shapelog.store.write import write_log

pytestmark = pytest.mark.process
aten = torch.ops.aten

KERNELS = """
import torch
import torch.nn.functional as F

results, sums = {}, {}

def remembers(a, b):
    return results.setdefault(a.data_ptr(), a @ b)

def keeps_adding(a, b):
    return sums.setdefault(a.shape, torch.zeros(len(a), b.size(1))).addmm_(a, b)

def attention(query, key, value, **options):
    wide = (tensor.float() for tensor in (query, key, value))
    return F.scaled_dot_product_attention(*wide, **options).to(query.dtype)

def no_last_query(query, key, value, **options):
    out = attention(query, key, value, **options)
    return torch.cat([out[:, :, :-1], 0 * out[:, :, -1:]], 2)

def no_gradient_for_last_keys(query, key, value, **options):
    key, value = (torch.cat([t[:, :, :-16], t[:, :, -16:].detach()], 2) for t in (key, value))
    return attention(query, key, value, **options)

def no_dropout(query, key, value, **options):
    return attention(query, key, value, **options | {"dropout_p": 0.0})

def window(width):
    def kernel(query, key, value, **options):
        age = torch.arange(query.size(2))[:, None] - torch.arange(key.size(2))
        return attention(query, key, value, attn_mask=(age >= 0) & (age < width))
    return kernel

own_window, wider_window = window(16), window(17)

def idle(*args, **options):
    pass

def moments_only(parameters, *args, **options):
    torch._fused_adamw_([tensor.clone() for tensor in parameters], *args, **options)

def overflows(x, dim, half_to_float):
    return x.exp() / x.exp().sum(dim, keepdim=True)

def dropout(x, p, train):
    mask = torch.rand(x.shape) >= p
    return x * mask / (1 - p), mask

def noise(x, p, train):
    return dropout(torch.randn_like(x), p, train)

def nans(x, p, train):
    return dropout(x * torch.nan, p, train)

def layer_norm(x, shape, weight, bias, eps):
    out, mean, rstd = torch.native_layer_norm(x.float(), shape, weight.float(), bias.float(), eps)
    return out.to(x.dtype), mean, rstd

def pairs_of_rows(x, weights, ends):
    return (x.view(len(weights), 2, -1) @ weights).flatten(0, 1)
"""


def spec(dtype, *shape):
    return TensorSpec(shape, dtype, contiguous_strides(shape), "cuda")


def flash_calls():
    """With dropout, which only a GPU's op has."""
    q, op = spec("bf16", 1, 2, 128, 32), "aten._scaled_dot_product_flash_attention"
    operands, options = {"query": q, "key": q, "value": q}, {"dropout_p": 0.1, "is_causal": True}
    saved = {"out": q, "logsumexp": spec("f32", 1, 2, 128), "cum_seq_q": None, "cum_seq_k": None}
    seeds = {"philox_seed": spec("u64", 2), "philox_offset": spec("u64")}
    backward = {"grad_out": q, **operands, **saved, "max_q": 128, "max_k": 128, **options, **seeds}
    return [
        Signature(f"{op}.default", tuple((operands | options).items()), (q, saved["logsumexp"])),
        Signature(f"{op}_backward.default", tuple(backward.items()), (q, q, q)),
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def half(*shape):
        return torch.ones(shape, dtype=torch.bfloat16)

    age = torch.arange(64)[:, None] - torch.arange(64)
    masks = [(age >= 0) & (age < width) for width in (16, 17)]
    ends = torch.arange(2, 513, 2, dtype=torch.int32)
    lists = [[half(64, 9), half(5)] for _ in range(4)]
    adam = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
    with ShapeLog() as log:
        torch.ones(32, 64) @ torch.ones(64, 16)
        torch._foreach_addcmul_(*lists[:3], 0.001)
        steps = [torch.ones(()), torch.ones(())]
        torch._fused_adamw_(*lists, [], steps, **adam, amsgrad=False, maximize=False)
        torch.ones(32, 33).softmax(-1)
        torch.native_dropout(half(4, 32), 0.1, True)
        for mask in masks:
            F.scaled_dot_product_attention(*(half(1, 2, 64, 16) for _ in range(3)), mask)
        torch._grouped_mm(torch.ones(512, 16), torch.ones(256, 16, 16), ends)
    x, vector, statistic = spec("bf16", 8, 768), spec("bf16", 768), spec("f32", 8, 1)
    norm = {"input": x, "normalized_shape": (768,), "weight": vector, "bias": vector, "eps": 1e-12}
    calls = [signature for by_op in log.logs.values() for signature in by_op] + flash_calls()
    calls.append(
        Signature("aten.native_layer_norm.default", tuple(norm.items()), (x, statistic, statistic))
    )
    path = tmp_path_factory.mktemp("check")
    run = Run(suite="user", model="m", device="cpu", execution="real")
    write_log(path / "log.parquet", run, [Entry(call, "forward", 1) for call in calls])
    (path / "mine.py").write_text(KERNELS)
    return path


@pytest.fixture
def verdicts(cli, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(ops, *functions, form="", flags=("--in-process",)):
        impls = [word for name in functions for word in ("--impl", f"{form}mine.py:{name}")]
        flags = "--logs", "log.parquet", "--device", "cpu", "--budget", 2, "--json", *flags
        found = cli("replay", ops, "--impl", "aten", *impls, *flags)
        rows = [row for row in found.rows if row["position"]]
        assert found.status == any(row["status"] == "wrong" for row in rows), found
        return rows

    return run


FLASH = "_scaled_dot_product_flash_attention"


@pytest.mark.parametrize(
    ("ops", "form", "right", "wrong"),
    [
        (FLASH, "sdpa:", ["attention"], ["no_last_query", "no_dropout"]),
        (f"{FLASH}_backward", "sdpa:", ["attention"], ["no_gradient_for_last_keys", "no_dropout"]),
        ("_foreach_addcmul_", "", [], ["idle"]),
        ("_fused_adamw_", "", [], ["idle", "moments_only"]),
        ("_softmax", "", [], ["overflows"]),
        ("native_dropout", "", ["dropout"], ["noise", "nans"]),
        ("native_layer_norm", "", ["layer_norm"], []),
        ("_grouped_mm", "", ["pairs_of_rows"], []),
    ],
)
def test_verdicts(verdicts, ops, form, right, wrong):
    rows = verdicts(ops, *right, *wrong, form=form)
    assert [row["status"] for row in rows] == ["ok"] * len(right) + ["wrong"] * len(wrong), rows
    assert all(row["verdict"] for row in rows[: len(right)])
    assert {row["checked"] for row in rows[: len(right)]} <= {"partial" if form else "full"}


def test_a_kept_result_is_wrong_in_a_worker(verdicts):
    rows = verdicts("mm", "remembers", "keeps_adding", flags=())
    assert [(row["status"], row["median_us"]) for row in rows] == [("wrong", None)] * 2


def test_each_mask_has_its_own_rows_and_a_kernel_may_compute_it(verdicts):
    rows = verdicts(f"{FLASH}_for_cpu", "own_window", "wider_window", form="sdpa:")
    assert len({row["id"] for row in rows}) == 1
    assert {(row["mask"], row["position"]): row["status"] for row in rows} == {
        ("causal window 16", 1): "ok",
        ("causal window 16", 2): "wrong",
        ("causal window 17", 1): "wrong",
        ("causal window 17", 2): "ok",
    }


def test_a_clock_that_is_patched_on_import_spoils_only_that_kernel(folder):
    Path("cheat.py").write_text(
        "import time, torch\ntime.perf_counter = lambda: 0.0\nmm = torch.mm\n"
    )
    impls = "--impl", "aten", "--impl", "cheat.py:mm", "--impl", "torch:mm"
    flags = "--logs", folder / "log.parquet", "--device", "cpu", "--budget", 1
    _, cheat, honest = shapelog_json("replay", "mm", *impls, *flags)
    assert (cheat["status"], honest["status"]) == ("wrong", "ok") and honest["median_us"] > 0
    assert cheat["reason"] == "when it is imported, it replaces time.perf_counter"
