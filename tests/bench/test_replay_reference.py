"""What each implementation is checked against, and who answers when a check cannot be made."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import products, saved

from shapelog.bench.correctness.checker import Checker
from shapelog.bench.replay.worker.case import Case

KERNELS = """
import torch
import torch.nn.functional as F

def right(a, b):
    return a @ b

def also_right(a, b):
    return torch.mm(a, b)

def zeros(a, b):
    return a.new_zeros(len(a), b.size(1))

def raises(a, b):
    raise ValueError("no")

def declines(a, b):
    return NotImplemented

def for_a_newer_card(a, b):
    raise ValueError("this kernel is only supported on devices with compute capability >= 9.0")

def rounded(a, b):
    return (a @ b).round()

def also_rounded(a, b):
    return torch.mm(a, b).round()

def add(a, b):
    return a + b

def add_through_a_wrapper(*args, **kwargs):
    return add(*args, **kwargs)

def add_with_a_typo(a, b, alpha=1):
    return add(a, b, alhpa=alpha)

def sum_rows(x, dim):
    return x.sum(dim)

def attend(query, key, value, is_causal):
    return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal)
"""


@pytest.fixture
def replay(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("lineup.py").write_text(KERNELS)
    products("log.parquet", (16, 8, 8, 1))

    def run(names, *flags, ops="mm"):
        impls = [name if ":" in name or name == "aten" else f"lineup.py:{name}" for name in names]
        here = "--logs", "log.parquet", "--device", "cpu", "--in-process", "--budget", 0.3
        return cli("replay", ops, *(f"--impl={impl}" for impl in impls), *here, *flags, "--json")

    return run


def column(found, name):
    return [row[name] for row in found.rows]


@pytest.mark.parametrize(
    ("names", "statuses", "with_verdicts"),
    [
        ("zeros", "wrong", []),
        ("right", "ok", []),
        ("zeros zeros", "wrong wrong", []),
        ("zeros aten right", "wrong ok ok", []),
        ("raises right also_right", "failed ok ok", []),
        ("declines right zeros", "skipped ok wrong", []),
        ("for_a_newer_card right", "skipped ok", []),
        ("right aten", "ok ok", [1]),
        ("right raises also_right", "ok failed ok", [2]),
    ],
)
def test_every_kernel_is_checked_against_aten_wherever_it_stands(
    replay, names, statuses, with_verdicts
):
    found = replay(names.split())
    assert [impl.rpartition(":")[2] for impl in column(found, "impl")] == names.split()
    assert column(found, "status") == statuses.split()
    assert [row["position"] for row in found.rows if row["verdict"]] == with_verdicts
    for row in found.rows:
        assert bool(row["median_us"]) == (row["status"] == "ok")
        is_judged = row["status"] in ("ok", "wrong") and row["impl"] != "aten"
        assert row["checked"] == ("full" if is_judged else "none")
    if "wrong" in statuses or "failed" in statuses:
        assert found.status == 1


def test_check_only_trusts_no_first_kernel(replay):
    found = replay(["zeros", "zeros"], "--check-only")
    assert (column(found, "status"), found.status) == (["ok", "wrong", "wrong"], 1)


def test_an_approximate_kernel_is_checked_against_its_own_reference(replay):
    against = "--check-against", "lineup.py:also_rounded"
    assert column(replay(["aten", "rounded"]), "status") == ["ok", "wrong"]
    found = replay(["aten", "rounded", "zeros"], *against)
    assert column(found, "status") == ["ok", "ok", "wrong"] and found.rows[1]["verdict"]
    assert column(found, "checked") == ["none", "full", "full"]
    assert replay(["aten", "rounded"], *against, "--check-only").status == 0
    trusted = replay(["also_rounded"], "--check-against", "./lineup.py:also_rounded")
    assert (column(trusted, "status"), column(trusted, "checked")) == (["ok"], ["none"])
    replay(["also_rounded"], *against, "--check-only").refused("nothing to check")


def test_without_its_reference_a_kernel_is_not_timed(replay):
    [row] = replay(["zeros"], "--check-against", "lineup.py:raises").rows
    assert (row["status"], row["checked"], row["median_us"]) == ("skipped", "none", None)
    assert row["reason"].startswith("not judged") and "ValueError: no" in row["reason"]
    assert "in raises" in row["traceback"]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), ValueError("a bug")])
@pytest.mark.parametrize(("owner", "method"), [(Case, "judge"), (Checker, "begin_timed")])
def test_our_own_failure_is_no_pass_and_not_the_baselines(
    replay, monkeypatch, error, owner, method
):
    def fail(*_):
        raise error

    monkeypatch.setattr(owner, method, fail)
    found = replay(["aten", "right"])
    baseline, row = found.rows
    assert baseline["status"] == "ok" and baseline["median_us"] and found.status == 1
    assert (row["status"], row["checked"], row["median_us"]) == ("skipped", "none", None)
    assert row["reason"].startswith("not judged")
    assert ("a bug" if isinstance(error, ValueError) else "memory") in row["reason"]


X, HEADS = torch.ones(8, 8), torch.ones(1, 2, 16, 8)


@pytest.mark.parametrize(
    ("call", "ops", "impl", "status", "lacks"),
    [
        (lambda: X.add(X * 3, alpha=2), "add", "add", "skipped", "alpha"),
        (lambda: X.add(X * 3, alpha=2), "add", "add_through_a_wrapper", "skipped", "alpha"),
        (lambda: X.add(X * 3, alpha=2), "add", "add_with_a_typo", "failed", None),
        (lambda: X.add(X * 3, alpha=2), "add", "operator:add", "skipped", "alpha"),
        (lambda: X.sum(1, keepdim=True), "sum", "sum_rows", "skipped", "keepdim"),
        (lambda: X.sum(1), "sum", "sum_rows", "ok", None),
        (lambda: X.sum(1), "sum", "torch:neg", "failed", None),
        (
            lambda: F.scaled_dot_product_attention(HEADS, HEADS * 2, HEADS * 3, scale=0.5),
            *("sdpa", "sdpa:lineup.py:attend", "skipped", "scale"),
        ),
        (
            lambda: F.scaled_dot_product_attention(HEADS, HEADS * 2, HEADS * 3),
            *("sdpa", "sdpa:lineup.py:attend", "ok", None),
        ),
    ],
)
def test_a_kernel_that_lacks_an_option_is_skipped(replay, call, ops, impl, status, lacks):
    saved("log.parquet", call)
    _, row = replay([impl], "--check-only", ops=ops).rows
    assert row["status"] == status
    assert lacks is None or f"the call sets `{lacks}`" in row["reason"]
