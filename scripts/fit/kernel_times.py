"""Measurements of collectives, torch's attention and norms, and expert layers, as rows of a log.

A third of the sizes of each are held out.
"""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from scripts.fit.gpu_times import Measured, measured_calls, sample, tensor
from shapelog.core.cards import CARDS
from shapelog.core.signature import Signature

COLLECTIVES = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "alltoall",
}
# By its datasheet, a GB200's GPU is a B200 with a faster clock and memory.
_GB200 = replace(CARDS["b200"], clock=2500 / 2250, gb_per_second=8000)
_ATTENTION_CARDS = {"GB200": _GB200, " B200": CARDS["b200"], "H200": CARDS["h200"]}
_BACKENDS = {
    "flash": ("pyt_flash_attention", "pyt_sdpa_default"),
    "cudnn": ("pyt_cudnn", "cudnn", "cudnn_fe"),
}
_LEAST_MS_WITH_HOST = 1  # below this, a time that includes the host's launch is mostly that
_ALL = 10**6


def _call(op: str, outputs: tuple, **inputs: object) -> Signature:
    return Signature(f"{op}.default", tuple(inputs.items()), outputs)


def collectives(folder: Path, card: str, kind: str, held_out: bool, least: int = 0) -> Measured:
    wanted = [("card", "=", card), ("op", "=", COLLECTIVES[kind]), ("bytes", ">=", least)]
    table = pd.read_parquet(folder / "tables/collectives.parquet", filters=wanted)
    table = sample(table, ["world", "bytes"], held_out, _ALL)
    calls = [
        _call(f"_c10d_functional.{kind}", (), input=tensor(size // 2), group_size=world)
        for world, size in table[["world", "bytes"]].to_numpy().tolist()
    ]
    return measured_calls(CARDS[card], calls, table["us"])


def attention(folder: Path, backend: str, backward: bool, held_out: bool) -> list[Measured]:
    """For each card that has any. torch's default is flash attention in these rows."""
    table = pd.read_csv(folder / "cudnn/attention.csv")
    table = table[table.backend.isin(_BACKENDS[backend]) & (table.dtype == "bfloat16")]
    table = table[(table.direction == "bwd") == backward]
    table = table[~table.deterministic.isin([True])]
    table = table[~table.timer.str.contains("host") | (table.ms >= _LEAST_MS_WITH_HOST)]
    table = sample(table, ["batch", "heads", "q_len", "attn_mask"], held_out, _ALL)
    op = f"aten._scaled_dot_product_{backend}_attention" + "_backward" * backward
    parts = []
    for name, card in _ATTENTION_CARDS.items():
        rows = table[table.card.str.contains(name)].fillna({"window": 0})
        calls = [
            _call(
                op,
                (),
                query=tensor(row.batch, row.heads, row.q_len, row.head_dim),
                key=tensor(row.batch, row.kv_heads, row.kv_len, row.head_dim),
                value=tensor(row.batch, row.kv_heads, row.kv_len, row.head_dim_vo),
                is_causal=row.attn_mask != "no_mask",
                window_size_left=int(row.window) - 1,
            )
            for row in rows.itertuples()
        ]
        parts += [measured_calls(card, calls, 1000 * rows.ms)] if calls else []
    return parts


def norms(folder: Path, backward: bool, held_out: bool) -> Measured:
    """torch's own fused kernels, on an H200."""
    table = pd.read_csv(folder / "cudnn/norms.csv")
    table = table[(table.gpu_name == "NVIDIA H200") & (table.backend == "pytorch")]
    table = sample(table, ["N", "C"], held_out, _ALL)
    calls = []
    for row in table.itertuples():
        op = "aten._fused_rms_norm" if row.norm_type == "rms_norm" else "aten.native_layer_norm"
        x, weight = tensor(row.N, row.C), tensor(row.C)
        inputs = {"grad_out": x} if backward else {}
        inputs |= {"input": x, "normalized_shape": (row.C,), "weight": weight}
        calls.append(_call(op + "_backward" * backward, (x, weight), **inputs))
    return measured_calls(CARDS["h200"], calls, 1000 * table[f"{'bf'[not backward]}wd_time_ms"])


def experts(folder: Path, card: str, fp8: bool, held_out: bool, most: int) -> Measured:
    """A layer is two grouped products with an activation between them, and a sum over experts.

    The rows are those with uneven routing, and in fp8 those with block scales, as models have.
    """
    wanted = [("card", "=", card), ("moe_dtype", "=", "fp8_block" if fp8 else "bfloat16")]
    wanted.append(("distribution", "!=", "balanced"))
    table = pd.read_parquet(folder / "tables/experts.parquet", filters=wanted)
    table = sample(table, ["hidden_size", "inter_size", "num_experts"], held_out, most)
    op, dtype = ("aten._scaled_grouped_mm", "f8e4m3fn") if fp8 else ("aten._grouped_mm", "bf16")
    calls = []
    for row in table.itertuples():
        rows, inner = row.num_tokens * row.topk, row.inter_size // row.moe_tp_size
        for k, n in ((row.hidden_size, 2 * inner), (inner, row.hidden_size)):
            weight = tensor(row.num_experts, k, n, dtype=dtype, strides=(k * n, 1, k))
            left = tensor(rows, k, dtype=dtype)
            calls.append(_call(op, (tensor(rows, n),), self=left, mat2=weight))
        gate = tensor(rows, inner)
        calls.append(_call("aten.mul", (gate,), self=gate, other=gate))
        summed = tensor(row.num_tokens, row.hidden_size)
        calls.append(_call("aten.sum", (summed,), self=tensor(rows, row.hidden_size)))
    return measured_calls(CARDS[card], calls, table["us"])
