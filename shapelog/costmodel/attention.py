"""Fused attention. Each block of threads takes a tile of queries through the keys that they see."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from shapelog.core.cards import Card
from shapelog.costmodel.calls import Array, Calls, allow_tf32
from shapelog.costmodel.hardware import (
    Constants,
    as_multiplied,
    flops_per_us,
    instructions_per_us,
    memory_us,
    round_up,
    scaled,
    slower_of,
)

SLOW_PATHS = {
    "masked": "a mask that is passed as a tensor rules out flash attention, and the kernel "
    "computes even the scores that the mask hides; use is_causal or a window where they serve",
    "padded_head": "the head dimension is no multiple of 32, so the kernel pads it",
}

# By a word in an op's name. Any other op is priced as the kernels of serving engines are.
BACKENDS = ("cudnn", "efficient", "flash", "flex", "")
# Efficient attention was not measured. It is taken to be flash attention at this share of its rate.
_EFFICIENT = {"compute": 0.7}
_DECODE_QUERIES = 8  # up to this many, kernels share out the keys among the SMs
_QUERY_TILE = 128
_DECODE_TILE = 16
_KEY_TILE = 128


class Work(NamedTuple):
    """What the time of some attention calls depends on."""

    sequences: Array  # batch × KV heads
    group: Array  # query heads for each KV head
    q_len: Array
    mean_keys: Array  # that a query sees
    most_keys: Array
    head_dims: Array  # of the key and of the value together, as padded
    passes: Array  # 1 forward; backward does more products for each score
    products: Array  # that tensor cores compute for each one that is asked for
    flops: Array  # that they compute
    dtype: Array
    bytes: Array
    backend: Array  # its place in `BACKENDS`
    masked: Array
    padded_head: Array


def takes(calls: Calls) -> Array:
    has_sizes = calls.number("q_len") * calls.number("kv_len") * calls.number("kv_heads") > 0
    return calls.in_family("sdpa", "inductor") & has_sizes & (calls.number("flops") > 0)


def describe(calls: Calls) -> Work:
    """Attention calls are few, so their arguments are parsed for the FLOPs that they execute."""
    costs = calls.parsed()
    executed_flops = np.array([call.executed_flops or 0 for call in costs], float)
    masked = np.array([bool(call.sizes.get("masked")) for call in costs])
    names = ("heads", "kv_heads", "q_len", "kv_len", "head_dim", "head_dim_v")
    heads, kv_heads, q_len, kv_len, head_dim, head_dim_v = map(calls.number, names)
    backward = calls.test("op", lambda op: "backward" in op)
    passes = np.where(backward, 2.5, 1)

    # By the FLOPs, since most sequences of a packed call are shorter than the stated lengths.
    flops = calls.number("flops")
    batch = flops / (2 * passes * heads * q_len * kv_len * (head_dim + head_dim_v))
    window = np.where(masked, np.inf, calls.number("window", default=np.inf))
    rows_read = heads * q_len + kv_heads * np.minimum(kv_len, window + q_len - 1)
    is_latent = (kv_heads == 1) & (head_dim > head_dim_v)  # its value is a part of its key
    query = calls.input(0)
    # Whatever the setting, efficient attention makes each fp32 product of three in TF32.
    emulates_fp32 = (query.dtype == "f32") & calls.test("op", lambda op: "efficient" in op)
    products = np.where(emulates_fp32, 3, 1)
    return Work(
        sequences=batch * kv_heads,
        group=heads / kv_heads,
        q_len=q_len,
        mean_keys=kv_len * executed_flops / flops,
        most_keys=np.minimum(kv_len, window),
        head_dims=round_up(head_dim, 32) + round_up(head_dim_v, 32),
        passes=passes,
        products=products,
        flops=executed_flops * products,
        dtype=as_multiplied(query.dtype, emulates_fp32 | allow_tf32(calls.rows)),
        bytes=batch
        * rows_read
        * (head_dim + head_dim_v * ~is_latent)
        * query.itemsize
        * (1 + backward),
        backend=np.argmax([calls.test("op", partial(_has_word, w)) for w in BACKENDS], axis=0),
        masked=masked,
        padded_head=head_dim % 32 > 0,
    )


def _has_word(word: str, op: str) -> bool:
    return word in op


def time_us(work: Work, card: Card, constants: Constants) -> Array:
    times = _decode_us(work, card, constants)
    is_backward = work.passes > 1
    for backend, backward in set(zip(work.backend.tolist(), is_backward.tolist(), strict=True)):
        chosen = (work.backend == backend) & (is_backward == backward)
        chosen &= work.q_len > _DECODE_QUERIES
        fit = _backend_fit(BACKENDS[backend], backward, constants)
        times[chosen] = _prefill_us(Work(*(field[chosen] for field in work)), card, fit)
    return np.maximum(times, work.flops / flops_per_us(card, work.dtype))


def _backend_fit(backend: str, backward: bool, constants: Constants) -> dict:
    """Each of torch's backends is known by how it differs from the kernels of serving engines."""
    fit = dict(constants["prefill"])
    if backend or backward:
        group = "cudnn" if backend in ("cudnn", "") else "flash"
        fit = scaled(fit, constants[group + "_backward" * backward])
    return scaled(fit, _EFFICIENT) if backend == "efficient" else fit


def _score_us(work: Work, card: Card, fit: Mapping[str, float]) -> Array:
    """An SM's time for one query and one key: two products, and a step of the softmax."""
    products = 2 * work.head_dims / (flops_per_us(card, work.dtype) * fit["compute"])
    softmax = fit["softmax_instructions"] / instructions_per_us(card)
    return (products * work.products + softmax) * work.passes * card.processors


def _prefill_us(work: Work, card: Card, fit: Mapping[str, float]) -> Array:
    # Some kernels fill a short tile with the queries of other heads that share the keys.
    tiles_apart = np.ceil(work.q_len / _QUERY_TILE) * work.group
    tiles_packed = np.ceil(work.q_len * work.group / _QUERY_TILE)
    tiles = tiles_packed * (tiles_apart / tiles_packed) ** fit["unpacked"]
    waves = work.sequences * tiles / card.processors

    # A tile that the mask cuts is computed whole, and a window has two such edges.
    edges = (work.mean_keys < work.most_keys) * 1.0 + (work.most_keys < work.q_len)
    edges = edges * (work.q_len > _QUERY_TILE)
    key_us = _QUERY_TILE * _score_us(work, card, fit)
    mean_tile_us = key_us * (work.mean_keys + edges * fit["edge_keys"]) + fit["tile_us"]
    longest_tile_us = key_us * work.most_keys * fit["longest_tile"] + fit["tile_us"]
    compute = slower_of(waves * mean_tile_us, longest_tile_us, fit["overlap"])
    memory = memory_us(work.bytes, card, fit["cached_cost"]) / fit["memory"]
    return fit["latency_us"] + slower_of(compute, memory, fit["overlap"])


def _decode_us(work: Work, card: Card, constants: Constants) -> Array:
    fit = constants["decode"]
    rows = round_up(work.q_len * work.group, _DECODE_TILE)
    key_tiles = np.ceil(work.most_keys / _KEY_TILE)
    key_tile_us = _KEY_TILE * rows * _score_us(work, card, fit)
    waves = work.sequences / card.processors
    compute = waves * (key_tiles * key_tile_us + fit["tile_us"])
    memory = memory_us(work.bytes, card, fit["cached_cost"]) / fit["memory"]

    # Idle SMs take a part of the keys each, and a second kernel joins their results.
    splits = np.clip(np.minimum(1 / waves, key_tiles), 1, fit["most_splits"])
    in_series = key_tiles / splits * work.head_dims * fit["key_tile_ns"] / 1000
    busy = slower_of(slower_of(compute, in_series), memory, fit["overlap"])
    return fit["latency_us"] + busy + fit["split_us"] * (1 - 1 / splits)
