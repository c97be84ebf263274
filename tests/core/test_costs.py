import math
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.attention.flex_attention
import torch.nn.functional as F
from helpers import hf_model, only, recorded
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from shapelog._torch import internals
from shapelog.core.ops import FAMILIES, count_bytes, count_flops, named_sizes, traits
from shapelog.core.ops.brief import brief
from shapelog.core.ops.cost import Costs
from shapelog.core.ops.families import family_record
from shapelog.core.ops.members import OpSet
from shapelog.core.signature import Opaque, Signature, TensorSpec, contiguous_strides
from shapelog.interop.binding import bind
from shapelog.rebuild.resolve import find_op
from shapelog.store.derive import derive
from shapelog.store.log_file import open_log
from shapelog.store.migrate import is_outdated
from shapelog.store.places import reference_folder
from shapelog.store.schema import COST_COLUMNS

aten = torch.ops.aten
IS_NEWEST_TORCH = torch.__version__ >= "2.14"
if IS_NEWEST_TORCH:
    import torch.nn.attention.varlen


def spec(*shape, dtype="bf16"):
    return TensorSpec(shape, dtype, contiguous_strides(shape), "cuda")


def call(op, *outputs, **inputs):
    return Signature(op if "." in op else f"aten.{op}.default", tuple(inputs.items()), outputs)


@pytest.fixture(scope="module")
def torchs_ops():
    """Every overload that the dispatcher has, by our name for it."""
    names = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names())
    ops = (find_op(name if name.count(".") == 2 else f"{name}.default") for name in names)
    return {str(op): op for op in ops if op is not None}


@pytest.mark.skipif(not IS_NEWEST_TORCH, reason="an older torch lacks some of the ops")
def test_each_name_in_a_family_or_trait_matches_a_real_op(torchs_ops):
    import shapelog.core.ops

    modules = [
        module for module in vars(shapelog.core.ops).values() if type(module) is type(traits)
    ]
    sets = [value for m in modules for value in vars(m).values() if isinstance(value, OpSet)]
    sets += [family.members for family in FAMILIES.values()]
    without_overloads = "higher_order.flex_attention", "triton.any_kernel", "fused.rms_norm"
    without_overloads += "region.Mlp", "inductor.cpp_fused_add", "inductor.triton_spl_fused_cumsum"
    inductors = [f"triton.triton_{kind}_fused_add_0" for kind in ("poi", "per", "red", "for")]
    inductors += [name.replace("triton.", "inductor.") for name in inductors]
    real = [*torchs_ops, *without_overloads, *inductors, str(torch.ops.prim.device.default)]
    unmatched = []
    for name in {name for ops in sets for name in ops.names}:
        stem = max(name.replace("::", "*").replace("?", "*").replace(".", "*").split("*"), key=len)
        single = OpSet(name)
        if not any(op in single for op in real if stem in op):
            unmatched.append(name)
    assert not unmatched and traits.OVERWRITES_SELF in sets, " ".join(unmatched)


def test_out_variants_are_those_that_torch_has(torchs_ops):
    def has_out(op):
        return any(p.written and p.keyword_only for p in internals.parameters(op))

    ops = {n: op for n, op in torchs_ops.items() if n.startswith("aten.") and "fbgemm" not in n}
    # A composite op is split up before any mode sees it.
    ops = {name: op for name, op in ops.items() if not internals.is_composite(op, "CPU")}
    assert [name for name, op in ops.items() if has_out(op) != (name in traits.OUT_VARIANTS)] == []


def example(op, family):
    """A call with the names and types of the op's own schema."""
    by_family = {
        "gemm": spec(4, 4),
        "conv": spec(4, 4, 4, 4, 4) if "3d" in op else spec(4, 4, 4, 4),
        "sdpa": spec(4, 4, 4, 4),
        "rnn": spec(4, 4, 4),
    }
    tensor = spec(4, 4, 4) if "tbc" in op else by_family[family]
    by_type = {"Tensor": tensor, "int": 1, "List[int]": (1,), "List[bool]": (True,), "bool": False}
    arguments = {}
    for parameter in internals.parameters(find_op(op)):
        if parameter.required or parameter.name == "offs":
            arguments[parameter.name] = (
                tensor if parameter.name == "offs" else by_type.get(parameter.type)
            )
    return bind(op, (), arguments, 1).signature


def test_every_op_of_the_heavy_families_has_sizes_and_flops(torchs_ops):
    families = {op: family_record(op).name for op in torchs_ops}
    heavy = {op: name for op, name in families.items() if name in ("gemm", "conv", "sdpa", "rnn")}
    lacking = []
    for op, family in heavy.items():
        signature = example(op, family)
        flops = count_flops(signature)
        multiplies = "_cell" not in op  # a fused cell's products are separate GEMMs
        if not named_sizes(signature) or flops is None or (flops > 0) != multiplies:
            lacking.append(op)
        assert brief(signature).endswith("bf16")
    assert lacking == [] and len(heavy) > 100


def test_an_argument_that_an_import_lost_gives_no_cost_and_no_error(torchs_ops):
    whole = example("aten.convolution.default", "conv")
    for lost in (Opaque("lost"), (), (0,)):
        inputs = tuple({**whole.arguments, "stride": lost}.items())
        assert count_flops(replace(whole, inputs=inputs)) is None
    for op in torchs_ops:
        if family_record(op).flops:
            assert count_flops(call(op, arg0=spec(4, 4))) in (None, 0)


@pytest.mark.parametrize(
    ("left", "right", "mnk"),
    [
        ((96, 16), (8, 16, 32), (96, 32, 16)),  # tokens by experts
        ((8, 12, 16), (8, 16, 32), (96, 32, 16)),
        ((16, 96), (96, 32), (16, 32, 96)),  # the experts' gradient
        ((8, 32, 16), (16, 96), (32, 96, 16)),
    ],
)
@pytest.mark.parametrize("op", ["_grouped_mm", "_scaled_grouped_mm"])
def test_grouped_products(op, left, right, mnk):
    signature = call(op, self=spec(*left), mat2=spec(*right), offs=spec(8, dtype="i32"))
    sizes = named_sizes(signature)
    assert (sizes["m"], sizes["n"], sizes["k"], sizes["groups"]) == (*mnk, 8)
    assert count_flops(signature) == 2 * math.prod(mnk)


def test_an_expert_without_rows_is_not_read():
    signature = call("_grouped_mm", spec(2, 32), self=spec(2, 16), mat2=spec(8, 16, 32))
    assert count_bytes(signature) == 2 * (2 * 16 + 2 * 16 * 32 + 2 * 32)


def test_quantised_products():
    x, fp4 = spec(3, 128), "f4e2m1fnx2"
    int4 = spec(8, 1, 32, 4, dtype="i32")
    signatures = [
        call("_weight_int4pack_mm", self=x, mat2=int4, qScaleAndZeros=spec(4, 64, 2)),
        call("_weight_int8pack_mm", self=x, mat2=spec(64, 128, dtype="i8"), scales=spec(64)),
        call("_scaled_mm_v2", self=spec(3, 64, dtype=fp4), mat2=spec(64, 64, dtype=fp4)),
    ]
    assert list(map(count_flops, signatures)) == [2 * 3 * 64 * 128] * 3


def test_the_backends_convolutions_cost_what_convolution_does():
    x, steps = spec(2, 6, 9, 9), {"stride": (2, 2), "padding": (1, 1)}
    depthwise = call("_conv_depthwise2d", self=x, weight=spec(6, 1, 3, 3), **steps)
    transposed = call("slow_conv_transpose2d", self=x, weight=spec(6, 4, 3, 3), **steps)
    tbc = call("conv_tbc", self=spec(9, 2, 6), weight=spec(3, 6, 4), pad=1)
    assert (named_sizes(depthwise)["groups"], named_sizes(transposed)["out_channels"]) == (6, 4)
    assert count_flops(depthwise) == 2 * (2 * 6 * 5 * 5) * 9
    assert count_flops(transposed) == 2 * (2 * 6 * 9 * 9) * 4 * 9
    assert count_flops(tbc) == 2 * (2 * 4 * 9) * 6 * 3


@pytest.mark.parametrize("lengths", [[5, 5, 5], [3, 9], [2, 8, 2, 2]])
@pytest.mark.parametrize("op", ["aten._flash_attention_forward", "aten._flash_attention_backward"])
def test_packed_attention_agrees_with_torch(op, lengths):
    packed = torch.empty(sum(lengths), 4, 16)
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    arguments = dict.fromkeys(("query", "key", "value"), packed)
    arguments |= {"cum_seq_q": offsets, "cum_seq_k": offsets}
    arguments |= dict.fromkeys(("max_q", "max_k"), max(lengths))
    if "backward" in op:
        arguments |= dict.fromkeys(("grad_out", "out", "logsumexp"), packed)
    expected = flop_registry[getattr(aten, op.removeprefix("aten."))](**arguments)
    specs = {k: spec(*v.shape) if torch.is_tensor(v) else v for k, v in arguments.items()}
    signature = call(f"{op}.default", **specs)
    assert count_flops(signature) == expected
    assert [named_sizes(signature)[n] for n in ("batch", "heads")] == [len(lengths), 4]


def test_every_layout_of_attention_has_the_same_sizes():
    def attention(op, query, key, **more):
        return call(op, query=spec(*query), key=spec(*key), value=spec(*key), **more)

    offsets = spec(3, dtype="i32")
    signatures = [
        attention("_cudnn_attention_forward", (2, 4, 5, 8), (2, 1, 7, 8)),
        attention("higher_order.flex_attention", (2, 4, 5, 8), (2, 1, 7, 8)),
        attention("_flash_attention_forward", (2, 5, 4, 8), (2, 7, 1, 8)),
        attention(
            "torch_attn._varlen_attn.default",
            (10, 4, 8),
            (14, 1, 8),
            cu_seq_q=offsets,
            max_q=5,
            max_k=7,
        ),
        attention(
            "_efficient_attention_forward",
            (1, 10, 4, 8),
            (1, 14, 1, 8),
            cu_seqlens_q=offsets,
            max_seqlen_q=5,
            max_seqlen_k=7,
        ),
    ]
    for signature in signatures:
        sizes = named_sizes(signature)
        assert [sizes[n] for n in ("batch", "heads", "kv_heads", "q_len", "kv_len")] == [
            2,
            4,
            1,
            5,
            7,
        ]
        assert count_flops(signature) == 4 * 2 * 4 * 5 * 7 * 8


@given(st.integers(1, 9), st.integers(1, 9), st.integers(-1, 9), st.booleans())
def test_attention_executes_only_the_scores_that_its_mask_shows(q_len, kv_len, left, causal):
    tensors = {"query": spec(1, q_len, 1, 1), "key": spec(1, kv_len, 1, 1)}
    tensors["value"] = tensors["key"]
    flash = call("_flash_attention_forward", **tensors, is_causal=causal, window_size_left=left)
    shown, shift = torch.ones(q_len, kv_len), kv_len - q_len
    shown = shown.tril(shift) if causal else shown
    shown = shown.triu(shift - left) if left >= 0 else shown
    assert (count_flops(flash), Costs(flash, {}).executed_flops) == (
        4 * q_len * kv_len,
        4 * shown.sum(),
    )
    top_left = call("_efficient_attention_forward", **tensors, custom_mask_type=1)
    assert Costs(top_left, {}).executed_flops == 4 * torch.ones(q_len, kv_len).tril().sum()


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [("RNN", 1, {}), ("GRU", 3, {"bidirectional": True}), ("LSTM", 2, {"proj_size": 3})],
)
def test_a_cudnn_rnn_costs_what_torch_counts_step_by_step(kind, mode, options):
    module = getattr(torch.nn, kind)(6, 8, num_layers=2, batch_first=True, **options).double()
    with FlopCounterMode(display=False) as counter:
        module(torch.ones(2, 5, 6).double())  # which no fused kernel takes
    arguments = {"input": spec(2, 5, 6), "hx": spec(2, 2, 8), "mode": mode, "hidden_size": 8}
    arguments |= {"num_layers": 2, "batch_first": True, **options}
    forward = call("_cudnn_rnn", **arguments)
    backward = call("_cudnn_rnn_backward", **arguments, grad_output=None, output_mask=(True,) * 4)
    assert count_flops(forward) == counter.get_total_flops() == count_flops(backward) / 2
    assert (named_sizes(forward)["batch"], named_sizes(forward)["steps"]) == (2, 5)


def test_a_recorded_lstm_multiplies_each_token_by_each_weight():
    module = torch.nn.LSTM(6, 8, num_layers=2, batch_first=True, bidirectional=True)
    calls = [
        item for counts in recorded(module, torch.ones(2, 5, 6)).values() for item in counts.items()
    ]
    weights = sum(weight.numel() for weight in module.parameters() if weight.dim() == 2)
    assert sum((count_flops(s) or 0) * count for s, count in calls) == 2 * 10 * weights


def adamw():
    state = [[torch.ones(100)] for _ in range(4)]
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 0.1}
    aten._fused_adamw_(*state, [], [torch.ones(())], **settings, amsgrad=False, maximize=False)


def ones(*shape):
    return torch.ones(*shape, requires_grad=True)


ROWS = torch.tensor([1, 3])
# The call, and the 4-byte words that it must move. An index takes two.
TRAFFIC = {
    "nll_loss_forward": (lambda: F.nll_loss(ones(2, 500), ROWS), 2 + 4 + 2),
    "nll_loss_backward": (lambda: F.nll_loss(ones(2, 500), ROWS).backward(), 1 + 4 + 1 + 1000),
    "sum": (lambda: ones(199).unfold(0, 100, 1).sum(), 199 + 1),
    "avg_pool2d_backward": (lambda: F.avg_pool2d(ones(1, 4, 4), 4).backward(), 1 + 16),
    "max_pool2d_with_indices_backward": (lambda: F.max_pool2d(ones(1, 4, 4), 4).backward(), 3 + 16),
    "add": (lambda: torch.add(torch.ones(9), torch.ones(9), out=torch.ones(9)), 27),
    "max": (lambda: torch.max(torch.ones(2, 9), 1, out=(torch.ones(2), ROWS.clone())), 18 + 6),
    "normal_": (lambda: torch.ones(9).normal_(), 9),
    "_fused_adamw_": (adamw, 4 * 100 + 1 + 3 * 100),
    "_foreach_copy_": (lambda: aten._foreach_copy_([torch.ones(9)], [torch.ones(9)]), 18),
    "addmm": (lambda: torch.addmm(ones(2, 2), ones(2, 3), ones(3, 2), beta=0), 6 + 6 + 4),
    "embedding": (lambda: F.embedding(ROWS, ones(500, 8)), 4 + 16 + 16),
    "index_select": (lambda: ones(500, 8).index_select(0, ROWS), 4 + 16 + 16),
    "index_copy_": (lambda: torch.ones(500, 8).index_copy_(0, ROWS, torch.ones(2, 8)), 4 + 32),
    "index_put_": (lambda: torch.ones(500, 8).index_put_((ROWS,), torch.ones(()), True), 5 + 32),
    "empty": (lambda: torch.empty(9), 0),
}


@pytest.mark.parametrize("name", TRAFFIC)
def test_bytes_are_the_least_traffic(name):
    step, words = TRAFFIC[name]
    logs = recorded(step)
    [op] = [op for op in logs if op.split(".")[1] == name]
    assert count_bytes(only(logs, op)) == 4 * words


@pytest.mark.parametrize("path", sorted(reference_folder().glob("*.parquet")), ids=lambda p: p.stem)
def test_the_reference_logs_hold_what_todays_rules_give(path):
    """If a rule has changed, raise RULES_VERSION and run `scripts.reference.merge --migrate`."""
    with open_log(path) as (file, header):
        assert not is_outdated(file.schema_arrow, header)
    rows = pq.read_table(path, columns=["op", "args", "user_costs", *COST_COLUMNS])
    last_of_each_op = {op: index for index, op in enumerate(rows["op"].to_pylist())}
    sample = rows.take([*last_of_each_op.values(), *range(0, len(rows), 200)])
    assert derive(path, sample, COST_COLUMNS).to_pylist() == sample.to_pylist()


@pytest.mark.process
@pytest.mark.simulated_gpu
def test_mixtrals_products_are_led_by_its_experts(cli, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_local_experts": 8}
    model = hf_model(
        tmp_path / "mixtral",
        model_type="mixtral",
        architectures=["MixtralForCausalLM"],
        num_hidden_layers=2,
        **sizes,
    )
    harvested = cli("harvest", "--models", model, "--mode", "eval", "--device", "sim:h100")
    assert harvested.status == 0, harvested
    first = cli("show", "gemm", "--by", "flops", "--json").rows[0]
    assert {first["n"], first["k"]} in ({4096, 14336}, {4096, 2 * 14336})
