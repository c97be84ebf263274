"""Counting a training kernel's forward and backward passes together, once."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from shapelog.bench.replay.outcomes import Reason
from shapelog.core.ops import family_of
from shapelog.core.ops.regions import backward_of, is_backward
from shapelog.core.signature import Signature, TensorSpec

if TYPE_CHECKING:
    from shapelog.bench.replay.results import Result


def training_id(signature: Signature) -> str | None:
    """What a region or an attention call shares with its other pass. Other calls have none."""
    if signature.region is not None:
        if is_backward(signature):
            return signature.id
        return backward_of(signature).id if signature.region.requires_grad else None
    if family_of(signature.op) != "sdpa":
        return None
    arguments = signature.arguments
    operands = [arguments.get(name) for name in ("query", "key", "value")]
    shared = (
        signature.op.replace("_backward", "").replace("_forward", ""),
        [(each.shape, each.dtype) for each in operands if isinstance(each, TensorSpec)],
        bool(arguments.get("is_causal")),
        bool(arguments.get("dropout_p")),
    )
    return hashlib.sha256(repr(shared).encode()).hexdigest()[:16]


def with_their_forwards(judged: Sequence["Result"], results: Sequence["Result"]) -> list["Result"]:
    """`judged`, and the forward rows among `results` whose verdict is that of one of them."""
    passes = {(row.position, row.training_id) for row in judged if row.with_forward}
    waiting = (row for row in results if row.reason == Reason.ONE_PASS)
    return [*judged, *(row for row in waiting if (row.position, row.training_id) in passes)]


def counted_once(results: Sequence["Result"]) -> list["Result"]:
    """The same rows, but a forward one loses the calls that a backward row's time includes."""
    included: dict[tuple[int, str | None], Counter[str]] = defaultdict(Counter)
    for result in results:
        if result.with_forward and result.training_id:
            included[result.position, result.training_id].update(result.calls_by_model)
    counted = []
    for result in results:
        spare = included.get((result.position, result.training_id))
        if spare and not result.with_forward and "backward" not in result.op:
            taken = result.calls_by_model & spare
            spare.subtract(taken)
            left = [count - taken[model] for model, count in result.calls_by_model.items()]
            result = replace(result, count=result.count - taken.total(), model_counts=left)
        counted.append(result)
    return counted
