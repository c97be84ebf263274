"""What we know about particular ops, without importing torch."""

from shapelog.ops import attention, conv, gemm  # noqa: F401  (they register their rules)
from shapelog.ops.cost import count_bytes, count_flops, named_sizes
from shapelog.ops.families import FAMILIES, family_of
from shapelog.ops.names import bare_name, op_matcher, packet_of, related_ops, select_ops

__all__ = [
    "FAMILIES",
    "bare_name",
    "count_bytes",
    "count_flops",
    "family_of",
    "named_sizes",
    "op_matcher",
    "packet_of",
    "related_ops",
    "select_ops",
]
