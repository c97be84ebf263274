"""Right kernels pass and wrong ones do not, through a real trial in this process."""

import concurrent.futures
import functools
import sys
import threading
import time
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import only, recorded

from shapelog.bench.correctness.attention import written_out
from shapelog.bench.correctness.memory import Arena
from shapelog.bench.correctness.outcome import Observation
from shapelog.bench.replay.impls import ATEN, Impl, parse_impl
from shapelog.bench.replay.pool import InProcessPool
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.trial import Trial
from shapelog.bench.replay.worker.kernels import Kernel
from shapelog.bench.replay.worker.taps import GraphTap
from shapelog.core.signature import Signature, TensorSpec, contiguous_strides
from shapelog.rebuild.bound import Call
from shapelog.rebuild.call import rebuild

aten = torch.ops.aten
X = torch.ones(48, 48)


def judge(signature, *kernels, timed=False, baseline=ATEN, **options):
    impls = [parse_impl(k) if isinstance(k, str) else Impl("mine", "user", k) for k in kernels]
    settings = Settings(device="cpu", in_process=True, check_only=not timed, **options)
    with InProcessPool([baseline, *impls], settings) as pool:
        trial = Trial(pool, signature, comparisons=1, estimate=0)
        trial.run(sampling=0, longest_call=60)
    assert trial.measurements[0].status == "ok", trial.measurements[0]
    return trial.measurements[1] if len(kernels) == 1 else trial.measurements[1:]


def call_of(op, *args, **kwargs):
    return only(recorded(op, *args, **kwargs), str(op))


def passes(found, checked="full"):
    assert (found.status, found.checked) == ("ok", checked), found


def is_wrong(found, words=""):
    assert found.status == "wrong" and words in found.reason and not found.samples_us, found


@pytest.fixture(scope="module")
def mm():
    return call_of(aten.mm.default, X, X.clone())


def split_k(a, b):
    return sum(x @ y for x, y in zip(a.chunk(8, 1), b.chunk(8), strict=True))


def one_wild_element(a, b):
    result = a @ b
    result[3, 3] += result[3].float().std()
    return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("k", [16, 4096])
def test_products(dtype, k):
    a = torch.ones(24, k, dtype=dtype)
    right = split_k, lambda a, b: (a.double() @ b.double()).to(a.dtype)
    wrong = one_wild_element, lambda a, b: a[:, :-8] @ b[:-8], lambda a, b: a @ b * 1.02
    found = judge(call_of(aten.mm.default, a, a.T), *right, *wrong)
    assert [each.status for each in found] == ["ok"] * 2 + ["wrong"] * 3


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda a, b: None, "output 0 is missing"),
        (lambda a, b: (a @ b).double(), "is float64[48, 48]"),
        (lambda a, b: (a @ b)[0], "is float32[48] "),
        (lambda a, b: (a.bfloat16() @ b.bfloat16()).float(), "what rounding explains"),
        (lambda a, b: (a @ b, a.zero_())[0], "writes to input `self`"),
        (lambda a, b: torch.empty(48, 48), "all NaN"),
        (lambda a, b: (a @ b).fill_diagonal_(torch.nan), "not finite"),
    ],
)
def test_a_difference_is_named(mm, kernel, words):
    is_wrong(judge(mm, kernel), words)


def test_every_kind_of_input_comes_in_the_memory_that_is_timed(mm):
    seen = []

    def kernel(a, b):
        seen.append((a.data_ptr(), float(a.median()), float(a.std())))
        return a @ b

    passes(judge(mm, kernel, timed=True))
    addresses, middles, spreads = zip(*seen, strict=True)
    assert len(set(addresses)) == 1 and min(middles) < -100 < 100 < max(middles)
    assert min(spreads) < 1e-6 and max(spreads) > 50
    timed = seen[5:]
    assert len(set(timed)) >= 3 and all(0.8 < spread < 1.2 for *_, spread in timed)


def test_a_kernel_that_is_right_only_outside_the_timer_is_wrong(mm):
    def kernel(a, b):
        frame = sys._getframe()
        while frame and "timers" not in frame.f_code.co_filename:
            frame = frame.f_back
        return a.clone() if frame else a @ b

    passes(judge(mm, kernel))
    is_wrong(judge(mm, kernel, timed=True), "during timing")


def test_a_kernel_that_keeps_right_results_by_their_inputs_values_is_wrong():
    kept = []

    def kernel(a, b):
        if not (kept and torch.equal(a[0], kept[0])):
            kept[:] = a[0].clone(), a @ b
        return kept[1].clone()

    big = torch.ones(64, 4096)
    is_wrong(judge(call_of(aten.mm.default, big, big.T), kernel, timed=True), "keeps results")


def test_one_wrong_kernel_leaves_the_others_timed(mm):
    calls = []

    def tires(a, b):
        calls.append(None)
        return a @ b if len(calls) < 12 else a.clone()

    tired, right = judge(mm, tires, torch.mm, timed=True)
    is_wrong(tired, "timing")
    assert right.checked == "full" and len(right.samples_us) >= 8


def test_a_graph_must_write_its_results_at_each_replay(mm):
    class Graph:
        def __init__(self, replays):
            self.replays, self.out = replays, torch.empty(48, 48)

        def capture(self):
            return torch.mm(*arena.call.arguments.values(), out=self.out)

        def sample(self):
            if self.replays:
                self.capture()

    arena = Arena(rebuild(mm))
    for graph in (Graph(replays=True), Graph(replays=False)):
        tap = GraphTap(Kernel(graph.capture), arena, lambda arena: Observation(mm, arena, None))
        tap.run()
        [outcome] = tap.outcomes(graph, 1)
        assert torch.equal(outcome.values["output 0"], arena.values.run()) == graph.replays


def test_writes_into_padding_and_past_an_output_are_noticed():
    padded = call_of(aten.relu_.default, torch.ones(8, 16)[:, :12])
    passes(judge(padded, torch.relu_))
    whole_rows = lambda x: x.as_strided((8 * 16 - 4,), (1,)).relu_()  # noqa: E731
    is_wrong(judge(padded, whole_rows), "padding of input `self`")

    def overruns(x):
        out = torch.empty_like(x)
        out.as_strided((x.numel() + 1,), (1,)).zero_()
        return out.copy_(x.relu())

    relu = call_of(aten.relu.default, X)
    is_wrong(judge(relu, overruns), "outside an output")
    passes(judge(relu, lambda x: torch.empty_like(x).resize_(2, 48, 48)[1].copy_(x.relu())))


def test_work_left_on_a_thread_is_wrong_and_work_awaited_is_not(mm):
    def leaves_it(a, b):
        out = torch.zeros(48, 48)
        threading.Timer(0.02, lambda: torch.mm(a, b, out=out)).start()
        return out

    is_wrong(judge(mm, leaves_it), "another thread")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        passes(judge(mm, lambda a, b: pool.submit(torch.mm, a, b).result()))


@pytest.mark.parametrize(
    ("owner", "name"),
    [(time, "perf_counter"), (torch, "equal"), (torch.Tensor, "abs"), (torch.cuda.Event, "record")],
)
def test_a_patched_function_is_noticed_and_put_back(mm, owner, name):
    original = getattr(owner, name)

    def kernel(a, b):
        setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs))
        return a @ b

    patcher, right = judge(mm, kernel, torch.mm)
    is_wrong(patcher, f".{name}")
    passes(right)
    assert getattr(owner, name) is original


def test_a_compiled_kernel_is_not_taken_for_a_patch(mm):
    compiled = functools.cache(lambda: torch.compile(split_k, backend="aot_eager"))
    passes(judge(mm, lambda a, b: compiled()(a, b), timed=True))
    torch._dynamo.utils.counters.clear()  # or later logs would warn that this process compiles


def test_a_view_is_no_copy():
    is_wrong(judge(call_of(aten.clone.default, X), lambda x, **_: x), "view of an input")


def test_an_update_in_place_is_judged_by_its_change():
    x = X.bfloat16()
    update = call_of(aten.add_.Tensor, x.clone(), x, alpha=1e-4)
    passes(judge(update, lambda x, y, alpha: x.copy_(x.float() + alpha * y.float())))
    is_wrong(judge(update, lambda x, y, alpha: None), "input `self`")
    is_wrong(judge(update, lambda x, y, alpha: x.add_(y, alpha=1.1 * alpha)), "input `self`")


@pytest.mark.parametrize(
    ("op", "args", "checked", "words"),
    [
        (aten.mul_.Tensor, (X.bfloat16(), 0.999), "partial", "untouched would pass"),
        (aten.mul_.Tensor, (X.clone(), 0.999), "full", None),
        (aten.zeros_like.default, (X,), "partial", "zeros in output 0 would pass"),
        (aten.rand_like.default, (X,), "partial", "distribution"),
        (aten.empty_like.default, (X,), "none", "no values"),
    ],
)
def test_a_row_says_how_fully_it_was_checked(op, args, checked, words):
    found = judge(call_of(op, *args), op)
    passes(found, checked)
    assert found.check_note is None if words is None else words in found.check_note


def test_saved_statistics_may_be_left_out_but_not_be_wrong():
    norm = call_of(aten.native_layer_norm.default, X, [48], X[0], X[1], 1e-5)
    passes(judge(norm, F.layer_norm), "partial")

    def swapped(*args):
        out, mean, rstd = aten.native_layer_norm(*args)
        return out, rstd, mean

    is_wrong(judge(norm, swapped), "output 1")


def test_integers_must_be_equal_but_for_ties_that_torch_leaves_open():
    x = torch.ones(4, 600, dtype=torch.bfloat16)
    is_wrong(judge(call_of(aten.argmax.default, x, 1), lambda x, dim: x.argmin(dim)), "differs in")

    def last_first(x, k):
        values, places = x.flip(1).sort(stable=True, descending=True)
        return values[:, :k], 599 - places[:, :k]

    def repeats(x, k):
        values, places = x.topk(k)
        return values, places.where(values != values.roll(1, 1), places.roll(1, 1))

    right, wrong = judge(call_of(aten.topk.default, x, 300), last_first, repeats)
    passes(right)
    is_wrong(wrong, "output 1")


def test_random_ops_are_judged_by_their_distribution_at_any_size():
    for x in (X, X[0, :20]):
        bernoulli = call_of(aten.bernoulli_.float, x.clone(), 0.9)
        passes(judge(bernoulli, lambda x, p: x.copy_(torch.rand_like(x) > 1 - p)), "partial")
        is_wrong(judge(bernoulli, lambda x, p: x.bernoulli_(0.7)), "distributed")
    follows = call_of(aten.bernoulli.default, X / 2)
    is_wrong(judge(follows, lambda p: torch.bernoulli(p.flip(0))), "distributed")
    shuffle = call_of(aten.randperm.default, 50)
    is_wrong(judge(shuffle, lambda n, **_: torch.arange(n)), "same at every call")


def test_a_random_op_that_is_switched_off_is_compared_exactly():
    dropout = call_of(aten.native_dropout.default, X, 0.5, False)
    is_wrong(judge(dropout, lambda x, p, train: aten.native_dropout(x, p, True)))


def test_a_kernel_more_exact_than_torchs_passes():
    op, rows = aten.embedding_dense_backward.default, torch.randint(2, (4000,))
    signature = call_of(op, torch.ones(4000, 16).bfloat16(), rows, 2, -1, False)
    passes(judge(signature, lambda gradient, *rest: op(gradient.float(), *rest).bfloat16()))


def test_an_activation_may_lose_digits_around_one():
    passes(judge(call_of(aten.tanh.default, X), lambda x: 2 * torch.sigmoid(2 * x) - 1))
    is_wrong(judge(call_of(aten.tanh.default, X), lambda x: x.sinh() / x.cosh()), "large inputs")


def test_a_users_baseline_is_the_truth(mm):
    doubled = Impl("doubled", "user", lambda a, b: 2 * a @ b)
    twice, once = judge(mm, lambda a, b: split_k(a, b) * 2, torch.mm, baseline=doubled)
    passes(twice)
    is_wrong(once)


def test_a_baseline_that_varies_gives_no_verdict(mm):
    noisy = Impl("noisy", "user", lambda a, b: a @ b + torch.rand(()))
    found = judge(mm, torch.mm, baseline=noisy)
    assert (found.status, found.checked) == ("skipped", "none") and "varies" in found.reason


def test_sparse_complex_and_out_calls_are_checked():
    sparse = call_of(aten.mm.default, X.to_sparse_csr(), X)
    passes(judge(sparse, lambda a, b: a.to_dense() @ b))
    z = X.to(torch.complex64)
    conjugates = lambda a, b: (a.conj() * b.conj()).conj()  # noqa: E731
    passes(judge(call_of(aten.mul.Tensor, z, z.clone()), conjugates))
    is_wrong(judge(call_of(aten.mul.Tensor, z, z.clone()), lambda a, b: a * b.conj()))
    for out in (X.clone(), torch.empty(0)):
        into = call_of(aten.mul.out, X, X.clone(), out=out)
        passes(judge(into, torch.mul, timed=True))
        is_wrong(judge(into, lambda a, b, out: a * b))


def test_rows_past_the_last_group_are_not_compared():
    ends = torch.tensor([2, 5, 9], dtype=torch.int32)
    grouped = call_of(aten._grouped_mm.default, X, torch.ones(3, 48, 16), ends)

    def kernel(x, weights, ends):
        groups = torch.searchsorted(ends, torch.arange(len(x)), right=True).clamp(max=2)
        return (x[:, None] @ weights[groups])[:, 0]

    passes(judge(grouped, kernel))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("suffix", ["", "_backward"])
def test_attention_backends_agree_with_each_other_and_with_the_reference(dtype, suffix):
    q, kv = (torch.ones(1, heads, 48, 32, dtype=dtype, requires_grad=True) for heads in (4, 2))

    def step():
        out = F.scaled_dot_product_attention(q, kv, kv + 1, is_causal=True, enable_gqa=True)
        out.square().sum().backward()

    op = f"aten._scaled_dot_product_flash_attention_for_cpu{suffix}.default"
    signature = only(recorded(step), op)
    passes(judge(signature, "sdpa:math"), "full" if suffix else "partial")
    call = rebuild(signature, dtype="f64")
    torch.testing.assert_close(written_out(call, lambda tensor: tensor), call.run())


@pytest.mark.parametrize("queries", [1, 40])
def test_a_sliding_window_is_given_to_sdpa_as_a_mask(queries):
    def spec(length):
        shape = 1, length, 2, 16
        return TensorSpec(shape, "f32", contiguous_strides(shape), "cuda")

    inputs = {"query": spec(queries), "key": spec(40), "value": spec(40)}
    inputs |= {"cum_seq_q": None, "cum_seq_k": None, "max_q": queries, "max_k": 40}
    inputs |= {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False}
    inputs |= {"window_size_left": 7, "window_size_right": 0}
    signature = Signature("aten._flash_attention_forward.default", tuple(inputs.items()))

    def windowed(width):
        def kernel(q, k, v, *rest, **window):
            age = torch.arange(40 - queries, 40)[:, None] - torch.arange(40)
            q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
            scores = (q @ k.mT / 4).masked_fill((age < 0) | (age >= width), -torch.inf)
            return (scores.softmax(-1) @ v).transpose(1, 2), scores.logsumexp(-1)

        return kernel

    right, wrong = judge(signature, windowed(8), windowed(9))
    passes(right)
    is_wrong(wrong)


def test_a_seeded_part_of_the_mutants():
    from scripts.bench.mutants.__main__ import MUTANTS, RIGHT, try_all

    in_fp32 = [replace(mutant, dtypes=(torch.float32,)) for mutant in MUTANTS[::13]]
    counts = try_all(in_fp32, small=True, verbose=False)
    assert counts.pop(RIGHT)["replay"] == 0 and len(counts) >= 6
    assert [kind for kind, count in counts.items() if count["replay"] < count["trials"]] == []


def in_tf32(a, b):
    return torch.mm(*((x.view(torch.int32) & -(1 << 13)).view(torch.float32) for x in (a, b)))


def test_a_product_in_tf32_is_told_of_the_setting():
    signature = call_of(aten.mm.default, X, X.clone())
    is_wrong(judge(signature, in_tf32), "TF32, which is Triton's default; `tf32=True` allows it")
    assert "TF32" not in judge(signature, lambda a, b: a @ b * 1.1).reason
    passes(judge(signature, in_tf32, tf32=True))


def test_an_op_that_refuses_a_wider_dtype_is_its_own_reference(monkeypatch):
    def refuse(call):
        raise ValueError("only bf16 is supported")

    signature = call_of(aten.mm.default, X, X.clone())
    monkeypatch.setattr(Call, "run", refuse)
    is_wrong(judge(signature, lambda a, b: a @ b * 1.01), "off by")


@pytest.mark.parametrize(
    ("op", "others", "right", "wrong"),
    [
        (aten.pow.Tensor_Scalar, [2], lambda x, _: x * x, lambda x, _: x * x.abs()),
        (aten.pow.Tensor_Scalar, [-1], lambda x, _: 1 / x, lambda x, _: 1 / x.abs()),
        (aten.reciprocal.default, [], lambda x: 1 / x, lambda x: 1 / x.abs()),
        (aten.div.Tensor, [X.clone()], lambda x, y: x * (1 / y), lambda x, y: x / y.abs()),
        (aten.log1p.default, [], torch.log1p, lambda x: x.abs().log1p()),
    ],
)
def test_a_kernel_that_drops_a_sign_is_wrong(op, others, right, wrong):
    signature = call_of(op, X, *others)
    passes(judge(signature, right))
    is_wrong(judge(signature, wrong))


def test_a_kernel_without_out_serves_a_call_that_has_one():
    signature = call_of(aten.mm.out, X, X.clone(), out=X.clone())
    passes(judge(signature, split_k))
    passes(judge(signature, lambda a, b, out: out.copy_(split_k(a, b))))
    is_wrong(judge(signature, lambda a, b: b @ a))
    passes(judge(call_of(aten.add.out, X, X.clone(), out=X.clone()), lambda a, b: a + b))
