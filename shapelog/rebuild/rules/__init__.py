"""What each kind of op needs of its inputs, beyond their layout and summaries."""

from shapelog.rebuild.rules import domains, indexing, linalg, losses, saved, segments

__all__ = ["domains", "indexing", "linalg", "losses", "saved", "segments"]
