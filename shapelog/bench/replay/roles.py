"""Which implementation the others are checked against, and which ones have rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from shapelog._util.errors import ShapeLogError
from shapelog._util.spelling import setting
from shapelog.bench.replay.impls import ATEN, Impl


@dataclass(frozen=True)
class Roles:
    """Implementations go by their index in `impls`. The first is the reference, which is trusted.

    The reference need not be the baseline for speed, and runs untimed if it has no row.
    """

    impls: Sequence[Impl]
    rows: Sequence[int]  # in the order of the results, so the baseline comes first
    checked: Sequence[int]

    @classmethod
    def in_order(cls, impls: Sequence[Impl]) -> "Roles":
        """The first is both the reference and the baseline."""
        return cls(impls, range(len(impls)), range(1, len(impls)))


def assign_roles(named: Sequence[Impl], reference: Impl | None, check_only: bool) -> Roles:
    """With no `reference`, the user's code is checked against `aten`, and torch's among itself."""
    has_users = any(impl.traits.is_users for impl in named)
    if reference is None:
        reference = ATEN if has_users or (check_only and len(named) == 1) else named[0]
    impls, rows = [reference], []
    for impl in named:
        if 0 not in rows and impl.runs_same_code(reference):
            impls[0] = impl
            rows.append(0)
        else:
            rows.append(len(impls))
            impls.append(impl)
    checked = list(range(1, len(impls)))
    if has_users and reference.traits.is_users:  # which may differ from torch on purpose
        checked = [index for index in checked if impls[index].traits.is_users]
    if not check_only:
        return Roles(impls, rows, checked)
    if not checked:
        raise ShapeLogError(f"there is nothing to check; name a kernel with {setting('impls')}")
    return Roles.in_order([impls[index] for index in (0, *checked)])
