"""The record that holds all that shapelog knows about one family of ops."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from shapelog.core.ops.arguments import Arguments
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.traffic import whole_tensors

# A call in its field's terms. Values are numbers, booleans, tuples of integers, or None.
Sizes: TypeAlias = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Columns:
    """How tables show a family's named sizes."""

    cells: Callable[[Sizes], dict[str, Any]]  # by header
    brief: Callable[[dict[str, Any]], str]  # those cells in a few words
    legend: Mapping[str, str]  # each part is shown with the column that has this header
    text: tuple[str, ...] = ()  # the headers of columns that are not numbers
    foldable: tuple[str, ...] = ()  # those that move to the legend if every row is alike


@dataclass(frozen=True)
class Family:
    """Its rules may raise `Unknown`. `sizes` and `flops` must serve every member."""

    name: str
    members: OpSet
    sizes: Callable[[Arguments], Sizes] | None = None
    flops: Callable[[Arguments], int] | None = None
    executed_flops: Callable[[Arguments], int] | None = None  # if kernels skip some of `flops`
    bytes: Callable[[Arguments], int] = whole_tensors
    columns: Columns | None = None
    abbreviations: Mapping[str, str] = field(default_factory=dict)  # for parts of ops' names
    tolerance_factor: float = 1.5  # the roundings by which two right results may differ
