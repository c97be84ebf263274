"""What each kind of op needs of its inputs, beyond their layout and summaries."""

# Rules run in this order, but those of `saved` come last.
from shapelog.rebuild.rules import (
    domains,
    groups,
    indexing,
    linalg,
    losses,
    masks,
    patterns,
    saved,
    segments,
)

__all__ = [
    "domains",
    "groups",
    "indexing",
    "linalg",
    "losses",
    "masks",
    "patterns",
    "saved",
    "segments",
]
