"""What a call is: frozen values, their text and JSON forms, and their id."""

from shapelog.core.signature.call import PHASES, Signature
from shapelog.core.signature.values import (
    DTYPES,
    Mask,
    Opaque,
    Summary,
    Symbol,
    TensorSpec,
    Value,
    contiguous_strides,
    enum_symbol,
    short_dtype,
    tensors_in,
)

__all__ = [
    "DTYPES",
    "PHASES",
    "Mask",
    "Opaque",
    "Signature",
    "Summary",
    "Symbol",
    "TensorSpec",
    "Value",
    "contiguous_strides",
    "enum_symbol",
    "short_dtype",
    "tensors_in",
]
