"""Finding fused patterns, storing them, and making their calls again."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import shapelog
from shapelog import ShapeLog
from shapelog.analysis.fusion import savings
from shapelog.capture.patterns.graph import TracedCall
from shapelog.capture.recorder.threads import following_threads
from shapelog.core.ops.regions import is_backward
from shapelog.core.signature import Signature
from shapelog.core.signature.region import Step, variable
from shapelog.query.select import Selected
from shapelog.rebuild.call import op_of, rebuild
from shapelog.rebuild.resolve import CannotRebuild
from shapelog.store.derive import with_column
from shapelog.store.read import read_regions

WIDTH, EPS = 8, 1e-5
HALVES, ALTERNATE = (slice(4), slice(4, 8)), (slice(0, 8, 2), slice(1, 8, 2))


def tensor(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def patterns_in(function, *args):
    with ShapeLog(fused=True) as log:
        result = function(*args)
    found = {s: count for calls in log.logs.regions.values() for s, count in calls.items()}
    return found, result


def constants(signature):
    return {k: v for k, v in signature.inputs if not hasattr(v, "shape")}


def llama(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def gemma(x, w):
    wide = x.float()
    normal = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)
    return (normal * (1 + w.float())).type_as(x)


def in_place(x, w):
    scale = x.float().square().mean(-1, keepdim=True).add_(EPS).rsqrt_()
    return x.clone().mul_(scale).mul_(w)


class Opaque(torch.autograd.Function):
    forward = staticmethod(lambda context, x, w: x * (x * x).mean(-1, True).add(EPS).rsqrt() * w)


def rotate_half(x):
    return torch.cat([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], -1)


def rotate_pairs(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def two_halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def two_columns(x, cos, sin):
    a, b = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).type_as(x)


def pairs_to_halves(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def assigned(first, second, in_place=False):
    def rotate(x, cos, sin):
        result = x if in_place else torch.empty_like(x)
        a = x[..., first].clone() if in_place else x[..., first]
        result[..., first] = a * cos - x[..., second] * sin
        result[..., second] = x[..., second] * cos + a * sin
        return result

    return rotate


def assigned_rotation(x, cos, sin):
    rotated = torch.empty_like(x)
    rotated[..., HALVES[1]] = x[..., HALVES[0]]
    rotated[..., HALVES[0]] = -x[..., HALVES[1]]
    return x * cos + rotated * sin


def assigned_columns(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    pairs = torch.empty(*a.shape, 2, dtype=x.dtype)
    pairs[..., 0], pairs[..., 1] = a * cos - b * sin, b * cos + a * sin
    return pairs.flatten(-2)


def complex_product(x, cos, sin):
    numbers = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(numbers * torch.complex(cos, sin)).flatten(-2).type_as(x)


def tanh_gelu(g):
    return 0.5 * g * (1 + torch.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)))


def norm_inputs():
    return tensor(2, 3, WIDTH), tensor(WIDTH)


def rope_inputs(width, dtype=torch.bfloat16):
    tables = (tensor(3, width, dtype=dtype) for _ in range(2))
    return tensor(2, 3, 4, WIDTH).transpose(1, 2), *tables


def glu_inputs():
    return tensor(3, 2 * WIDTH).chunk(2, -1)


def loss_inputs():
    return tensor(4, WIDTH), torch.tensor([1, 7, 0, 2])


NORM, SCALED = {"eps": EPS}, {"eps": EPS, "offset": 1.0}
PAIRS = {"interleaved": True}
SPELLINGS = {
    "rms_norm": [
        (llama, norm_inputs, NORM),
        (gemma, norm_inputs, SCALED),
        (in_place, norm_inputs, NORM),
        (lambda x, w: F.rms_norm(x, [WIDTH], w, EPS), norm_inputs, NORM),
        (lambda x, w: F.rms_norm(x, [WIDTH], w + 1, EPS), norm_inputs, SCALED),
        (lambda x, w: x / ((x * x).mean(-1, True) + EPS).sqrt() * w, norm_inputs, NORM),
        (lambda x, w: w * x * (EPS + (x**2).sum(2, True) / WIDTH) ** -0.5, norm_inputs, NORM),
        (
            lambda x, w: x * (1 / (x.square().mean(-1) + EPS).sqrt())[..., None] * w,
            norm_inputs,
            NORM,
        ),
        (lambda x, w: x / (x.norm(dim=-1, keepdim=True) / WIDTH**0.5) * w, norm_inputs, {"eps": 0}),
        (lambda x, w: Opaque.apply(x.requires_grad_() * 1, w), norm_inputs, NORM),
    ],
    "rope": [
        (lambda x, c, s: x * c + rotate_half(x) * s, lambda: rope_inputs(WIDTH), {}),
        (lambda x, c, s: s * rotate_pairs(x) + c * x, lambda: rope_inputs(WIDTH), PAIRS),
        (two_halves, lambda: rope_inputs(WIDTH // 2), {}),
        (two_columns, lambda: rope_inputs(WIDTH // 2, torch.float32), PAIRS),
        (complex_product, lambda: rope_inputs(WIDTH // 2, torch.float32), PAIRS),
        (pairs_to_halves, lambda: rope_inputs(WIDTH // 2), PAIRS | {"deinterleave": True}),
        (assigned(*HALVES), lambda: rope_inputs(WIDTH // 2), {}),
        (assigned(*HALVES), lambda: rope_inputs(WIDTH // 2, torch.float32), {}),
        (assigned(*ALTERNATE), lambda: rope_inputs(WIDTH // 2), PAIRS),
        (assigned_rotation, lambda: rope_inputs(WIDTH), {}),
        (assigned_columns, lambda: rope_inputs(WIDTH // 2), PAIRS),
    ],
    "glu": [
        (lambda g, u: F.silu(g) * u, glu_inputs, {}),
        (lambda g, u: u * g * g.sigmoid(), glu_inputs, {}),
        (lambda g, u: (F.silu(g.float()) * u.float()).to(g.dtype), glu_inputs, {}),
        (lambda g, u: F.gelu(g) * u, glu_inputs, {"activation": "gelu"}),
        (lambda g, u: F.gelu(g, approximate="tanh") * u, glu_inputs, {"activation": "gelu_tanh"}),
        (lambda g, u: tanh_gelu(g) * u, glu_inputs, {"activation": "gelu_tanh"}),
    ],
    "cross_entropy": [
        (F.cross_entropy, loss_inputs, {}),
        (lambda z, t: F.nll_loss(z.float().log_softmax(-1), t), loss_inputs, {}),
        *(
            (lambda z, t, options=options: F.cross_entropy(z, t, **options), loss_inputs, options)
            for options in (
                {"ignore_index": 7, "reduction": "sum"},
                {"label_smoothing": 0.1},
                {"reduction": "none", "label_smoothing": 0.25},
            )
        ),
        (
            lambda z, t: F.cross_entropy(z, t, reduction="none"),
            lambda: (tensor(2, WIDTH, 3), torch.randint(WIDTH, (2, 3))),
            {"reduction": "none"},
        ),
    ],
}


@pytest.mark.parametrize(
    ("name", "function", "inputs", "expected"),
    [(name, *spelling) for name, spellings in SPELLINGS.items() for spelling in spellings],
)
def test_a_pattern_is_found_however_it_is_spelt(name, function, inputs, expected):
    given = inputs()
    found, result = patterns_in(function, *given)
    [(signature, count)] = found.items()
    assert (signature.op, count, constants(signature)) == (f"fused.{name}", 1, expected)
    logged = [(spec.shape, spec.strides, spec.itemsize) for spec in signature.input_tensors]
    assert logged == [(tuple(t.shape), t.stride(), t.itemsize) for t in given]

    stored = Signature.parse(signature.op, signature.to_json())
    eps = [expected["eps"]] if name == "rms_norm" else []
    again = op_of(stored).forward(*given, *eps)
    assert stored == signature and again.dtype == result.dtype and torch.equal(again, result)
    assert rebuild(stored).run().isfinite().all()


def layer_norm(x, w):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + EPS) * w


def layer_norm_by_moments(x, w):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x * x).mean(-1, keepdim=True) - mean * mean + EPS) * w


def overwritten_halfway(x, w):
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)
    x[0].zero_()
    return x * scale * w


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (layer_norm, norm_inputs),
        (lambda x, w: layer_norm(x.float(), w), norm_inputs),
        (layer_norm_by_moments, norm_inputs),
        (overwritten_halfway, norm_inputs),
        (lambda x, w: x / (x.pow(2).mean(-1, True).sqrt() + EPS) * w, norm_inputs),
        (lambda x, w: x * (x.pow(2).mean(1, True) + EPS).rsqrt() * w, norm_inputs),
        (lambda x, w: x * (x.pow(2).sum(-1, True) + EPS).rsqrt() * w, norm_inputs),
        (lambda x, w: x * (x.pow(4).mean(-1, True) + EPS).rsqrt() * w, norm_inputs),
        (lambda x, w: x.relu() * (x.pow(2).mean(-1, True) + EPS).rsqrt() * w, norm_inputs),
        (lambda x, c, s: x * c - rotate_half(x) * s, lambda: rope_inputs(WIDTH)),
        (lambda x, c, s: x.relu() * c + rotate_half(x) * s, lambda: rope_inputs(WIDTH)),
        (assigned(slice(4), slice(2, 6)), lambda: rope_inputs(WIDTH // 2)),
        (lambda g, u: g.sigmoid() * u, glu_inputs),
        (lambda g, u: F.silu(g) + u, glu_inputs),
        (lambda g, u: F.silu(g) * u[0], glu_inputs),
        (lambda g, u: F.dropout(F.gelu(g)), glu_inputs),
        (lambda g, u: F.gelu(g) * (u > 0).to(g.dtype), glu_inputs),
        (F.nll_loss, loss_inputs),
        (lambda z, t: F.nll_loss(z.log_softmax(0), t), loss_inputs),
    ],
)
def test_what_only_looks_alike_is_not_reported(function, inputs):
    assert patterns_in(function, *inputs())[0] == {}


def test_a_loss_has_a_linear_form_only_without_a_bias():
    x, target = loss_inputs()
    weight = tensor(9, WIDTH)
    found, loss = patterns_in(lambda: F.cross_entropy(F.linear(x[None], weight).float()[0], target))
    assert [signature.op for signature in found] == ["fused.cross_entropy"]  # a row was picked

    found, loss = patterns_in(lambda: F.cross_entropy(F.linear(x, weight).float(), target))
    linear = {signature.op: signature for signature in found}["fused.linear_cross_entropy"]
    assert torch.equal(op_of(linear).forward(x, weight, target), loss)

    found, _ = patterns_in(lambda: F.cross_entropy(F.linear(x, weight, tensor(9)), target))
    assert [signature.op for signature in found] == ["fused.cross_entropy"]


@pytest.mark.parametrize(
    ("cap", "softcap"),
    [
        (lambda z: (torch.tanh(z / 30) * 30).float(), 30),
        (lambda z: 15 * (z.float() * (1 / 15)).tanh(), 15),
        (lambda z: 30 * torch.sigmoid(z / 7.5), 15),
        (lambda z: 30 * torch.tanh(z / 20), None),
        (lambda z: z / 30, None),
    ],
)
def test_capped_logits_give_the_linear_loss_a_softcap(cap, softcap):
    x, target = loss_inputs()
    weight = 10 * tensor(9, WIDTH)
    found, loss = patterns_in(
        lambda: F.cross_entropy(cap(F.linear(x[None], weight)).view(4, 9), target)
    )
    linear = [signature for signature in found if signature.op == "fused.linear_cross_entropy"]
    assert list(map(constants, linear)) == ([{"softcap": softcap}] if softcap else [])
    assert all(op_of(signature).forward(x, weight, target) == loss for signature in linear)


@pytest.mark.parametrize("parts", [HALVES, ALTERNATE])
def test_a_rotation_in_place_is_found(parts):
    x, cos, sin = rope_inputs(WIDTH // 2)
    [signature], result = patterns_in(assigned(*parts, in_place=True), x.clone(), cos, sin)
    assert torch.equal(op_of(signature).forward(x, cos, sin), result)
    assert [call.op for call in signature.members].count("aten.copy_.default") == 2


def test_the_backward_pass_of_assigned_halves_holds_their_copies():
    x, cos, sin = rope_inputs(WIDTH // 2)
    found, _ = patterns_in(lambda: assigned(*HALVES)(x.requires_grad_(), cos, sin).sum().backward())
    [backward] = filter(is_backward, found)
    assert found[backward] == 1 and "aten.copy_.default" in [call.op for call in backward.members]


SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 50}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "vocab_size": 50}
T5 |= {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3", "t5"])
def test_each_baseline_gives_the_models_own_output(kind):
    config = transformers.AutoConfig.for_model(kind, **(T5 if kind == "t5" else SIZES))
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    model = auto.from_config(config).bfloat16().eval()
    seen = []  # each module's inputs and output, by the end of its name
    for name, module in model.named_modules():
        if "norm" in name:
            torch.nn.init.normal_(module.weight)
        module.register_forward_hook(lambda m, args, out, n=name: seen.append((n, m, args, out)))
    ids = torch.randint(50, (2, 5))
    found, result = patterns_in(lambda: model(input_ids=ids, labels=ids))

    def baseline(name, *args):
        shapes = [tuple(arg.shape) for arg in args if isinstance(arg, torch.Tensor)]
        matching = (s for s in found if [spec.shape for spec in s.input_tensors] == shapes)
        [signature] = [s for s in matching if s.op == f"fused.{name}"]
        return op_of(signature).forward(*args)

    def calls(*endings):
        return [call[1:] for call in seen if call[0].endswith(endings)]

    norms = calls("norm")
    assert len(norms) == sum(n for s, n in found.items() if s.op == "fused.rms_norm") > 0
    for module, [x], output in norms:
        assert torch.equal(baseline("rms_norm", x, module.weight, 1e-6), output)
    mlps = calls("gate_proj", "wi_0"), calls("up_proj", "wi_1"), calls("down_proj", "wo")
    for gate, up, down in zip(*mlps, strict=True):
        assert torch.equal(baseline("glu", gate[2], up[2]), down[1][0])

    [(head, [hidden], logits)] = calls("lm_head")
    target = (ids if kind == "t5" else F.pad(ids[:, 1:], (0, 1), value=-100)).flatten()
    assert baseline("cross_entropy", logits.flatten(0, 1), target) == result.loss
    assert (
        baseline("linear_cross_entropy", hidden.flatten(0, 1), head.weight, target) == result.loss
    )
    if kind == "llama":
        query = calls("q_proj")[0][2].view(2, 5, 4, 8).transpose(1, 2)
        cos, sin = calls("rotary_emb")[0][2]
        rotate = transformers.models.llama.modeling_llama.apply_rotary_pos_emb
        rotated, _ = rotate(query, query, cos, sin)
        assert torch.equal(baseline("rope", query, cos[:, None], sin[:, None]), rotated)


def test_the_backward_pass_counts_only_when_it_runs():
    x, w = tensor(3, WIDTH).requires_grad_(), tensor(WIDTH)

    def train():
        llama(x, w)  # whose gradient nobody asks for
        (x + llama(x, w)).sum().backward()
        checkpoint(llama, x, w, use_reentrant=True).sum().backward()

    found, _ = patterns_in(train)
    counts = {(is_backward(s), s.region.requires_grad): n for s, n in found.items()}
    assert counts == {(False, ("x",)): 3, (False, ()): 1, (True, ("x",)): 2}
    [backward] = filter(is_backward, found)
    # Autograd adds the two uses of the widened input. The residual's addition is not the norm's.
    assert [call.op for call in backward.members].count("aten.add.Tensor") == 1
    call = rebuild(backward)
    x = call.arguments["x"].detach().requires_grad_()
    llama(x, call.arguments["weight"]).backward(call.arguments["grad_output"])
    assert torch.equal(call.run(), x.grad)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_norm_has_one_backward_pass_on_autograds_own_thread(reentrant):
    """A GPU's backward pass has a thread of its own, whose nodes are numbered from 0 again."""
    weight, log = tensor(WIDTH).requires_grad_(), ShapeLog(fused=True)

    def forward():
        x = tensor(3, WIDTH).requires_grad_()
        for _ in range(3):
            x = checkpoint(lambda x: llama(x, weight).sin(), x, use_reentrant=reentrant)
        return x.sum()

    def on_a_new_thread(function):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()

    with log, following_threads(log):
        on_a_new_thread(on_a_new_thread(forward).backward)
    calls = log.logs["fused.rms_norm"]
    assert sum(count for signature, count in calls.items() if is_backward(signature)) == 3


def test_a_long_program_keeps_its_graph_small_and_its_counts_right():
    x, w = norm_inputs()
    with ShapeLog(fused=True) as log:
        for _ in range(300):
            x = x + llama(x, w)
        gc.collect()
        assert sum(type(item) is TracedCall for item in gc.get_objects()) < 300
    assert log.logs["fused.rms_norm"].total() == 300


def step():
    x, w = (t.requires_grad_() for t in norm_inputs())
    for _ in range(3):
        y = llama(x, w)
    F.cross_entropy((F.silu(y) * x).flatten(0, 1), torch.arange(6)).backward()


@pytest.fixture
def logs(tmp_path):
    with ShapeLog(tmp_path / "logs" / "mine.parquet", fused=True):
        step()
    return tmp_path / "logs"


def test_patterns_leave_every_sum_unchanged(logs, tmp_path, cli):
    with ShapeLog(tmp_path / "plain" / "mine.parquet"):
        step()
    plain = tmp_path / "plain"
    pd.testing.assert_frame_equal(
        pd.read_parquet(logs).query("count > 0").reset_index(drop=True), pd.read_parquet(plain)
    )
    assert shapelog.open_logs(logs) == shapelog.open_logs(plain)
    for command in (["show"], ["show", "all"], ["show", "*r*"], ["estimate", "--on", "h100"]):
        with_patterns, without = (cli(*command, "--logs", f, "--json") for f in (logs, plain))
        assert with_patterns.rows == without.rows != []
    assert cli("show", "fused", "--logs", plain, "--json").rows == []


def test_show_ranks_patterns_by_what_fusing_saves(logs, cli):
    rows = cli("show", "fused", "--logs", logs, "--on", "h100", "--by", "time", "--json").rows
    assert [(row["op"], row["count"]) for row in rows[:1]] == [("fused.rms_norm", 3)]
    assert {row["op"] for row in rows[1:]} == {"fused.glu", "fused.cross_entropy"}
    assert all(0 < row["fused_us"] < row["estimated_us"] and row["requires_grad"] for row in rows)

    calls = cli("show", "all", "--logs", logs, "--on", "h100", "--json").rows
    each_us = {row["id"]: row["estimated_us"] for row in calls}
    [norm] = shapelog.open_logs(logs)["fused.rms_norm"]
    assert len(norm.members) == 8
    assert rows[0]["estimated_us"] == pytest.approx(sum(each_us[call.id] for call in norm.members))

    [backward] = cli("show", norm.id[:8], "--phase", "backward", "--logs", logs, "--json").rows
    assert (backward["phase"], backward["count"]) == ("backward", 1)
    assert "gradients flow to: x, weight" in cli("show", norm.id[:8], "--logs", logs).out
    assert "saves" in cli("show", "fused.*", "--logs", logs).out


def test_a_patterns_speedup_saves_its_share_of_the_step(logs, cli):
    flags = "--logs", logs, "--on", "h100", "--json"
    passes = cli("show", "fused.rms_norm", "--phase", "forward,backward", *flags).rows
    eager_us = sum(row["count"] * row["estimated_us"] for row in passes)
    [step] = cli("estimate", "--speedup", "fused.rms_norm=4", *flags).rows
    assert step["time_us"] / step["speedup"] == pytest.approx(step["time_us"] - 0.75 * eager_us)
    [step] = cli("estimate", "--speedup", "all=2", *flags).rows
    assert step["speedup"] == pytest.approx(2)


def test_patterns_are_priced_on_a_variant_of_a_card(logs):
    patterns = read_regions(logs)
    patterns = with_column(patterns, "gpu", ["NVIDIA H100 PCIe"] * patterns.num_rows)
    selected = Selected(logs, patterns, [])
    found = savings(selected, list(selected.call_stats()))
    assert {saving.stats.card for saving in found} == {"NVIDIA H100 PCIe"}
    assert all(0 < saving.fused_us <= saving.eager_us for saving in found)


def test_patterns_move_with_their_file_and_a_copy_counts_once(logs, cli):
    (logs / "copy.parquet").write_bytes((logs / "mine.parquet").read_bytes())
    for place in (logs, logs / "copy.parquet"):
        [row] = cli("show", "fused.rms_norm", "--logs", place, "--json").rows
        assert row["count"] == 3


def test_construct_input_gives_a_fused_functions_arguments(logs):
    [arguments] = shapelog.construct_input(shapelog.open_logs(logs), "fused.rms_norm")
    assert list(arguments) == ["x", "weight", "eps"] and arguments["x"].shape == (2, 3, WIDTH)


@pytest.mark.parametrize(
    "step",
    [
        Step("t0", "save", (variable("x"), "stolen.pt")),
        Step("t0", "neg", (variable("x"),), (("out", variable("x")),)),
        Step("t0", "neg", (variable("absent"),)),
        Step("import os; t0", "neg", (variable("x"),)),
    ],
)
def test_a_log_cannot_add_code(step):
    [signature] = patterns_in(llama, *norm_inputs())[0]
    with pytest.raises(CannotRebuild, match="the steps of"):
        rebuild(replace(signature, region=replace(signature.region, steps=(step,))))
