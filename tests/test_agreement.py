"""Honest kernels pass and wrong ones do not."""

import pytest
import torch
import torch.nn.functional as F
from helpers import only, recorded

from shapelog.replay.impls import Impl, parse_impl
from shapelog.replay.settings import Settings
from shapelog.replay.worker import kernels
from shapelog.replay.worker.bench import Bench


@pytest.fixture
def judge(monkeypatch):
    def run(op, record, kernel):
        monkeypatch.setattr(kernels, "user_function", lambda _: kernel)
        other = parse_impl(kernel) if isinstance(kernel, str) else Impl("mine", "user")
        bench = Bench([parse_impl("aten"), other], Settings(device="cpu"))
        bench.load(only(recorded(record), op), None)
        bench.first_call(0, True)
        bench.first_call(1, True)
        return bench.judge(1, None)

    return run


def split_k(a, b):
    return sum((x @ y).float() for x, y in zip(a.chunk(8, 1), b.chunk(8), strict=True)).to(a.dtype)


def one_wild_element(a, b):
    result = a @ b
    result[3, 3] += 2 * result.float().std()
    return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("k", [16, 768, 16384])
@pytest.mark.parametrize(
    ("kernel", "honest"),
    [
        (lambda a, b: (a.double() @ b.double()).to(a.dtype), True),
        (lambda a, b: (a.flip(1) @ b.flip(0)).T.contiguous().T, True),
        (split_k, True),
        (lambda a, b: a[:, :-8] @ b[:-8], False),
        (lambda a, b: a @ b * 1.02, False),
        (one_wild_element, False),
        (lambda a, b: (a @ b).fill_diagonal_(torch.nan), False),
    ],
)
def test_products(judge, dtype, k, kernel, honest):
    a = torch.ones(24, k, dtype=dtype)
    assert (judge("aten.mm.default", lambda: a @ a.T, kernel) is None) == honest


X = torch.ones(100, 100)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda a, b: None, "output 0 is missing"),
        (lambda a, b: (a @ b).double(), "is float64[100, 100]"),
        (lambda a, b: (a @ b)[0], "is float32[100] "),
        (lambda a, b: (a.bfloat16() @ b.bfloat16()).float(), "relative error"),
        (lambda a, b: (a @ b, a.zero_())[0], "input `self`"),
    ],
)
def test_a_difference_is_named(judge, kernel, words):
    assert words in judge("aten.mm.default", lambda: X @ X.T, kernel)


def test_mutated_inputs_are_compared(judge):
    case = "aten.mul_.Tensor", lambda: X.clone().mul_(X)
    assert judge(*case, lambda a, b: (a.mul_(b), None)[1]) is None
    assert "input `self`" in judge(*case, lambda a, b: a * b)


def test_integers_must_be_equal(judge):
    assert "differs in" in judge(
        "aten.argmax.default", lambda: X.argmax(1), lambda x, dim: x.argmin(dim)
    )


def test_random_ops_are_compared_by_their_moments(judge):
    case = "aten.bernoulli_.float", lambda: X.clone().bernoulli_(0.9)
    assert judge(*case, lambda x, p: x.copy_(torch.rand_like(x).flip(0) > 1 - p)) is None
    assert "random" in judge(*case, lambda x, p: x.bernoulli_(0.8))


def test_random_ops_that_are_switched_off_are_compared_exactly(judge):
    case = "aten.native_dropout.default", lambda: torch.native_dropout(X[0], 0.5, False)
    assert judge(*case, lambda x, p, train: (torch.zeros_like(x), torch.ones_like(x).bool()))


def test_a_kernel_that_writes_nothing_does_not_find_the_answer_in_freed_memory(judge):
    def lazy(a, b):
        return torch.empty(len(a), b.size(1))

    for size in (8, 32, 100):
        assert judge("aten.mm.default", lambda size=size: X[:size] @ X[:, :size], lazy)


def test_rounding_is_allowed_where_the_answer_is_zero(judge):
    case = "aten.mul.Tensor", lambda: X * 0
    assert judge(*case, lambda x, zero: x * 1e-8) is None and judge(*case, lambda x, zero: x * 1e-3)


def test_a_kernel_more_exact_than_torchs_passes(judge):
    rows, gradient = torch.randint(2, (4000,)), torch.ones(4000, 16).bfloat16()
    op = torch.ops.aten.embedding_dense_backward.default

    def wide(gradient, *rest):
        return op(gradient.float(), *rest).bfloat16()

    assert judge(str(op), lambda: op(gradient, rows, 2, -1, False), wide) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("suffix", ["", "_backward"])
def test_attention_backends_agree(judge, dtype, suffix):
    q, kv = (torch.ones(2, heads, 96, 32, dtype=dtype, requires_grad=True) for heads in (4, 2))

    def step():
        F.scaled_dot_product_attention(
            q, kv, kv + 1, is_causal=True, enable_gqa=True
        ).square().sum().backward()

    assert (
        judge(
            f"aten._scaled_dot_product_flash_attention_for_cpu{suffix}.default", step, "sdpa:math"
        )
        is None
    )
