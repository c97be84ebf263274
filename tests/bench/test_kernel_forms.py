"""`--check-only`, and the forms in which an author can hand over a kernel."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, saved

from shapelog.bench.replay.impls import ATEN, parse_impl
from shapelog.bench.replay.plan import Replay
from shapelog.bench.replay.settings import Settings
from shapelog.core.signature import TensorSpec, contiguous_strides
from shapelog.query.select import Selection, select
from shapelog.store.places import reference_folder

EXAMPLES = ROOT / "examples"
ATTENTION = """
import torch.nn.functional as F

def plain(query, key, value, is_causal=False, enable_gqa=False):
    return F.scaled_dot_product_attention(
        query, key, value, is_causal=is_causal, enable_gqa=enable_gqa
    )

def never_causal(query, key, value, **options):
    return F.scaled_dot_product_attention(query, key, value, **options | {"is_causal": False})

def no_key_gradient(query, key, value, **options):
    return F.scaled_dot_product_attention(query, key.detach(), value, **options)

def forward_only(query, key, value, **options):
    return F.scaled_dot_product_attention(query, key, value, **options).detach()

def declines(query, key, value, **options):
    return NotImplemented
"""


@pytest.fixture
def replay(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    saved("log.parquet", lambda: torch.ones(8, 1000).relu())
    return lambda *flags: cli("replay", "--logs", "log.parquet", "--device", "cpu", *flags)


@pytest.mark.parametrize(("function", "status"), [("relu", "ok"), ("abs", "wrong")])
def test_check_only_checks_against_aten_and_times_nothing(replay, function, status):
    flags = "relu", "--check-only", "--in-process", "--impl", f"torch:{function}"
    found = replay(*flags, "--json")
    assert [(row["impl"], row["status"], row["checked"]) for row in found.rows] == [
        ("aten", "ok", "none"),
        (f"torch:{function}", status, "full"),
    ]
    times = ("median_us", "speedup", "verdict", "timer", "tflops")
    assert {row[name] for row in found.rows for name in times} == {None}
    table = replay(*flags)
    assert "Checked 1 of 1 signature" in table.out and table.status == (status == "wrong")


@pytest.mark.process
def test_a_triton_kernel_is_checked_under_its_interpreter(replay, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    source = (EXAMPLES / "triton_relu.py").read_text()
    Path("short.py").write_text(source.replace("offsets < count", "offsets < count - 100"))
    impls = "aten", f"{EXAMPLES}/triton_relu.py:relu", "short.py:relu"
    found = replay("relu", "--check-only", *(f"--impl={impl}" for impl in impls), "--json")
    assert [row["status"] for row in found.rows] == ["ok", "ok", "wrong"]


@pytest.mark.parametrize(
    ("function", "forward", "backward"),
    [
        ("plain", "ok", "ok"),
        ("never_causal", "wrong", "wrong"),
        ("no_key_gradient", "ok", "wrong"),
        ("forward_only", "ok", "failed"),
        ("declines", "skipped", "skipped"),
    ],
)
def test_one_attention_function_serves_both_ways(replay, function, forward, backward):
    q, kv = (torch.ones(2, heads, 48, 16, requires_grad=True) for heads in (4, 2))
    attend = F.scaled_dot_product_attention
    saved(
        "log.parquet",
        lambda: attend(q, kv, kv + 1, is_causal=True, enable_gqa=True).square().sum().backward(),
    )
    Path("my_attention.py").write_text(ATTENTION)
    impls = "--impl", "aten", "--impl", f"sdpa:my_attention.py:{function}"
    rows = replay("sdpa", *impls, "--in-process", "--budget", 1, "--json").rows
    ours = {"backward" in row["op"]: row for row in rows if row["position"]}
    assert (ours[False]["status"], ours[True]["status"]) == (forward, backward)
    assert all(bool(row["verdict"]) == (row["status"] == "ok") for row in ours.values())


@pytest.fixture(scope="module")
def logged_attention():
    """For each GPU attention op in the bundled logs, its smallest call, with a batch of one."""

    def one_example(value):
        if not isinstance(value, TensorSpec) or len(value.shape) < 3:
            return value
        shape = (1, *value.shape[1:])
        return replace(value, shape=shape, strides=contiguous_strides(shape))

    calls = select(
        reference_folder(), Selection(ops="_scaled_dot_product_*", suite="torchbench")
    ).call_stats()
    smallest = {}
    for call in sorted(calls, key=lambda call: call.flops or 0):
        inputs = tuple((name, one_example(value)) for name, value in call.signature.inputs)
        outputs = tuple(map(one_example, call.signature.outputs))
        signature = replace(call.signature, inputs=inputs, outputs=outputs)
        smallest.setdefault(signature.op, replace(call, signature=signature))
    return list(smallest.values())


def test_the_attention_example_serves_the_gpu_backends(logged_attention):
    example = parse_impl(f"sdpa:{EXAMPLES}/attention.py:attention")
    settings = Settings(device="cpu", dtype="fp32", check_only=True, in_process=True)
    rows = [ours for _, ours in Replay(logged_attention, [ATEN, example], settings).results()]
    assert len(rows) >= 4 and sum("backward" in row.op for row in rows) >= 2
    assert [(row.status, row.reason) for row in rows] == [("ok", None)] * len(rows)
    assert "none" not in {row.checked for row in rows}


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.process
def test_a_cpp_function_is_built_once_and_takes_the_ops_first_arguments(replay, own_cache):
    """The one build of the default tests."""
    x = torch.ones(8, 8)
    saved("log.parquet", lambda: (x + x.T, torch.add(x, x.T, alpha=2), x * x.T, x.relu()))
    Path("my kernels").mkdir()
    Path("my kernels/sign.h").write_text("constexpr int SIGN = 1;\n")
    Path("my kernels/add.cpp").write_bytes(
        b'\xef\xbb\xbf#include <torch/extension.h>\r\n#include "sign.h"\r\n'
        b"namespace my { at::Tensor add(at::Tensor a, at::Tensor b) { return a + SIGN * b; } }\r\n"
        b'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("add", &my::add); }'
    )
    flags = "--impl", "aten", "--impl", "my kernels/add.cpp:my::add", "--budget", 2
    rows = replay("add,mul,relu", *flags, "--json").rows
    ours = {(row["op"].split(".")[1], row["status"]): row for row in rows if row["position"]}
    assert set(ours) == {("add", "ok"), ("add", "skipped"), ("mul", "wrong"), ("relu", "failed")}
    assert ours["add", "ok"]["verdict"] and "`alpha`" in ours["add", "skipped"]["reason"]
    [library] = own_cache.glob("*/*.so")
    built = library.stat().st_mtime_ns
    Path("my kernels/add.cpp").touch()
    replay("add", *flags, "--out", "my kernels/sign.h").refused("would be lost")
    assert library.stat().st_mtime_ns == built
    Path("my kernels/sign.h").write_text('#include "absent.h"\n')
    replay("add", *flags).refused("cannot build", "sign.h:1")


@pytest.mark.process
def test_the_compilers_own_error_is_shown(replay, own_cache):
    Path("broken.cpp").write_text('// A missing header stops it at once.\n#include "absent.h"\n')
    found = replay("relu", "--impl", "broken.cpp:f")
    found.refused("cannot build broken.cpp:f", "broken.cpp:2", "absent.h")
    assert '#include "absent.h"' in found.err and "-isystem" not in found.err


@pytest.mark.process
@pytest.mark.slow
def test_the_cpp_example_has_its_instructions_counted(replay):
    impl = f"{EXAMPLES}/relu.cpp:relu_loop"
    [row] = replay("relu", "--impl", impl, "--instructions", "--json").rows
    assert row["median_us"] and 1000 < row["instructions"] < 1e6


@pytest.mark.process
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_example_builds_without_a_gpu(replay):
    [row] = replay("relu", "--impl", f"{EXAMPLES}/relu.cu:relu_cuda", "--json").rows
    assert (row["status"], row["reason"]) == (
        "skipped",
        "relu.cu was built, and needs a GPU to run",
    )
