"""Triton kernels without a GPU, and calls that are too large to check whole."""

import functools

import pytest
import torch
from helpers import ROOT

import shapelog
from shapelog.core.ops import named_sizes
from shapelog.rebuild.reduce import reductions

triton = pytest.importorskip("triton")
tl = triton.language
from triton.language.extra import libdevice  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from scripts.bench.mutants.on_gpu import MUTANTS  # noqa: E402
from scripts.bench.triton_mutants import verdict  # noqa: E402


def logged(call, dtype=torch.bfloat16):
    with shapelog.ShapeLog("call.parquet", "mm,tanh,_to_copy") as log:
        call(functools.partial(torch.empty, dtype=dtype, device="meta"))
    [[signature]] = log.logs.values()
    return signature


def checked(kernel, **options):
    options = {"device": "cpu", "check_only": True, "in_process": True} | options
    return shapelog.benchmark("all", kernel, logs="call.parquet", **options).iloc[-1]


@triton.heuristics({"block": lambda args: triton.next_power_of_2(args["count"])})
@triton.jit
def tanh_kernel(x, y, count, form: tl.constexpr, block: tl.constexpr):
    places = tl.arange(0, block)
    values = tl.load(x + places, places < count.to(tl.int64)).to(tl.float32)
    if form == "libdevice":
        values = libdevice.tanh(values)
    elif form == "assembly":
        text: tl.constexpr = "tanh.approx.f32 $0, $1;"
        values = tl.inline_asm_elementwise(text, "=f,f", [values], tl.float32, True, 1)
    else:
        values = values.to(tl.float8e4nv).to(tl.float32)
    tl.store(y + places, values, places < count)


def tanh(x, form="libdevice", y=None):
    y = torch.empty_like(x) if y is None else y
    tanh_kernel[(1,)](x, y, x.numel(), form)
    return y


@triton.jit
def described_kernel(x, y):
    place = tl.program_id(0) * 16
    y.store([place, 0], libdevice.tanh(x.load([place, 0]).to(tl.float32)).to(tl.bfloat16))


def described(x):
    y = torch.empty_like(x)
    descriptors = (TensorDescriptor.from_tensor(tensor, [16, 64]) for tensor in (x, y))
    described_kernel[(triton.cdiv(len(x), 16),)](*descriptors)
    return y


@pytest.mark.parametrize("kernel", [tanh, described])
def test_libdevice_heuristics_and_descriptors_work_in_bf16(kernel):
    logged(lambda new: new(20, 64).tanh())
    row = checked(kernel)
    assert (row.status, row.checked) == ("ok", "full")
    [build] = row.compiled
    assert build["registers"] > 0 and not build["tensor_cores"]


def test_what_the_interpreter_cannot_run_is_skipped():
    logged(lambda new: new(20, 64).tanh())
    row = checked(functools.partial(tanh, form="assembly"))
    assert row.status == "skipped" and "inline assembly" in row.reason


def test_a_kernel_for_a_later_card_fails_only_on_a_card_that_was_named():
    logged(lambda new: new(20, 64).tanh())
    row = checked(functools.partial(tanh, form="fp8"), on="a100")
    assert row.status == "failed" and "does not compile for the a100" in row.reason


def test_overwriting_an_input_is_wrong_unless_it_is_allowed():
    logged(lambda new: new(20, 64).tanh())
    row = checked(lambda x: tanh(x, y=x))
    assert row.status == "wrong" and "overwrites" in row.reason
    assert checked(lambda x: tanh(x, y=x), overwrites="self").status == "ok"


def test_a_reduced_call_keeps_its_layout_and_remainders_and_tries_each_dimension_whole():
    signature = logged(lambda new: new(131_088, 4096) @ new(16_032, 4096).T)
    first, *others = (named_sizes(each.call) for each in reductions(signature))
    assert [first[name] % 128 for name in "mnk"] == [16, 32, 0] and first["trans_b"]
    longest = [max(sizes[name] for sizes in others) for name in "mnk"]
    assert longest == [131_088, 16_032, 4096]


def test_a_fault_at_large_m_shows_in_a_reduced_check():
    logged(lambda new: new(65_536, 8192) @ new(8192, 16_384))
    row = checked(lambda a, b: a @ b * (len(a) <= 4096))
    assert (row.status, row.checked) == ("wrong", "reduced")


def test_a_kernel_that_needs_whole_tiles_is_not_blamed_for_the_shrinking():
    def tiled(a, b):
        assert len(a) % 256 == b.size(1) % 256 == 0
        return a @ b

    logged(lambda new: new(65_536, 8192) @ new(8192, 16_384))
    row = checked(tiled)
    assert (row.status, row.checked) == ("ok", "reduced")


@pytest.mark.process
@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("product: has a choice that the tuner drops", "ok", ""),
        ("product: stores with int32 offsets", "wrong", "int32, in product_kernel at on_gpu.py:"),
        ("product: takes too much shared memory", "failed", "786,432 bytes"),
        ("product: assumes a tile of 64", "wrong", "'tile_k': 32"),
        ("product: keeps rows in 16 bits", "wrong", "reduced to 70008x"),
        ("softmax: has its rows on the second axis", "failed", "65,535"),
        ("add: has no mask", "wrong", "it reads byte"),
        ("add: reads its neighbour's result", "wrong", "another program"),
    ],
)
def test_mistakes_that_need_a_gpu_and_a_real_size(name, status, words, tmp_path):
    [mutant] = (mutant for mutant in MUTANTS if mutant.name == name)
    found, reason = verdict(mutant, tmp_path)
    assert found == status and words in str(reason)


@pytest.mark.process
def test_the_example_attention_passes_both_passes_of_a_real_model(cli):
    flags = "--logs=reference", "--models=llama3_8b", "--mode=train", "--seq-len=4096", "--tp=8"
    impl = f"--impl=sdpa:{ROOT}/examples/triton_attention.py:attention"
    done = cli("replay", "sdpa", *flags, impl, "--check-only", "--json")
    mine = [row for row in done.rows if row["position"]]
    assert [(row["status"], row["checked"]) for row in mine] == [("ok", "reduced")] * 2
    assert all(build["tensor_cores"] for row in mine for build in row["compiled"])


@pytest.mark.process
def test_a_bare_replay_on_a_cpu_fits_one_screen_and_says_what_to_do_next(cli):
    if torch.cuda.is_available():
        pytest.skip("a GPU times everything")
    done = cli("replay", "aten.mm")
    lines = done.out.splitlines()
    ranks = [int(line.split()[0]) for line in lines[1:6]]
    assert done.status == 0 and ranks == [1, 2, 3, 4, 5]
    assert len(lines) + len(done.err.splitlines()) <= 24
    assert lines[-1].strip().startswith("shapelog replay aten.mm --top 10 --check-only")
