"""The class of each kind of implementation."""

from collections.abc import Sequence

from shapelog.bench.replay.impls import Impl
from shapelog.bench.replay.worker.answers import Answers
from shapelog.bench.replay.worker.kernels import (
    AttentionBackend,
    CompiledOp,
    ExtensionFunction,
    Implementation,
    RecordedOp,
    UserAttention,
    UserFunction,
)

# By the kinds of `impls.KINDS`.
IMPLEMENTATIONS: dict[str, type[Implementation]] = {
    "aten": RecordedOp,
    "compile": CompiledOp,
    "sdpa": AttentionBackend,
    "user": UserFunction,
    "user_sdpa": UserAttention,
    "answers": Answers,
    "extension": ExtensionFunction,
}


def implement(impl: Impl, others: Sequence[Impl] = ()) -> Implementation:
    """`others` are those that it is compared with."""
    implementation = IMPLEMENTATIONS[impl.kind](impl)
    implementation.matches_attention = any(other.traits.is_attention for other in others)
    return implementation
