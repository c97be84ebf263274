"""Attention: query [batch, heads, q_len, head_dim]; key, value [batch, kv_heads, kv_len, ...].

A packed call holds its sequences end to end, as [tokens, heads, head_dim], with their offsets.
"""

import math
from typing import Any, NamedTuple

from shapelog.core.ops.arguments import Arguments
from shapelog.core.ops.family import Columns, Family, Sizes
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.traffic import whole_tensors
from shapelog.core.signature import TensorSpec

_SEQUENCE_FIRST = OpSet("_flash_attention_* _efficient_attention_* torch_attn::_varlen_attn*")
_MAY_BE_PACKED = OpSet(
    "_flash_attention_* _efficient_attention_* _cudnn_attention_* torch_attn::_varlen_attn*"
)
# These line the last query up with the last key. The others line up the first ones.
_BOTTOM_RIGHT = OpSet(
    """_flash_attention_* _scaled_dot_product_flash_attention torch_attn::_varlen_attn*
    _scaled_dot_product_flash_attention_backward"""
)
_BOTTOM_RIGHT_MASK = 2  # efficient attention's `custom_mask_type`
QUERY_OFFSETS = ("cum_seq_q", "cu_seqlens_q", "cu_seq_q")
MASK_NAMES = ("attn_mask", "attn_bias", "bias")


class _Operand(NamedTuple):
    batch: int
    heads: int
    length: int
    head_dim: int


class _Band(NamedTuple):
    """How many keys a query sees before and after its own position. None is all of them."""

    before: int | None
    after: int | None


def is_sequence_first(op: str) -> bool:
    """Whether its dense tensors put the length before the heads."""
    return op in _SEQUENCE_FIRST


def _is_packed(args: Arguments) -> bool:
    offsets = args.get(*QUERY_OFFSETS)
    return args.op in _MAY_BE_PACKED and isinstance(offsets, TensorSpec) and offsets.numel > 1


def _operand(args: Arguments, name: str) -> _Operand:
    """Of a packed operand, the length is that of all its sequences together."""
    *outer, heads, length, head_dim = (1, *args.tensor(name, min_dims=2).shape)
    if _is_packed(args) or is_sequence_first(args.op):
        heads, length = length, heads
    elif name != "query" and (args.tensor(name).strides or ())[-3:-2] == (0,):
        heads = 1  # which all query heads share
    return _Operand(math.prod(outer), heads, length, head_dim)


def _band(args: Arguments) -> _Band:
    if isinstance(args.get("window_size"), tuple):
        before, after = args.integers("window_size", length=2)
    elif args.has("custom_mask_type"):  # this window includes the query's own position
        before, after = args.integer("window_size", default=0) - 1, -1
    else:
        before = args.integer("window_size_left", default=-1)
        after = args.integer("window_size_right", default=-1)
    if args.flag("is_causal") or args.flag("custom_mask_type"):
        after = 0
    return _Band(before if before >= 0 else None, after if after >= 0 else None)


def _window(args: Arguments) -> int | None:
    """How many keys a query sees, by the op's own window or else by its mask's."""
    before, after = _band(args)
    if before is not None and after is not None:
        return before + 1 + after
    mask = args.get(*MASK_NAMES)
    if isinstance(mask, TensorSpec) and mask.mask is not None:
        return mask.mask.window
    return None


def _sizes(args: Arguments) -> Sizes:
    query, key, value = (_operand(args, name) for name in ("query", "key", "value"))
    batch, q_len, kv_len = query.batch, query.length, key.length
    if _is_packed(args):
        batch = args.tensor(*QUERY_OFFSETS).numel - 1
        q_len = args.integer("max_q", "max_seqlen_q")
        kv_len = args.integer("max_k", "max_seqlen_k")
    dropout = args.get("dropout_p", default=0.0)
    return {
        "batch": batch,
        "heads": query.heads,
        "kv_heads": key.heads,
        "q_len": q_len,
        "kv_len": kv_len,
        "head_dim": query.head_dim,
        "head_dim_v": value.head_dim,
        "window": _window(args),
        "causal": _band(args).after == 0,
        "masked": args.get(*MASK_NAMES, "block_mask") is not None,
        "dropout": dropout if isinstance(dropout, int | float) else None,
        "packed": _is_packed(args),
    }


def _sequences(args: Arguments, sizes: Sizes) -> list[tuple[int, float, float]]:
    """How many sequences have each query length and key length.

    A log does not keep a packed call's offsets. One sequence is taken to have the stated longest
    length, and the others to share the remaining tokens evenly.
    """
    batch = sizes["batch"]
    if not sizes["packed"]:
        return [(batch, sizes["q_len"], sizes["kv_len"])]
    queries = _longest_and_rest(_operand(args, "query").length, batch, sizes["q_len"])
    if args.get("block_table") is None:
        keys = _longest_and_rest(_operand(args, "key").length, batch, sizes["kv_len"])
    else:  # the key is a paged cache, whose size says nothing about this call
        keys = sizes["kv_len"], sizes["kv_len"]
    return [(1, queries[0], keys[0]), (batch - 1, queries[1], keys[1])]


def _longest_and_rest(tokens: int, sequences: int, bound: int) -> tuple[float, float]:
    if sequences == 1 or bound >= tokens:  # then the bound is no sequence's own length
        even = min(tokens / sequences, bound)
        return even, even
    return bound, min((tokens - bound) / (sequences - 1), bound)


def _flops_per_score(args: Arguments, sizes: Sizes) -> int:
    """For one query and one key, over all heads."""
    like_scores, like_output = 2 * sizes["head_dim"], 2 * sizes["head_dim_v"]
    if "backward" in args.op:
        # The scores again and the gradients of query and key; those of the scores and value.
        return sizes["heads"] * (3 * like_scores + 2 * like_output)
    return sizes["heads"] * (like_scores + like_output)


def _flops(args: Arguments) -> int:
    """Like torch's counter, this counts the scores that a causal mask or a window hides."""
    sizes = _sizes(args)
    scores = sum(count * queries * keys for count, queries, keys in _sequences(args, sizes))
    return round(scores) * _flops_per_score(args, sizes)


def is_bottom_right(op: str, custom_mask_type: object) -> bool:
    """Whether a causal mask or a window lines the last query up with the last key."""
    return op in _BOTTOM_RIGHT or custom_mask_type == _BOTTOM_RIGHT_MASK


def _executed_flops(args: Arguments) -> int:
    sizes, band = _sizes(args), _band(args)
    bottom_right = is_bottom_right(args.op, args.get("custom_mask_type"))
    scores = 0.0
    for count, queries, keys in _sequences(args, sizes):
        shift = keys - queries if bottom_right else 0
        visible = queries * keys
        if band.after is not None:
            visible = _scores_up_to(shift + band.after, queries, keys)
        if band.before is not None:
            visible -= _scores_up_to(shift - band.before - 1, queries, keys)
        scores += count * visible
    return round(scores) * _flops_per_score(args, sizes)


def _scores_up_to(diagonal: float, queries: float, keys: float) -> float:
    """The elements that `tril(diagonal)` keeps of a [queries, keys] matrix."""

    def triangle(side: float) -> float:
        return max(side, 0) * (max(side, 0) + 1) / 2

    unbounded = triangle(queries + diagonal) - triangle(diagonal)
    past_last_key = triangle(queries + diagonal - keys) - triangle(diagonal - keys)
    return unbounded - past_last_key


def _bytes(args: Arguments) -> int:
    read = {}
    written = None
    if args.get("block_table") is not None:
        sizes = _sizes(args)
        rows = sizes["batch"] * sizes["kv_len"] * sizes["kv_heads"]
        read = {"key": rows * sizes["head_dim"], "value": rows * sizes["head_dim_v"]}
    if args.has("out") and "backward" not in args.op:
        read["out"] = 0
        written = (args.tensor("out"), *args.signature.output_tensors)
    return whole_tensors(args, read, written)


def _cells(sizes: Sizes) -> dict[str, Any]:
    heads, kv_heads = sizes["heads"], sizes["kv_heads"]
    options = ("causal", "masked", "dropout", "window", "packed")
    return {
        "B": sizes["batch"],
        "H": heads if heads == kv_heads else f"{heads}/{kv_heads}",
        "Lq": sizes["q_len"],
        "Lkv": sizes["kv_len"],
        "D": sizes["head_dim"],
        "opt": "".join(name[0] for name in options if sizes[name]),
    }


def _brief(cells: dict[str, Any]) -> str:
    return "{B}x{H}x{Lq}x{Lkv}x{D} {opt}".format(**cells).rstrip()


SDPA = Family(
    "sdpa",
    OpSet(
        """_scaled_dot_product_* scaled_dot_product_attention _flash_attention_*
        _efficient_attention_* _cudnn_attention_* torch_attn::_varlen_attn*
        higher_order::flex_attention*"""
    ),
    sizes=_sizes,
    flops=_flops,
    executed_flops=_executed_flops,
    bytes=_bytes,
    columns=Columns(
        cells=_cells,
        brief=_brief,
        legend={"H": "H: query/key heads", "opt": "opt: causal, masked, dropout, window, packed"},
        text=("opt",),
        foldable=("B", "opt"),
    ),
    abbreviations={
        "higher_order.": "",
        "torch_attn._": "",
        "_scaled_dot_product_": "",
        "_attention": "",
        "backward": "bwd",
    },
    tolerance_factor=3,  # its kernels round the scores on the way
)
