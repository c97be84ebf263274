"""What any backend's attention call asks for."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shapelog.core.ops import family_of, traits
from shapelog.core.ops.attention import (
    MASK_NAMES,
    QUERY_OFFSETS,
    is_bottom_right,
    is_sequence_first,
)
from shapelog.rebuild.bound import Call


def first_given(call: Call, *names: str) -> Any:
    """Each backend has its own name for an argument."""
    given = (call.arguments.get(name) for name in names)
    return next((value for value in given if value is not None), None)


def mask_of(call: Call) -> Tensor | None:
    return first_given(call, *MASK_NAMES)


def is_plain(call: Call) -> bool:
    """Whether it is attention that `scaled_dot_product_attention` could do: not packed, say."""
    name = str(call.op)
    if family_of(name) != "sdpa" or name in traits.RETURNS_ONLY_SAVED:
        return False
    extras = first_given(
        call, *QUERY_OFFSETS, "alibi_slopes", "seqused_k", "seqlen_k", "block_table"
    )
    return call.arguments["query"].dim() == 4 and (extras is None or not is_sequence_first(name))


def heads_first(call: Call, tensor: Tensor) -> Tensor:
    """As [batch, heads, length, size], or back again."""
    return tensor.transpose(1, 2) if is_sequence_first(str(call.op)) else tensor


class Band(NamedTuple):
    """Query `i` sees the keys from `i + lowest` to `i + highest`. None is no bound."""

    lowest: int | None
    highest: int | None

    def within(self, queries: int, keys: int) -> "Band":
        """Without the bounds that hide nothing. A plain causal bound stays, as kernels know it."""
        lowest, highest = self
        if lowest is not None and lowest <= 1 - queries:
            lowest = None
        if highest and highest >= keys - 1:
            highest = None
        return Band(lowest, highest)

    def visible(self, queries: range, keys: int, device: torch.device) -> Tensor:
        mask = torch.ones(len(queries), keys, dtype=torch.bool, device=device)
        if self.lowest is not None:
            mask.triu_(queries.start + self.lowest)
        if self.highest is not None:
            mask.tril_(queries.start + self.highest)
        return mask


def band_of(call: Call) -> Band:
    """What causality and a sliding window leave of the keys."""
    name, args = str(call.op), call.arguments
    before, after = args.get("window_size_left"), args.get("window_size_right")
    if isinstance(args.get("window_size"), int):  # this one counts the query's own position
        before = args["window_size"] - 1
    if args.get("is_causal") or args.get("custom_mask_type"):
        after = 0
    shift = 0
    if is_bottom_right(name, args.get("custom_mask_type")):
        shift = heads_first(call, args["key"]).size(2) - heads_first(call, args["query"]).size(2)
    return Band(
        None if before is None or before < 0 else shift - before,
        None if after is None or after < 0 else shift + after,
    )


def learns_mask(call: Call) -> bool:
    args = call.arguments
    return bool(args.get("bias_requires_grad") or any(args.get("grad_input_mask", ())[3:]))


def portable_attention(call: Call) -> tuple[Tensor, Tensor]:
    """The output and the logsumexp of a forward call, from ops that any device has."""
    query, key, value = (heads_first(call, call.arguments[n]) for n in ("query", "key", "value"))
    wide = torch.promote_types(query.dtype, torch.float32)
    sharing = query.size(1) // key.size(1)
    key, value = (tensor.to(wide).repeat_interleave(sharing, 1) for tensor in (key, value))
    scores = query.to(wide) @ key.mT * (call.arguments.get("scale") or query.size(-1) ** -0.5)
    if (mask := mask_of(call)) is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    visible = band_of(call).visible(range(query.size(2)), key.size(2), query.device)
    scores = scores.where(visible, -torch.inf)
    weights = torch.dropout(scores.softmax(-1), call.arguments.get("dropout_p", 0.0), True)
    return heads_first(call, (weights @ value).to(query.dtype)), scores.logsumexp(-1)
