"""Rows of a log as NumPy arrays, with one element for each row."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog.core.ops.cost import Costs
from shapelog.core.ops.members import OpSet
from shapelog.core.signature import DTYPES

Array: TypeAlias = np.ndarray
Parser: TypeAlias = Callable[[str, str, str | None], Costs]  # of `op`, `args` and `user_costs`

_MOST_DIMS = 8


@dataclass(frozen=True)
class Tensors:
    """One operand of each call. Shapes are padded on the left with 1, and strides with 0."""

    present: Array
    dims: Array
    shape: Array
    strides: Array
    dtype: Array

    @functools.cached_property
    def numel(self) -> Array:
        return self.shape.prod(axis=1) * self.present

    @functools.cached_property
    def itemsize(self) -> Array:
        return for_each(self.dtype, lambda name: DTYPES[name].itemsize if name in DTYPES else 1)

    @property
    def bytes(self) -> Array:
        return self.numel * self.itemsize

    @property
    def is_dense(self) -> Array:
        """Whether its elements fill their memory, in any order of the dimensions."""
        extent = 1 + ((self.shape - 1) * self.strides).sum(axis=1)
        return (extent == self.numel) | (self.numel <= 1)

    @functools.cached_property
    def is_contiguous(self) -> Array:
        contiguous, inner_elements = np.ones(len(self.shape), bool), 1.0
        for size, stride in zip(self.shape.T[::-1], self.strides.T[::-1], strict=True):
            contiguous &= (stride == inner_elements) | (size <= 1)
            inner_elements = inner_elements * size
        return contiguous

    @functools.cached_property
    def fastest_dim(self) -> Array:
        """The dimension whose neighbours are nearest in memory."""
        walks = (self.shape > 1) & (self.strides > 0)
        return np.where(walks, self.strides, np.inf).argmin(axis=1)

    @property
    def last_dim(self) -> Array:
        """The fastest dimension of a contiguous tensor of this shape."""
        return _MOST_DIMS - 1 - (self.shape[:, ::-1] > 1).argmax(axis=1)


@dataclass(frozen=True)
class Calls:
    """Some rows of a log, read a column at a time."""

    rows: pa.Table
    parse: Parser
    _encoded: dict[str, tuple[list, Array]] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return self.rows.num_rows

    def where(self, chosen: Array) -> "Calls":
        return Calls(self.rows.filter(pa.array(chosen, pa.bool_())), self.parse)

    def number(self, column: str, default: float = np.nan) -> Array:
        numbers = pc.cast(self.rows[column], pa.float64(), safe=False)
        return numbers.fill_null(default).to_numpy()

    def test(self, column: str, holds: Callable[[str], bool]) -> Array:
        """`holds` is asked once for each distinct text."""
        if column not in self._encoded:
            self._encoded[column] = codes(self.rows[column])
        texts, places = self._encoded[column]
        return np.array([bool(holds(text)) for text in texts], bool)[places]

    def given(self, name: str) -> Array:
        """A number among the costs that the rows store, or NaN."""
        found = pc.extract_regex(self.rows["user_costs"], rf'"{name}": *(?P<number>\d+)')
        return pc.struct_field(found, "number").cast(pa.float64()).fill_null(np.nan).to_numpy()

    def are(self, ops: OpSet) -> Array:
        return self.test("op", ops.__contains__)

    def in_family(self, *families: str) -> Array:
        return self.test("family", families.__contains__)

    def args_match(self, pattern: str, among: Array) -> Array:
        """For the few facts that only the arguments' JSON holds, such as their devices."""
        found, start = among.copy(), 0
        for texts in self.rows["args"].chunks:  # one at a time, since filtering copies them
            part = found[start : start + len(texts)]
            matches = pc.match_substring_regex(texts.filter(pa.array(part, pa.bool_())), pattern)
            part[part.copy()] = matches.to_numpy(zero_copy_only=False)
            start += len(texts)
        return found

    def parsed(self) -> list[Costs]:
        sources = (self.rows[name].to_pylist() for name in ("op", "args", "user_costs"))
        return list(map(functools.cache(self.parse), *sources))

    def input(self, position: int | Array) -> Tensors:
        dims, shape = self._padded("input_shapes", position, 1)
        _, strides = self._padded("input_strides", position, 0)
        dtypes, places, present = self._items("input_dtypes", position)
        names = dtypes.take(pa.array(places, mask=~present)).fill_null("").dictionary_encode()
        dtype = np.array(names.dictionary.to_pylist(), str)[names.indices.to_numpy()]
        return Tensors(present, dims, shape, strides, dtype)

    @property
    def output_shape(self) -> Array:
        """Of the first output. An import may have none, and then this is all ones."""
        return self._padded("output_shapes", 0, 1)[1]

    @property
    def has_outputs(self) -> Array:
        return self._items("output_shapes", 0)[2]

    def _items(self, column: str, position: int | Array) -> tuple[pa.Array, Array, Array]:
        """All the items of a column of lists, where each row's wanted one is, and if it has one."""
        lists = self.rows[column].combine_chunks()
        offsets = lists.offsets.to_numpy()
        places = offsets[:-1] + position
        present = places < offsets[1:]
        return lists.values, places * present, present

    def _padded(self, column: str, position: int | Array, padding: int) -> tuple[Array, Array]:
        """The length of each row's wanted list, and its last numbers."""
        lists, places, present = self._items(column, position)
        lengths = np.zeros(len(self), int)
        # A dimension's numbers lie side by side, which makes sums over dimensions far quicker.
        padded = np.full((len(self), _MOST_DIMS), float(padding), order="F")
        if present.any():
            offsets = lists.offsets.to_numpy()
            lengths = (offsets[places + 1] - offsets[places]) * present
            numbers, ends = lists.values.fill_null(padding).to_numpy(), offsets[places + 1]
            for dim in range(1, min(lengths.max(), _MOST_DIMS) + 1):  # from the last
                padded[:, -dim] = np.where(
                    lengths >= dim, numbers.take(ends - dim, mode="clip"), padding
                )
        return lengths, padded


def allow_tf32(rows: pa.Table) -> Array:
    """The setting that each call ran with. Where it is unknown, torch allows TF32 only in cuDNN."""
    is_cudnns = pc.is_in(rows["family"], pa.array(["conv", "rnn"]))
    return pc.coalesce(rows["tf32"], is_cudnns).to_numpy()


def codes(column: pa.ChunkedArray) -> tuple[list[str], Array]:
    """The distinct texts of a column, with any null, and each row's place among them."""
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def for_each(names: Array, value_of: Callable[[str], float]) -> Array:
    """`value_of` is asked once for each distinct name."""
    values, left = np.zeros(len(names)), np.ones(len(names), bool)
    while left.any():
        name = names[left.argmax()]
        alike = names == name
        values[alike] = value_of(str(name))
        left &= ~alike
    return values
