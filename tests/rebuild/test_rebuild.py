import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, only, recorded, recorded_again, saved, train_step

from shapelog import ShapeLog, ShapeLogError, construct_input
from shapelog.core.run import Entry, Run
from shapelog.core.signature import Signature, TensorSpec
from shapelog.rebuild import inputs as input_rules
from shapelog.rebuild.call import InvalidInputs, _Builder, rebuild
from shapelog.store.write import write_log

aten = torch.ops.aten


@pytest.mark.parametrize("values", [True, False])
@pytest.mark.parametrize("kind", ["cnn", "transformer", "lstm"])
def test_every_call_of_a_train_step_rebuilds_to_the_same_id(kind, values):
    step = train_step(kind)
    with ShapeLog(values=values) as log:
        step()
    signatures = [signature for calls in log.logs.values() for signature in calls]
    assert len(signatures) > 40
    assert [s for s in signatures if recorded_again(s) != [s]] == []


@pytest.mark.process
def test_a_seeded_part_of_opinfo():
    script = ROOT / "scripts/validate/opinfo.py"
    subprocess.run([sys.executable, script, "--share", "0.08"], check=True)


X = torch.ones(6, 8)
HARD_CALLS = {
    "padded rows": lambda: torch.ones(6, 16)[:, :8] @ X.T,
    "broadcast": lambda: X + X[0].expand(6, 8),
    "overlap": lambda: torch.ones(20).unfold(0, 4, 2).sum(),
    "misaligned": lambda: torch.ones(9)[1:].neg(),
    "aliased": lambda: X * X,
    "out": lambda: torch.add(X, 1, out=torch.empty(6, 8)),
    "foreach": lambda: torch._foreach_addcdiv_([X.clone()], [X], [X + 1], 0.5),
    "fp8": lambda: X.to(torch.float8_e4m3fn).float(),
    "complex": lambda: torch.fft.ifft(torch.fft.fft(X) * 2j),
    "coo": lambda: torch.sparse.mm(X.to_sparse(), X.T),
    "csr": lambda: X.to_sparse_csr() @ X.T,
    "generator": lambda: torch.randn(3, generator=torch.Generator()),
    "cholesky": lambda: torch.linalg.cholesky(torch.eye(5)),
    "mask": lambda: X[X.cumsum(1) > 3],
    "channels last": lambda: F.conv2d(
        torch.ones(2, 4, 5, 5).to(memory_format=torch.channels_last), torch.ones(3, 4, 3, 3)
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", HARD_CALLS)
def test_hard_calls_rebuild_to_the_same_id(name):
    signatures = [s for calls in recorded(HARD_CALLS[name]).values() for s in calls]
    assert signatures and [s for s in signatures if recorded_again(s) != [s]] == []


def test_construct_input():
    logs = recorded(lambda: [X @ X.T, X.T @ X, X.T @ X])
    state = torch.get_rng_state()
    inputs = construct_input(logs, aten.mm.default, "cpu", most_common=5)
    assert [aten.mm.default(**kwargs).shape for kwargs in inputs] == [(8, 8), (6, 6)]
    assert inputs[0]["self"].stride() == (1, 8)
    assert inputs[0]["self"].isfinite().all() and inputs[0]["self"].std() > 0.5
    assert torch.equal(inputs[0]["self"], inputs[0]["self"])
    assert torch.equal(state, torch.get_rng_state())
    [other] = construct_input(
        logs, "mm", most_common=1, seed=1, dtype=torch.bfloat16, requires_grad=True
    )
    assert other["self"].dtype == torch.bfloat16 and other["self"].requires_grad
    assert not torch.equal(other["self"], inputs[0]["self"].bfloat16())
    with pytest.raises(ShapeLogError, match="unknown op"):
        construct_input(logs, "aten.mmm")


def test_cpu_tensors_of_a_gpu_call_stay_on_the_cpu():
    inputs = (
        ("self", TensorSpec((4,), "f32", (1,), "cuda")),
        ("other", TensorSpec((), "f32", (), "cpu")),
    )
    [found] = construct_input(
        {"aten.mul.Tensor": {Signature("aten.mul.Tensor", inputs): 1}}, "mul", "meta"
    )
    assert (found["self"].device.type, found["other"].device.type) == ("meta", "cpu")


def test_a_cpu_op_of_a_gpu_run_gets_a_cpu_generator():
    logs = recorded(lambda: torch.randperm(5, generator=torch.Generator()))
    shuffle = only(logs, "aten.randperm.generator")
    found = _Builder(shuffle, torch.device("cuda"), floats_on_meta=False).arguments({})
    assert sorted(aten.randperm.generator(**found).tolist()) == [0, 1, 2, 3, 4]


def test_a_bug_in_a_rule_is_not_blamed_on_the_log(monkeypatch):
    monkeypatch.setattr(input_rules, "_USER_RULES", [])
    input_rules.input_rule("aten.neg")(lambda args: args["misspelt"])
    with pytest.raises(KeyError, match="misspelt"):
        rebuild(only(recorded(X.neg), "aten.neg.default"))


def test_arguments_that_do_not_fit_together_are_named():
    index = torch.zeros(6, 8, dtype=torch.int64)
    gather = only(recorded(X.gather, 1, index), "aten.gather.default")
    with pytest.raises(InvalidInputs, match="out of range"):
        rebuild(replace(gather, inputs=tuple({**gather.arguments, "dim": 5}.items())))


def arguments(op, function, values=True):
    with ShapeLog(values=values) as log:
        function()
    return rebuild(only(log.logs, op)).arguments


@pytest.mark.parametrize("values", [True, False])
def test_indices_are_valid_and_spread(values):
    rows, table = torch.randint(1000, (500,)), torch.ones(1000, 2)
    found = arguments("aten.embedding.default", lambda: F.embedding(rows, table), values)["indices"]
    assert 0 <= found.min() < 50 and 950 < found.max() < 1000 and found.unique().numel() > 300


@pytest.mark.parametrize("values", [True, False])
def test_bag_offsets_are_sorted_from_zero(values):
    rows, offsets, table = torch.randint(9, (50,)), torch.arange(0, 50, 5), torch.ones(9, 2)
    op = "aten._embedding_bag_forward_only.default"
    found = arguments(op, lambda: F.embedding_bag(rows, table, offsets), values)["offsets"]
    assert found[0] == 0 and (found.diff() >= 0).all() and 0 < found[-1] <= 50


def test_overwriting_indices_never_repeat():
    order, x = torch.rand(5, 64).argsort(1), torch.ones(5, 64)
    found = arguments("aten.scatter.src", lambda: x.scatter(1, order, x + 1))["index"]
    assert torch.equal(found.sort(1).values, order.sort(1).values)
    places = torch.arange(64) % 5, order[0]
    found = arguments("aten.index_put.default", lambda: x.index_put(places, x[0]))["indices"]
    assert torch.stack(found).unique(dim=1).shape == (2, 64)


def test_ignored_targets_keep_their_share():
    target = torch.randint(10, (1000,)).masked_fill(torch.arange(1000) < 850, -100)
    scores = torch.ones(1000, 10)
    found = arguments("aten.nll_loss_forward.default", lambda: F.nll_loss(scores, target))["target"]
    assert (found == -100).sum() == 850 and set(found.tolist()) <= {-100, *range(10)}


def test_masks_keep_their_density():
    mask, x = torch.arange(1000) < 100, torch.ones(1000)
    assert arguments("aten.masked_fill.Scalar", lambda: x.masked_fill(mask, 0))["mask"].sum() == 100


def test_saved_statistics_fit_their_forward_pass():
    q = torch.randn(1, 2, 8, 4, requires_grad=True)
    op = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
    found = arguments(op, lambda: F.scaled_dot_product_attention(q, q + 1, q + 2).sum().backward())
    scores = found["query"] @ found["key"].mT / 2
    torch.testing.assert_close(found["logsumexp"], scores.logsumexp(-1))
    op = "aten.max_pool2d_with_indices_backward.default"
    found = arguments(op, lambda: F.max_pool2d(q, 2).sum().backward())
    assert torch.equal(found["indices"], F.max_pool2d(found["self"], 2, return_indices=True)[1])


def log_of(*signatures):
    run = Run(suite="user", model="m", device="cpu", execution="real")
    write_log(Path("log.parquet"), run, [Entry(s, "forward", 1) for s in signatures])
    return "log.parquet"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.process
def test_verify_tells_each_outcome_apart(cli):
    good = only(recorded(X.neg), "aten.neg.default")
    nested = torch.nested.nested_tensor([X])
    huge = TensorSpec((2**31, 2**31), "f32", (2**31, 1), "cpu")
    expected = {
        good: ("ran", None),
        only(recorded(torch.ones(999, 999).abs), "aten.abs.default"): ("shape-only", "--max-bytes"),
        replace(good, op="aten.sin.default", outputs=(TensorSpec((7,), "f32", (1,), "cpu"),)): (
            "failed",
            "the log has f32[7]",
        ),
        Signature("aten.mm.default", (*good.inputs, ("mat2", good.input_tensors[0]))): (
            "failed",
            "cannot be multiplied",
        ),
        only(recorded(nested.relu), "aten.relu.default"): ("skipped", "nested"),
        replace(good, op="aten.removed_op.default"): ("skipped", "has no aten.removed_op"),
        Signature(
            "aten.from_file.default", (("filename", "made"), ("shared", True), ("size", 4))
        ): ("skipped", "refused"),
        Signature("aten.save.default", (("item", 1), ("filename", "made"))): ("skipped", "refused"),
        Signature("aten.cos.default", (("self", huge),)): ("skipped", "limit"),
    }
    found = cli(
        "verify", "--logs", log_of(*expected), "--max-bytes", 1e6, "--device", "cpu", "--json"
    )
    verdicts = {row["id"]: row for row in found.rows}
    for signature, (status, words) in expected.items():
        assert verdicts[signature.id]["status"] == status, verdicts[signature.id]
        assert words is None or words in verdicts[signature.id]["reason"]
    assert found.status == 1


CUSTOM_OPS = """
import ctypes, shapelog, torch

@torch.library.custom_op("mine::even_only", mutates_args=())
def even_only(x: torch.Tensor) -> torch.Tensor:
    assert (x % 2 == 0).all()
    return x / 2

@torch.library.custom_op("mine::crash", mutates_args=())
def crash(x: torch.Tensor) -> torch.Tensor:
    ctypes.string_at(0)

@shapelog.input_rule("mine::even_only")
def make_even(args):
    args["x"] = 2 * torch.randint(9, args["x"].shape)
"""


@pytest.mark.process
def test_custom_ops_and_rules_and_a_crash_that_spoils_nothing_else(cli):
    Path("mine.py").write_text(CUSTOM_OPS)
    inputs = (("x", TensorSpec((8,), "f32", (1,), "cpu")),)
    log = log_of(*(Signature(f"mine.{name}.default", inputs) for name in ("crash", "even_only")))
    flags = "verify", "--logs", log, "--jobs", 1, "--device", "cpu", "--json"
    assert all("--import" in row["reason"] for row in cli(*flags).rows)
    crashed, ran = cli(*flags, "--import", "mine.py").rows
    assert (crashed["status"], ran["status"]) == ("failed", "ran") and "SIGSEGV" in crashed[
        "reason"
    ]


def test_verify_refuses_a_simulated_device(cli):
    cli("verify", "--logs", saved("log.parquet", X.neg), "--device", "sim").refused(
        "runs no kernels"
    )
