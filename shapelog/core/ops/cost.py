"""A call's named sizes, FLOPs and bytes: by the user's rule if there is one, else its family's."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from shapelog.core.ops import traits
from shapelog.core.ops.arguments import Arguments, Unknown
from shapelog.core.ops.families import family_of, family_record
from shapelog.core.ops.family import Sizes
from shapelog.core.ops.user_rules import user_costs
from shapelog.core.signature import Signature

T = TypeVar("T")


@dataclass(frozen=True)
class Costs:
    """Of one call. `given` is what a user's rule returned for it, now or when it was logged."""

    signature: Signature
    given: Mapping[str, Any]

    @property
    def sizes(self) -> Sizes:
        own = {name: size for name, size in self.given.items() if name not in ("flops", "bytes")}
        return family_sizes(self.signature) | own

    @property
    def flops(self) -> int | None:
        if "flops" in self.given:
            return self.given["flops"]
        return _apply(family_record(self.signature.op).flops, self.signature)

    @property
    def executed_flops(self) -> int | None:
        rule = family_record(self.signature.op).executed_flops
        if rule is None or "flops" in self.given:
            return self.flops
        return _apply(rule, self.signature)

    @property
    def bytes(self) -> int | None:
        if "bytes" in self.given:
            return self.given["bytes"]
        if not launches_kernel(self.signature.op):
            return 0
        return _apply(family_record(self.signature.op).bytes, self.signature)


def _apply(rule: Callable[[Arguments], T] | None, signature: Signature) -> T | None:
    if rule is None or any(tensor.layout != "strided" for tensor in signature.input_tensors):
        return None
    try:
        return rule(Arguments(signature))
    except Unknown:
        return None


@functools.cache
def launches_kernel(op: str) -> bool:
    """False for views, allocations and bookkeeping, which cost the device nothing."""
    free = (traits.ALLOCATES_ONLY, traits.REBINDS_SELF, traits.BOOKKEEPING)
    return family_of(op) != "view" and not any(op in trait for trait in free)


def family_sizes(signature: Signature) -> Sizes:
    """All the named sizes of its family, or none of them."""
    return _apply(family_record(signature.op).sizes, signature) or {}


def named_sizes(signature: Signature) -> Sizes:
    """The call in its field's terms, such as `m`, `n` and `k`. Empty for ops that have none."""
    return Costs(signature, user_costs(signature)).sizes


def count_flops(signature: Signature) -> int | None:
    """FLOPs as `torch.utils.flop_counter` counts them, a multiply-add being two; else None."""
    return Costs(signature, user_costs(signature)).flops


def count_bytes(signature: Signature) -> int | None:
    """The least memory traffic of a call, or None if that is not known."""
    return Costs(signature, user_costs(signature)).bytes
