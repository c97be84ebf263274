"""Counts of signatures by op, as `open_logs` and `ShapeLog.logs` give them."""

from collections import Counter
from typing import Any

from shapelog.core.signature.call import Signature


class Logs(dict[str, Counter[Signature]]):
    """Fused patterns can be looked up by name, but are no items, so that no sum counts twice."""

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self.regions: dict[str, Counter[Signature]] = {}

    def add(self, signature: Signature, count: int) -> None:
        by_op = self if signature.region is None else self.regions
        by_op.setdefault(signature.op, Counter())[signature] += count

    def __missing__(self, op: str) -> Counter[Signature]:
        return self.regions[op]
