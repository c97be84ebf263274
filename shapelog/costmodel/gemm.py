"""GEMMs. A library cuts the result into tiles, and the SMs work through them in waves."""

import itertools
from typing import NamedTuple

import numpy as np

from shapelog.core.cards import Card
from shapelog.core.ops.members import OpSet
from shapelog.costmodel.calls import Array, Calls, Tensors, allow_tf32, for_each
from shapelog.costmodel.hardware import (
    Constants,
    as_multiplied,
    flops_per_us,
    memory_us,
    scaled,
    slower_of,
)

SLOW_PATHS = {
    "misaligned": "a row of an operand or of the result is no multiple of 16 bytes (8 bf16 "
    "elements), so cuBLAS falls back to older kernels with narrow loads; pad that size",
    "without_tensor_cores": "torch multiplies fp32 matrices without tensor cores unless TF32 is "
    "allowed, and the log does not show that it was",
}

_BIAS_FIRST = OpSet("addmm baddbmm addbmm addmv _addmm_activation")
_TILES = np.array(
    [(256, 128), (128, 128), (128, 64), (64, 64), (64, 32), (32, 32), (128, 16), (64, 8)], float
)
_SPLITS_OF_K = (1, 4, 16)
_VECTOR_BYTES = 16


class Work(NamedTuple):
    """What the time of some GEMMs depends on."""

    batch: Array
    m: Array
    n: Array
    k: Array
    dtype: Array
    bytes: Array
    grouped: Array
    misaligned: Array  # how many times the widest load must be halved
    without_tensor_cores: Array


def takes(calls: Calls) -> Array:
    has_sizes = calls.number("m") * calls.number("n") * calls.number("batch") > 0
    return calls.in_family("gemm") & has_sizes & (calls.number("flops") > 0)


def describe(calls: Calls) -> Work:
    first = calls.are(_BIAS_FIRST).astype(int)
    left, right = calls.input(first), calls.input(first + 1)
    batch, m, n = (calls.number(name) for name in ("batch", "m", "n"))
    k = calls.number("flops") / (2 * batch * m * n)  # so that a user's cost rule counts
    least_bytes = batch * (m * k + k * n + m * n) * left.itemsize
    moved = calls.number("bytes")
    dtype = as_multiplied(left.dtype, allow_tf32(calls.rows))
    k = k * np.where(np.isin(left.dtype, ("c32", "c64", "c128")), 4, 1)  # real products in each

    # Experts share out the rows, or in a weight's gradient the inner size.
    groups = calls.number("groups", default=1).clip(1)
    shares_k = (groups > 1) & (right.shape[:, -3] == 1) & (left.shape[:, -3] == 1)
    # Some experts get no row, as rows fall on them at random. The stated bytes allow one for each.
    busy_groups = np.where(shares_k, groups, groups * (1 - (1 - 1 / groups) ** m))
    idle_groups = np.where(shares_k, 0, np.minimum(groups, m) - busy_groups)
    moved = moved - idle_groups * k * n * right.itemsize
    result_row = np.where(n > 1, n * np.maximum(left.itemsize, 2), 0)
    rows = np.stack([_row_bytes(left), _row_bytes(right), result_row]).astype(np.int64)
    widest_load = np.gcd(np.gcd.reduce(rows), _VECTOR_BYTES)
    return Work(
        batch=batch * busy_groups,
        m=np.where(shares_k, m, m / busy_groups),
        n=n,
        k=np.where(shares_k, k / busy_groups, k),
        dtype=dtype,
        bytes=np.where(np.isnan(moved), least_bytes, moved),
        grouped=groups > 1,
        misaligned=np.log2(_VECTOR_BYTES / widest_load) * (left.itemsize <= 2),
        without_tensor_cores=dtype == "f32",
    )


def _row_bytes(matrix: Tensors) -> Array:
    """The distance between its rows, or between its columns if it is transposed. 0 for a vector."""
    is_matrix = (matrix.shape[:, -2:] > 1).all(axis=1)
    return matrix.strides[:, -2:].max(axis=1) * matrix.itemsize * is_matrix


def time_us(work: Work, card: Card, constants: Constants) -> Array:
    is_narrow = for_each(work.dtype, lambda dtype: dtype.startswith(("f8", "f4"))) > 0
    times = np.zeros(len(work.m))
    for narrow, grouped in itertools.product((False, True), repeat=2):
        if (chosen := (is_narrow == narrow) & (work.grouped == grouped)).any():
            suffix = "_fp8" * narrow
            fit = {**constants["gemm" + suffix], **constants["alignment"]}
            fit = scaled(fit, constants["grouped" + suffix]) if grouped else fit
            times[chosen] = _time_us(Work(*(field[chosen] for field in work)), card, fit)
    flops = 2 * work.batch * work.m * work.n * work.k
    return np.maximum(times, flops / flops_per_us(card, work.dtype))


def _time_us(work: Work, card: Card, fit: dict[str, float]) -> Array:
    halvings = work.misaligned / 3  # 1 for an odd size in bf16
    rate = flops_per_us(card, work.dtype) / card.processors * fit["compute"]
    rate = rate / fit["misaligned_compute"] ** np.sqrt(halvings)
    written = work.batch * work.m * work.n * 2
    memory = memory_us(work.bytes, card, fit["cached_cost"]) / fit["memory"]
    memory = memory * (1 + (fit["write_cost"] - 1) * np.minimum(written / work.bytes.clip(1), 1))
    memory = memory * fit["misaligned_memory"] ** halvings

    # Arrays of [tile, call]. A tile's longer side goes along the longer side of the result.
    long_side, short_side = _TILES[:, :1], _TILES[:, 1:]
    tiles = np.ceil(np.maximum(work.m, work.n) / long_side)
    tiles = tiles * np.ceil(np.minimum(work.m, work.n) / short_side) * work.batch
    # Each step along k multiplies the tile, and loads its two edges.
    step_us = 2 * long_side * short_side / rate
    step_us = slower_of(step_us, (long_side + short_side) * fit["edge_ns"] / 1000 / card.clock)
    best = np.full(len(work.m), np.inf)
    for splits in _SPLITS_OF_K:
        waves = tiles * splits / card.processors
        # Libraries have more tile sizes than these, so they lose only part of a last wave.
        waves = np.maximum(waves + fit["last_wave"] * (np.ceil(waves) - waves), 1)
        compute = waves * step_us * (work.k / splits + fit["prologue_steps"])
        reduction = fit["split_us"] * (splits > 1)
        best = np.minimum(best, slower_of(compute.min(axis=0), memory, fit["overlap"]) + reduction)
    # A card that computes for long runs into its power limit.
    return fit["latency_us"] + best * fit["throttling"] ** (best / (best + fit["throttle_us"]))
