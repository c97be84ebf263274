"""What we know about particular ops, without importing torch."""

from shapelog.core.ops.cost import count_bytes, count_flops, launches_kernel, named_sizes
from shapelog.core.ops.families import FAMILIES, family_of, family_record
from shapelog.core.ops.names import bare_name, op_matcher, packet_of, related_ops, select_ops
from shapelog.core.ops.user_rules import user_costs_json

__all__ = [
    "FAMILIES",
    "bare_name",
    "count_bytes",
    "count_flops",
    "family_of",
    "family_record",
    "launches_kernel",
    "named_sizes",
    "op_matcher",
    "packet_of",
    "related_ops",
    "select_ops",
    "user_costs_json",
]
