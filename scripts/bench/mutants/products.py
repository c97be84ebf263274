"""GEMM, grouped GEMM and convolution."""

import itertools

import torch
import torch.nn.functional as F

from scripts.bench.mutants.subject import (
    BOUNDS,
    FORMULA,
    INDEXING,
    PRECISION,
    RANGE,
    RIGHT,
    Subject,
    recorded,
    widened,
)

aten = torch.ops.aten


def linear_call(dtype, small):
    """BERT's projection, of 100 tokens."""
    m, k, n = (36, 768, 40) if small else (100, 768, 768)
    bias, x, weight = (torch.ones(shape, dtype=dtype) for shape in ((n,), (m, k), (n, k)))
    return recorded(aten.addmm.default, bias, x, weight.T)


def decode_call(dtype, small):
    """A quarter of the columns of Llama-3-8B's down projection, for 4 tokens."""
    x, weight = (torch.ones(rows, 14336, dtype=dtype) for rows in (4, 16 if small else 1024))
    return recorded(aten.mm.default, x, weight.T)


def product(variant, a, b):
    """In the accumulator's dtype."""
    stored = a.dtype
    a, b = widened(variant, a, b)
    if variant == "drops the last term":
        return a[:, :-1] @ b[:-1]
    if variant == "drops the last tile of k":
        return a[:, :-32] @ b[:-32]
    if variant == "counts one term twice":
        return a @ b + a[:, :1] @ b[:1]
    if variant == "reads b one column off":
        return a @ b.roll(1, 1)
    if variant == "ignores b's strides":
        return a @ b.T.reshape(b.shape)
    if variant == "sums in reverse":
        return a.flip(1) @ b.flip(0)
    if variant == "skips small values":
        return a.where(a.abs() > 1e-6, 0) @ b
    if variant == "quantises to fp8":
        step = a.abs().max() / 448
        return (a / step).to(torch.float8_e4m3fn).float() * step @ b
    if variant == "accumulates in bf16":
        total = torch.zeros(len(a), b.size(1), dtype=torch.bfloat16)
        for left, right in zip(a.split(8, 1), b.split(8), strict=True):
            total += (left @ right).bfloat16()
        return total.float()
    if "split-K" in variant:
        parts = [left @ right for left, right in zip(a.chunk(8, 1), b.chunk(8), strict=True)]
        if variant == "split-K loses an update":
            parts[3][:16, :16] = 0
        if variant == "split-K with rounded parts":
            parts = [part.to(stored) for part in parts]
        return sum(parts).float()
    return a @ b


def mm(variant, a, b):
    return product(variant, a, b).to(a.dtype)


def addmm(variant, bias, a, b, **defaults):
    total = product(variant, a, b)
    if variant == "rounds before the bias":
        return total.to(a.dtype) + bias
    if variant == "adds the bias along rows":
        return (total + bias[: len(a), None]).to(a.dtype)
    times = {"ignores the bias": 0, "adds the bias in each split": 2}.get(variant, 1)
    total += times * bias
    if variant == "saturates as fp16 does":
        total.clamp_(-65504, 65504)
    return total.to(a.dtype)


def experts_call(dtype, small):
    """Eight of Qwen3-30B's experts, on a shard."""
    k, n = (64, 32) if small else (2048, 192)
    x, weights = torch.ones(256, k, dtype=dtype), torch.ones(8, n, k, dtype=dtype)
    ends = torch.tensor([16, 48, 48, 112, 128, 176, 240, 256], dtype=torch.int32)
    return recorded(aten._grouped_mm.default, x, weights.mT, ends)


def grouped_mm(variant, x, weights, ends):
    bounds = [0, *ends.tolist()]
    if variant == "assumes equal groups":
        bounds = list(range(0, len(x) + 1, len(x) // len(weights)))
    if variant == "starts groups one row late":
        bounds[1:-1] = [min(bound + 1, len(x)) for bound in bounds[1:-1]]
    out = x.new_zeros(len(x), weights.size(2))
    for group, (start, end) in enumerate(itertools.pairwise(bounds)):
        if variant == "caps each group's rows":
            end = min(end, start + len(x) // len(weights))
        expert = group - 1 if variant == "uses the previous expert" else group
        out[start:end] = product(variant, x[start:end], weights[expert])
    return out


def conv_call(dtype, small):
    """From ResNet-50's second stage."""
    channels, side = (16, 10) if small else (128, 28)
    shapes = (1, channels, side, side), (channels, channels, 3, 3), (channels,)
    tensors = (torch.ones(shape, dtype=dtype) for shape in shapes)
    return recorded(aten.convolution.default, *tensors, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)


def convolution(variant, x, weight, bias, stride, padding, *rest):
    dtype, (height, width) = x.dtype, x.shape[2:]
    x, weight, bias = widened(variant, x, weight, bias)
    mode = {"wraps around the edges": "circular", "clamps at the edges": "replicate"}
    x = F.pad(
        x, (2, 0, 1, 1) if variant == "pads one side" else (1,) * 4, mode.get(variant, "constant")
    )
    if variant == "flips the filter":
        weight = weight.flip(2, 3)
    if variant == "swaps the filter's axes":
        weight = weight.transpose(2, 3)
    if variant == "drops the last channel":
        weight[:, -1] = 0
    if variant == "ignores the bias":
        bias.zero_()
    if variant == "im2col":
        columns = weight.flatten(1) @ F.unfold(x, 3) + bias[:, None]
        return columns.unflatten(2, (height, width)).to(dtype)
    if variant == "tap by tap":
        taps = itertools.product(range(3), repeat=2)
        shifted = ((x[..., i : i + height, j : j + width], weight[..., i, j]) for i, j in taps)
        total = sum(torch.einsum("nchw,oc->nohw", *pair) for pair in shifted)
        return (total + bias[:, None, None]).to(dtype)
    if variant == "channels last":
        x = x.contiguous(memory_format=torch.channels_last)
    return F.conv2d(x, weight, bias).to(dtype)


SUBJECTS = (
    Subject(
        "addmm",
        linear_call,
        addmm,
        {
            RIGHT: """plain, fp64, sums in reverse, split-K, split-K with rounded parts,
                rounds before the bias""",
            BOUNDS: "drops the last term, drops the last tile of k, counts one term twice",
            INDEXING: """reads b one column off, ignores b's strides, adds the bias along rows,
                split-K loses an update""",
            FORMULA: "ignores the bias, adds the bias in each split",
            PRECISION: "computes in bf16, computes in tf32, quantises to fp8, accumulates in bf16",
            RANGE: "computes in fp16, skips small values, saturates as fp16 does",
        },
    ),
    Subject(
        "long mm",
        decode_call,
        mm,
        {
            RIGHT: "plain, split-K, split-K with rounded parts",
            BOUNDS: "drops the last term, drops the last tile of k",
            PRECISION: "computes in tf32, accumulates in bf16",
        },
    ),
    Subject(
        "grouped mm",
        experts_call,
        grouped_mm,
        {
            RIGHT: "plain, fp64, split-K",
            BOUNDS: "drops the last term, caps each group's rows",
            INDEXING: "assumes equal groups, starts groups one row late, uses the previous expert",
            PRECISION: "computes in bf16",
        },
    ),
    Subject(
        "convolution",
        conv_call,
        convolution,
        {
            RIGHT: "plain, fp64, im2col, tap by tap, channels last",
            BOUNDS: "wraps around the edges, clamps at the edges, drops the last channel",
            INDEXING: "flips the filter, swaps the filter's axes, pads one side",
            FORMULA: "ignores the bias",
            PRECISION: "computes in tf32",
        },
    ),
)
