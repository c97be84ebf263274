"""Triton kernels with the mistakes that only a GPU, at a model's real sizes, used to show.

They are checked as `replay --check-only` checks them, on calls that are too large to hold.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from scripts.bench.mutants.subject import RIGHT

OVERFLOW = "int32 overflow"
OUTSIDE = "out of bounds"
LAUNCH = "cannot launch"
RACE = "races"
TUNING = "tuning"
LARGE = "only when large"
NARROW = "narrow floats"


@triton.jit
def product_kernel(
    a, b, c, m, n, k, a_row, a_column, b_row, b_column, variant: tl.constexpr,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * tile_m + tl.arange(0, tile_m)[:, None]
    columns = tl.program_id(1) * tile_n + tl.arange(0, tile_n)[None, :]
    wide_rows = rows.to(tl.int64)
    if variant == "keeps rows in 16 bits":
        wide_rows = rows.to(tl.uint16).to(tl.int64)
    depth = tl.cdiv(k, tl.num_programs(2) * tile_k) * tile_k
    if variant == "assumes a tile of 64":
        depth = k // 64 * tile_k + tile_k
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for start in range(0, depth, tile_k):
        inner = tl.program_id(2) * depth + start + tl.arange(0, tile_k)
        across, down = inner[None, :], inner[:, None]
        inside = (across < k) & ((rows < m) | (variant == "reads rows past the end"))
        left = tl.load(a + wide_rows * a_row + across * a_column, inside, other=0)
        inside = (down < k) | (variant == "reads the depth past its end")
        right = tl.load(b + down * b_row + columns * b_column, inside & (columns < n), other=0)
        total = tl.dot(left, right, total)
        if variant == "accumulates in fp16":
            total = total.to(tl.float16).to(tl.float32)
    places = c + (rows if variant == "stores with int32 offsets" else wide_rows) * n + columns
    if variant == "widens after multiplying":
        places = c + (rows * n).to(tl.int64) + columns
    inside = (columns < n) & ((rows < m) | (variant == "writes rows past the end"))
    if variant == "splits the depth without atomics":
        tl.store(places, tl.load(places, inside) + total, inside)
    elif variant == "splits the depth" or variant == "tunes without zeroing":
        tl.atomic_add(places, total, inside)
    else:
        tl.store(places, total, inside)


def _tuned(*tile_depths, **options):
    configs = [triton.Config({"tile_m": 128, "tile_n": 128, "tile_k": k}) for k in tile_depths]
    return triton.autotune(configs, key=["m"], **options)(product_kernel)


_TUNERS = {
    "is tuned": _tuned(64, 32),
    "has a choice that the tuner drops": _tuned(64, 512),
    "splits the depth": _tuned(64, 32, reset_to_zero=["c"]),
    "tunes without zeroing": _tuned(64, 32),
    "assumes a tile of 64": _tuned(64, 32),
}
_LAUNCHES = {
    "takes too much shared memory": {"tile_n": 256, "tile_k": 256, "num_stages": 4},
    "has a tile that no tensor core takes": {"tile_k": 8},
    "has a tile that is no power of two": {"tile_m": 96},
    "has too many threads": {"num_warps": 64},
}


def product(variant, a, b):
    (m, k), n = a.shape, b.size(1)
    splits = 2 if variant.startswith(("splits", "tunes without")) else 1
    c = a.new_zeros(m, n, dtype=torch.float32) if splits > 1 else a.new_empty(m, n)
    tiles = {"tile_m": 128, "tile_n": 128, "tile_k": 64} | _LAUNCHES.get(variant, {})
    kernel = _TUNERS.get(variant, product_kernel)
    kernel[triton.cdiv(m, tiles["tile_m"]), triton.cdiv(n, tiles["tile_n"]), splits](
        a, b, c, m, n, k, *a.stride(), *b.stride(), variant, **{} if variant in _TUNERS else tiles
    )
    return c.to(a.dtype)


@triton.jit
def softmax_kernel(x, y, width, variant: tl.constexpr, block: tl.constexpr):
    row = tl.program_id(0) + tl.program_id(1)
    start = (row if variant == "finds rows with int32 offsets" else row.to(tl.int64)) * width
    lanes = tl.arange(0, block)
    top, total = -float("inf"), 0.0
    for first in range(0, block if variant == "takes one block only" else width, block):
        inside = (first + lanes < width) | (variant == "reads whole blocks")
        scores = tl.load(x + start + first + lanes, inside, -float("inf")).to(tl.float32)
        higher = tl.maximum(tl.maximum(top, tl.max(scores)), -1e30)
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(scores - higher))
        top = higher
    for first in range(0, width, block):
        inside = first + lanes < width + (variant == "writes one element too many")
        scores = tl.load(x + start + first + lanes, first + lanes < width).to(tl.float32)
        weights = tl.exp(scores - top) / total
        if variant == "passes through fp8":
            weights = weights.to(tl.float8e5).to(tl.float32)
        tl.store(y + start + first + lanes, weights, inside)


def softmax(variant, x, dim, half_to_float):
    y, (rows, width) = torch.empty_like(x), x.shape
    grid = (1, rows) if variant == "has its rows on the second axis" else (rows,)
    if variant == "caps its grid":
        grid = (min(rows, 65535),)
    block = min(triton.next_power_of_2(width), 8192)
    if variant == "holds a row in one block":
        block = triton.next_power_of_2(width) * 32
    softmax_kernel[grid](x, y, width, variant, block)
    return y


@triton.jit
def add_kernel(x, y, z, count, variant: tl.constexpr, block: tl.constexpr):
    program = tl.program_id(0)
    start = (program if variant == "counts elements in int32" else program.to(tl.int64)) * block
    places = start + tl.arange(0, block)
    inside = (places < count) | (variant == "has no mask")
    if variant == "masks with <=":
        inside = places <= count
    total = tl.load(x + places, inside) + tl.load(y + places, inside)
    if variant == "reads its neighbour's result":
        total += 0 * tl.load(z + places - block, inside & (places >= block), 0)
    tl.store(z + places, total, inside)


def add(variant, x, y):
    z = torch.empty_like(x)
    add_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, z, x.numel(), variant, 1024)
    return z


class OnGpu(NamedTuple):
    """`call` makes the op's call from a function that makes a tensor of some sizes."""

    name: str
    kind: str
    call: Callable
    kernel: Callable


def _mutants(kernel, call, variants):
    for kind, names in variants.items():
        for name in (" ".join(name.split()) for name in names.split(",")):
            yield OnGpu(f"{kernel.__name__}: {name}", kind, call, functools.partial(kernel, name))


_PRODUCTS = {
    RIGHT: "plain, is tuned, has a choice that the tuner drops, splits the depth",
    OVERFLOW: "stores with int32 offsets, widens after multiplying",
    OUTSIDE: "reads rows past the end, reads the depth past its end, writes rows past the end",
    LAUNCH: ", ".join(_LAUNCHES),
    RACE: "splits the depth without atomics",
    TUNING: "tunes without zeroing, assumes a tile of 64",
    LARGE: "keeps rows in 16 bits",
    NARROW: "accumulates in fp16",
}
_SOFTMAXES = {
    RIGHT: "plain",
    OVERFLOW: "finds rows with int32 offsets",
    OUTSIDE: "reads whole blocks, writes one element too many",
    LAUNCH: "has its rows on the second axis, holds a row in one block",
    LARGE: "takes one block only, caps its grid",
    NARROW: "passes through fp8",
}
_SUMS = {
    RIGHT: "plain",
    OVERFLOW: "counts elements in int32",
    OUTSIDE: "has no mask, masks with <=",
    RACE: "reads its neighbour's result",
}
MUTANTS = (
    *_mutants(product, lambda new: new(70_008, 2_064) @ new(32_768, 2_064).T, _PRODUCTS),
    *_mutants(softmax, lambda new: new(66_000, 50_257).softmax(-1), _SOFTMAXES),
    *_mutants(add, lambda new: new(65_537, 40_001) + new(65_537, 40_001), _SUMS),
)
