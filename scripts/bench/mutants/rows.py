"""Norms, softmax, losses, reductions and dropout."""

import math

import torch

from scripts.bench.mutants.subject import (
    BOUNDS,
    FORMULA,
    INDEXING,
    PRECISION,
    RANDOMNESS,
    RANGE,
    RIGHT,
    Subject,
    recorded,
    widened,
)

aten = torch.ops.aten


def _activations(dtype, small):
    """BERT's, for one sequence."""
    return torch.ones(1, 20 if small else 512, 768, dtype=dtype)


def _total(variant, x, dim):
    if variant == "drops the last term":
        x = x.narrow(dim, 0, x.size(dim) - 1)
    if variant == "sums in reverse":
        x = x.flip(dim)
    if variant == "sums one by one":
        return x.cumsum(dim).narrow(dim, -1, 1)
    if variant == "accumulates in bf16":
        total = torch.zeros((), dtype=torch.bfloat16)
        for part in x.split(max(x.size(dim) // 256, 1), dim):
            total = total + part.sum(dim, keepdim=True).bfloat16()
        return total.float()
    return x.sum(dim, keepdim=True)


def _statistics(variant, x, dim, eps):
    """The mean, the variance and the reciprocal of the deviation."""
    count = x.size(dim)
    mean = _total(variant, x, dim) / (1024 if variant == "divides by the padded length" else count)
    variance = _total(variant, (x - mean).square(), dim) / count
    if variant == "Welford":
        variance, mean = torch.var_mean(x, dim, correction=0, keepdim=True)
    if variant == "one-pass variance":
        variance = x.square().mean(dim, keepdim=True) - mean.square()
    if variant == "unbiased variance":
        variance = variance * count / (count - 1)
    if variant == "adds eps after the root":
        return mean, variance, 1 / (variance.sqrt() + eps)
    eps = {"ignores eps": 0, "has its own eps": 1e-6}.get(variant, eps)
    return mean, variance, (variance + eps).rsqrt()


def layer_norm_call(dtype, small):
    weight, bias = torch.ones(768, dtype=dtype), torch.ones(768, dtype=dtype)
    x = _activations(dtype, small)
    return recorded(aten.native_layer_norm.default, x, [768], weight, bias, 1e-5)


def layer_norm(variant, x, shape, weight, bias, eps):
    dtype = x.dtype
    x, weight, bias = widened(variant, x, weight, bias)
    mean, variance, rstd = _statistics(variant, x, -1, eps)
    if variant == "uses the previous row's mean":
        mean = mean.roll(1, 1)
    normal = (x if variant == "does not centre" else x - mean) * rstd
    if variant == "rounds before the weight":
        normal = normal.to(dtype)
    out = (normal * weight + (0 if variant == "ignores the bias" else bias)).to(dtype)
    if variant == "returns only its output":
        return out
    return out, mean.float(), (variance if variant == "saves the variance" else rstd).float()


def layer_norm_backward_call(dtype, small):
    x, weight = _activations(dtype, small), torch.ones(768, dtype=dtype)
    _, mean, rstd = aten.native_layer_norm(x, [768], weight, weight, 1e-5)
    arguments = x.clone(), x, [768], mean, rstd, weight, weight.clone(), [True] * 3
    return recorded(aten.native_layer_norm_backward.default, *arguments)


def layer_norm_backward(variant, d_out, x, shape, mean, rstd, weight, bias, wanted):
    dtype = x.dtype
    d_out, x, mean, rstd, weight = widened(variant, d_out, x, mean, rstd, weight)
    normal = (x - mean) * rstd
    scaled = d_out if variant == "ignores the weight" else d_out * weight
    shift = 0 if variant == "omits the mean's gradient" else scaled.mean(-1, keepdim=True)
    d_x = rstd * (scaled - shift - normal * (scaled * normal).mean(-1, keepdim=True))
    sums = (_total(variant, terms, 1).flatten() for terms in (d_out * normal, d_out))
    return tuple(tensor.to(dtype) for tensor in (d_x, *sums))


def batch_norm_call(dtype, small):
    """From ResNet-50's last stage."""
    channels = 16 if small else 512
    x, vectors = (
        torch.ones(8, channels, 7, 7, dtype=dtype),
        [torch.ones(channels) for _ in range(4)],
    )
    return recorded(aten.native_batch_norm.default, x, *vectors, True, 0.1, 1e-5)


def batch_norm(variant, x, weight, bias, running_mean, running_var, training, momentum, eps):
    [by_channel] = widened(variant, x.transpose(0, 1).flatten(1))
    count = by_channel.size(1)
    mean, variance, rstd = (s.flatten() for s in _statistics(variant, by_channel, 1, eps))
    if variant == "swaps the momentum":
        momentum = 1 - momentum
    if variant != "leaves the running statistics":
        running_mean.lerp_(mean.float(), momentum)
        running_var.lerp_(variance.float() * count / (count - 1), momentum)
    gain = (rstd * weight)[:, None, None]
    if variant == "folds the mean into the bias":
        out = x * gain + (bias[:, None, None] - mean[:, None, None] * gain)
    else:
        out = (x - mean[:, None, None]) * gain + bias[:, None, None]
    return out.to(x.dtype), mean.float(), rstd.float()


def _logits(dtype, small):
    """GPT-2's, for 16 tokens."""
    return torch.ones(16, 1001 if small else 50257, dtype=dtype)


def softmax_call(dtype, small):
    scores = torch.ones(1, 1 if small else 12, 197, 197, dtype=dtype)  # ViT's
    return recorded(aten._softmax.default, scores, -1, False)


def log_softmax_call(dtype, small):
    return recorded(aten._log_softmax.default, _logits(dtype, small), -1, False)


def _shifted_and_total(variant, x):
    [x] = widened(variant, x)
    top = x.amax(-1, keepdim=True)
    if variant == "subtracts no max":
        top = 0
    if variant == "starts the max at 0":
        top = top.clamp(min=0)
    if variant == "subtracts the global max":
        top = x.max()
    if variant == "clamps in place of the max":
        x, top = x.clamp(-80, 80), 0
    shifted = x - top
    powers = torch.exp2(shifted * math.log2(math.e)) if variant == "exp2" else shifted.exp()
    total = _total(variant, powers, -1)
    if variant == "counts padding as zeros":
        total = total + (-top).exp()
    return shifted, total


def softmax(variant, x, dim, half_to_float):
    if variant == "normalises the wrong axis":
        return x.softmax(-2)
    shifted, total = _shifted_and_total(variant, x)
    if variant == "through logsumexp":
        return (shifted - total.log()).exp().to(x.dtype)
    if variant == "approximates exp":
        powers = (1 + shifted / 256).clamp(min=0) ** 256
        return (powers / powers.sum(-1, keepdim=True)).to(x.dtype)
    return (shifted.exp() / total).to(x.dtype)


def log_softmax(variant, x, dim, half_to_float):
    shifted, total = _shifted_and_total(variant, x)
    if variant == "takes the log of a softmax":
        return (shifted.exp() / total).log().to(x.dtype)
    return (shifted - (total.log2() if variant == "takes log2" else total.log())).to(x.dtype)


def nll_call(dtype, small):
    """An image classifier's, with a tenth of its targets ignored."""
    targets = torch.arange(256) * 3 + 1
    targets[::10] = -100
    return recorded(
        aten.nll_loss_forward.default, torch.ones(256, 1000, dtype=dtype), targets, None, 1, -100
    )


def nll_loss(variant, scores, targets, weight, reduction, ignore_index):
    counted = targets != ignore_index
    if variant == "does not ignore targets":
        counted = torch.ones_like(counted)
    classes = (targets - 1 if variant == "counts classes from 1" else targets).clamp(min=0)
    [picked] = widened(variant, scores.gather(1, classes[:, None]).flatten())
    count = len(targets) if variant == "divides by all targets" else counted.sum()
    loss = (-_total(variant, picked[counted], 0)[0] / count).to(scores.dtype)
    return loss if variant == "returns only its output" else (loss, counted.sum().to(scores.dtype))


def bce_call(dtype, small):
    x = torch.ones(16 if small else 2048, 80, dtype=dtype)  # a detector's class scores
    return recorded(aten.binary_cross_entropy_with_logits.default, x, x.clone())


def bce(variant, logits, targets):
    x, y = widened(variant, logits, targets)
    losses = x.clamp(min=0) - x * y + (1 + (-x.abs()).exp()).log()
    if variant == "through sigmoid and log":
        losses = -y * x.sigmoid().log() - (1 - y) * (1 - x.sigmoid()).log()
    if variant == "assumes targets are 0 or 1":
        losses = torch.nn.functional.softplus(torch.where(y > 0.5, -x, x))
    count = len(x) if variant == "divides by the rows" else x.numel()
    return (_total(variant, losses.flatten(), 0)[0] / count).to(logits.dtype)


def sum_call(dtype, small):
    """The gradient of a bias."""
    return recorded(
        aten.sum.dim_IntList, torch.ones(2048, 16 if small else 768, dtype=dtype), [0], True
    )


def column_sum(variant, x, dims, keepdim):
    [wide] = widened(variant, x)
    if variant == "samples every other row":
        return (2 * wide[::2].sum(0, keepdim=True)).to(x.dtype)
    return _total(variant, wide, 0).to(x.dtype)


def max_call(dtype, small):
    return recorded(aten.max.dim, _logits(dtype, small), -1)


def row_max(variant, x, dim):
    searched = x[:, :-1] if variant == "drops the last term" else x
    places = (searched.abs() if variant == "compares magnitudes" else searched).float().argmax(-1)
    values = x.gather(1, places[:, None]).flatten()
    if variant == "starts the max at 0":
        values = values.clamp(min=0)
    return values, places % 512 if variant == "gives places within a block" else places


def dropout_call(dtype, small):
    return recorded(aten.native_dropout.default, _activations(dtype, small), 0.1, True)


def small_dropout_call(dtype, small):
    return recorded(aten.native_dropout.default, torch.ones(4, 32, dtype=dtype), 0.1, True)


_OWN_STREAM = torch.Generator().manual_seed(7)


def dropout(variant, x, p, train):
    streams = {"its own stream": _OWN_STREAM, "reuses its seed": torch.Generator().manual_seed(1)}
    draws = torch.rand(x.shape, generator=streams.get(variant))
    if variant == "8-bit draws":
        draws = (draws * 256).floor() / 256
    if variant == "shares one mask among rows":
        draws = draws[..., :1, :].expand(x.shape)
    if variant == "shares a draw among four":
        draws = draws[..., ::4].repeat_interleave(4, -1)
    rate = {"keeps with chance p": 1 - p, "never drops": 0}.get(variant, p)
    kept = x.abs() > 0.1257 if variant == "drops the smallest" else draws >= rate
    used = torch.rand(x.shape) >= p if variant == "returns another mask" else kept
    source = torch.randn_like(x) if variant == "ignores its input" else x
    gain = {"does not rescale": 1, "rescales by 1 + p": 1 + p, "gives NaNs": math.nan}
    return source * used * gain.get(variant, 1 / (1 - p)), kept


SUBJECTS = (
    Subject(
        "layer norm",
        layer_norm_call,
        layer_norm,
        {
            RIGHT: "plain, fp64, Welford, rounds before the weight, returns only its output",
            BOUNDS: "drops the last term, divides by the padded length",
            INDEXING: "uses the previous row's mean",
            FORMULA: """unbiased variance, ignores eps, has its own eps, adds eps after the root,
                does not centre, ignores the bias, saves the variance""",
            PRECISION: "computes in bf16, accumulates in bf16",
            RANGE: "one-pass variance, computes in fp16",
        },
    ),
    Subject(
        "layer norm backward",
        layer_norm_backward_call,
        layer_norm_backward,
        {
            RIGHT: "plain, fp64, sums in reverse",
            BOUNDS: "drops the last term",
            FORMULA: "ignores the weight, omits the mean's gradient",
            PRECISION: "accumulates in bf16",
        },
    ),
    Subject(
        "batch norm",
        batch_norm_call,
        batch_norm,
        {
            RIGHT: "plain, Welford, folds the mean into the bias",
            FORMULA: "swaps the momentum, leaves the running statistics, ignores eps",
            RANGE: "one-pass variance",
        },
    ),
    Subject(
        "softmax",
        softmax_call,
        softmax,
        {
            RIGHT: "plain, fp64, exp2, through logsumexp",
            BOUNDS: "drops the last term, counts padding as zeros",
            INDEXING: "normalises the wrong axis",
            PRECISION: "computes in bf16, approximates exp",
            RANGE: """subtracts no max, starts the max at 0, subtracts the global max,
                clamps in place of the max""",
        },
    ),
    Subject(
        "log softmax",
        log_softmax_call,
        log_softmax,
        {
            RIGHT: "plain, exp2, sums one by one",
            BOUNDS: "drops the last term",
            FORMULA: "takes log2",
            RANGE: "subtracts no max, takes the log of a softmax",
        },
    ),
    Subject(
        "nll loss",
        nll_call,
        nll_loss,
        {
            RIGHT: "plain, sums in reverse, returns only its output",
            BOUNDS: "drops the last term",
            INDEXING: "counts classes from 1",
            FORMULA: "does not ignore targets, divides by all targets",
        },
    ),
    Subject(
        "bce with logits",
        bce_call,
        bce,
        {
            RIGHT: "plain, fp64",
            FORMULA: "assumes targets are 0 or 1, divides by the rows",
            RANGE: "through sigmoid and log",
        },
    ),
    Subject(
        "sum",
        sum_call,
        column_sum,
        {
            RIGHT: "plain, sums in reverse, sums one by one",
            BOUNDS: "drops the last term, samples every other row",
            PRECISION: "computes in bf16, accumulates in bf16",
        },
    ),
    Subject(
        "max",
        max_call,
        row_max,
        {
            RIGHT: "plain",
            BOUNDS: "drops the last term",
            INDEXING: "gives places within a block",
            FORMULA: "compares magnitudes",
            RANGE: "starts the max at 0",
        },
    ),
    Subject(
        "dropout",
        dropout_call,
        dropout,
        {
            RIGHT: "plain, its own stream, 8-bit draws",
            FORMULA: "does not rescale, rescales by 1 + p, ignores its input",
            RANDOMNESS: """keeps with chance p, never drops, reuses its seed, returns another mask,
                shares one mask among rows, shares a draw among four, drops the smallest""",
        },
    ),
    Subject(
        "small dropout",
        small_dropout_call,
        dropout,
        {RIGHT: "plain", FORMULA: "gives NaNs, ignores its input", RANDOMNESS: "never drops"},
    ),
)
