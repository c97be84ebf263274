"""Values as strict JSON: the stored form, and the canonical form that ids hash."""

import dataclasses
import math
from typing import Any

from shapelog._util.limits import MAX_NESTING
from shapelog.core.signature.values import Mask, Opaque, Summary, Symbol, TensorSpec, Value

_SYMBOL_KINDS = (
    "dtype",
    "device",
    "layout",
    "memory_format",
    "qscheme",
    "variable",
    "triton_dtype",
)


def encode(value: Value) -> Any:
    """Scalars and lists are themselves; anything else is an object with one key, its kind."""
    match value:
        case TensorSpec():
            return {"tensor": _encode_tensor(value)}
        case tuple():
            return [encode(item) for item in value]
        case Symbol(kind, name):
            return {kind: name}
        case Opaque(type_name):
            return {"opaque": type_name}
        case complex():
            return {"complex": [encode(value.real), encode(value.imag)]}
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
    return value


def _encode_tensor(spec: TensorSpec) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "shape": spec.shape,
        "dtype": spec.dtype,
        "strides": spec.strides,
        "device": spec.device,
    }
    if spec.offset:
        fields["offset"] = spec.offset
    if spec.same_as is not None:
        fields["same_as"] = spec.same_as
    if spec.layout != "strided":
        fields["layout"] = spec.layout
    if spec.summary is not None:
        fields["summary"] = dataclasses.asdict(spec.summary)
    if spec.sparsity is not None:
        fields["sparsity"] = spec.sparsity
    if spec.mask is not None:
        fields["mask"] = dataclasses.asdict(spec.mask)
        if spec.mask.documents is None:
            del fields["mask"]["documents"]
    if spec.groups is not None:
        fields["groups"] = spec.groups
    return fields


def canonical(value: Value, any_floats: bool) -> Any:
    """The part of a value that makes two calls the same. Changing this changes stored ids."""
    match value:
        case TensorSpec():
            where = [value.device, value.offset, value.same_as, value.layout]
            return {"tensor": [value.dtype, value.shape, value.significant_strides, *where]}
        case tuple():
            return [canonical(item, any_floats) for item in value]
        case float() if any_floats:
            return {"float": None}
    return encode(value)


def decode(data: Any, depth: int = 0) -> Value:
    """The inverse of `encode`. Raises ValueError or TypeError on anything that it cannot write."""
    if depth > MAX_NESTING:
        raise ValueError(f"lists nest more than {MAX_NESTING} deep")
    if isinstance(data, list):
        return tuple(decode(item, depth + 1) for item in data)
    if isinstance(data, int) and abs(data) >= 2**64:
        raise ValueError("an integer is wider than 64 bits")
    if isinstance(data, str):
        data.encode()  # refuses a lone surrogate, which Parquet cannot store
    if not isinstance(data, dict):
        return data
    match list(data.items()):
        case [("tensor", dict(fields))]:
            return _decode_tensor(fields)
        case [("float", "nan" | "inf" | "-inf" as text)]:
            return float(text)
        case [("complex", [real, imag])]:
            return complex(decode(real), decode(imag))  # type: ignore[arg-type]
        case [("opaque", str(type_name))]:
            return Opaque(type_name)
        case [(kind, str(name))] if kind in _SYMBOL_KINDS:
            return Symbol(kind, name)
    raise ValueError(f"unknown kind of value with keys {list(data)}")


def _decode_tensor(fields: dict[str, Any]) -> TensorSpec:
    lists = {
        k: tuple(fields[k])
        for k in ("shape", "strides", "sparsity", "groups")
        if fields.get(k) is not None
    }
    summary = Summary(**fields["summary"]) if "summary" in fields else None
    mask = _decode_mask(fields["mask"]) if "mask" in fields else None
    spec = TensorSpec(**{**fields, **lists, "summary": summary, "mask": mask})
    numbers = [*spec.shape, *(spec.strides or ()), *(spec.sparsity or ()), *(spec.groups or ())]
    if not all(
        type(n) is int and 0 <= n < 2**63 for n in (*numbers, spec.offset, spec.same_as or 0)
    ):
        raise ValueError("a tensor's sizes, strides and offset must be whole numbers")
    if spec.strides is not None and len(spec.strides) != len(spec.shape):
        raise ValueError("a tensor needs one stride per dimension")
    if not all(isinstance(name, str) for name in (spec.dtype, spec.device, spec.layout)):
        raise ValueError("a tensor's dtype, device and layout must be names")
    return spec


def _decode_mask(fields: dict[str, Any]) -> Mask:
    spans = fields.get("spans") and tuple((start, end) for start, end in fields["spans"])
    documents = tuple(map(tuple, fields.get("documents") or ()))
    mask = Mask(**{**fields, "spans": spans or None, "documents": documents or None})
    numbers = [mask.lowest or 0, mask.highest or 0, *(n for span in spans or () for n in span)]
    if not all(type(n) is int and abs(n) < 2**62 for n in numbers):
        raise ValueError("a mask's diagonals and spans must be whole numbers")
    if not all(type(n) is int and 0 < n < 2**62 for lengths in documents for n in lengths):
        raise ValueError("the lengths of a mask's documents must be positive whole numbers")
    return mask
