"""What each kind of op needs of its inputs, beyond their layout and summaries."""

# Rules run in this order, but those of `saved` come last.
from shapelog.rebuild.rules import (
    domains,
    fused,
    groups,
    indexing,
    linalg,
    losses,
    masks,
    saved,
    segments,
)

__all__ = [
    "domains",
    "fused",
    "groups",
    "indexing",
    "linalg",
    "losses",
    "masks",
    "saved",
    "segments",
]
