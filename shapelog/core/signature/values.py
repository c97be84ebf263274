"""The values that a call's arguments and outputs are made of, and how they read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias


class DType(NamedTuple):
    """A dtype's name in torch, and the bytes of one element."""

    torch_name: str
    itemsize: int


# The short names are part of every id, so they never change. Other dtypes keep torch's name.
DTYPES = {
    "bf16": DType("bfloat16", 2),
    "f16": DType("float16", 2),
    "f32": DType("float32", 4),
    "f64": DType("float64", 8),
    "f8e4m3fn": DType("float8_e4m3fn", 1),
    "f8e4m3fnuz": DType("float8_e4m3fnuz", 1),
    "f8e5m2": DType("float8_e5m2", 1),
    "f8e5m2fnuz": DType("float8_e5m2fnuz", 1),
    "f8e8m0fnu": DType("float8_e8m0fnu", 1),
    "f4e2m1fnx2": DType("float4_e2m1fn_x2", 1),
    "c32": DType("complex32", 4),
    "c64": DType("complex64", 8),
    "c128": DType("complex128", 16),
    "i8": DType("int8", 1),
    "i16": DType("int16", 2),
    "i32": DType("int32", 4),
    "i64": DType("int64", 8),
    "u8": DType("uint8", 1),
    "u16": DType("uint16", 2),
    "u32": DType("uint32", 4),
    "u64": DType("uint64", 8),
    "b8": DType("bool", 1),
}
_SHORT_NAMES = {dtype.torch_name: short for short, dtype in DTYPES.items()}


def short_dtype(torch_name: str) -> str:
    """`torch.bfloat16` or `bfloat16` gives `bf16`."""
    name = torch_name.removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Those that torch gives a new tensor of this shape."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


@dataclass(frozen=True, slots=True)
class Summary:
    """What an integer or boolean tensor held when its call was first seen."""

    low: int
    high: int
    low_share: float  # of the elements that equal `low`: a mask's gaps, padding, ignored targets
    next_low: int  # the least value above `low`, or `low` if there is none
    ascending: bool  # along the last dimension
    distinct: bool


@dataclass(frozen=True, slots=True)
class Mask:
    """Which keys an attention mask lets each query see.

    Query `i` sees key `j` if `lowest <= j - i <= highest`, `j` is in its sequence's span, and
    both lie in one document.
    """

    lowest: int | None = None
    highest: int | None = None
    spans: tuple[tuple[int, int], ...] | None = None  # each sequence's first key, and its end
    biased: bool = False  # whether it adds anything to the scores that it lets through
    finite: bool = False  # whether it hides a score with a large number instead of -inf
    # If documents are packed end to end: their lengths, for each sequence.
    documents: tuple[tuple[int, ...], ...] | None = None

    @property
    def is_shaped(self) -> bool:
        """Whether it hides any key."""
        return (self.lowest, self.highest, self.spans, self.documents) != (None,) * 4

    @property
    def window(self) -> int | None:
        if self.lowest is None or self.highest is None:
            return None
        return self.highest - self.lowest + 1

    def __str__(self) -> str:
        """Its kind, without the lengths of padding and documents, which change with every batch."""
        words = []
        if self.highest is not None:
            words.append(f"causal{self.highest:+}" if self.highest else "causal")
        if self.window is not None:
            words.append(f"window {self.window}")
        elif self.lowest is not None:
            words.append(f"from {self.lowest:+}")
        if self.documents is not None:
            words.append("packed")
        if self.spans is not None:
            words.append("padded")
        if self.biased:
            words.append("bias")
        return " ".join(words) or "hides nothing"


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """All that a log holds of one tensor."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None  # None for layouts that have none
    device: str
    offset: int = 0  # bytes past a 16-byte boundary
    same_as: int | None = None  # the earlier input tensor that this one is, by position
    layout: str = "strided"
    summary: Summary | None = None
    sparsity: tuple[int, int] | None = None  # if sparse: stored entries, and dense dimensions
    mask: Mask | None = None  # if it is an attention mask of a known structure
    groups: tuple[int, ...] | None = None  # if it ends a grouped product's groups: their sizes

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize if self.dtype in DTYPES else 1

    @property
    def torch_dtype(self) -> str:
        return DTYPES[self.dtype].torch_name if self.dtype in DTYPES else self.dtype

    @property
    def is_floating(self) -> bool:
        return self.dtype.startswith(("f", "bf"))

    @property
    def extent(self) -> int:
        """The elements of storage that it spans."""
        if self.strides is None:
            return self.sparsity[0] if self.sparsity else self.numel
        dims = zip(self.shape, self.strides, strict=True)
        return self.numel and 1 + sum((size - 1) * stride for size, stride in dims)

    @property
    def significant_strides(self) -> tuple[int | None, ...] | None:
        """The strides, without those of size-1 dimensions, which address nothing."""
        if self.strides is None:
            return None
        return tuple(None if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def is_contiguous(self) -> bool:
        if self.strides is None:
            return False
        dims = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in dims)

    def __str__(self) -> str:
        text = f"{self.dtype}[{','.join(map(str, self.shape))}]"
        if self.layout != "strided":
            return f"{text}<{self.layout}>"
        if self.strides is not None and not self.is_contiguous:
            text += f"{{{','.join(map(str, self.strides))}}}"
        return text if self.mask is None else f"{text}<{self.mask}>"


@dataclass(frozen=True, slots=True)
class Symbol:
    """One of torch's named constants."""

    kind: str  # dtype, device, layout, memory_format, qscheme, triton_dtype or variable
    name: str  # bfloat16, cuda, strided, channels_last, ...

    def __str__(self) -> str:
        if self.kind == "device":
            return f"device(type={self.name!r})"
        return f"tl.{self.name}" if self.kind == "triton_dtype" else f"torch.{self.name}"


# torch's enums in their C++ order, as schema defaults and profiler traces number them.
_ENUMS = {
    "ScalarType": (
        "dtype",
        """uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool
        qint8 quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16
        float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64""",
    ),
    "Layout": ("layout", "strided sparse_coo sparse_csr _mkldnn sparse_csc sparse_bsr sparse_bsc"),
    "MemoryFormat": (
        "memory_format",
        "contiguous_format preserve_format channels_last channels_last_3d",
    ),
}


def enum_symbol(schema_type: str, number: int) -> Symbol | None:
    """The constant that `number` stands for in an argument of this type, if it is an enum."""
    kind, names = _ENUMS.get(schema_type.removeprefix("Optional[").removesuffix("]"), ("", ""))
    return Symbol(kind, names.split()[number]) if 0 <= number < len(names.split()) else None


@dataclass(frozen=True, slots=True)
class Opaque:
    """An object of which only the type is kept."""

    type_name: str

    def __str__(self) -> str:
        return f"<{self.type_name}>"


Value: TypeAlias = (
    "TensorSpec | Symbol | Opaque | tuple[Value, ...] | bool | int | float | complex | str | None"
)


def tensors_in(value: Value) -> Iterator[TensorSpec]:
    """The tensors in an argument, however deeply its lists nest."""
    if isinstance(value, TensorSpec):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)


def to_text(value: Value) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(to_text, value))}]"
    return repr(value) if isinstance(value, str) else str(value)
