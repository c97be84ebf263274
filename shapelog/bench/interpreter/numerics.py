"""The interpreter's builder of operations, with a GPU's arithmetic and with checked memory."""

from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions, TensorHandle

from shapelog.bench.interpreter.faults import CannotJudge
from shapelog.bench.interpreter.memory import Memory, located

# Triton's interpreter keeps these as integers, and so adds up their bits.
_NARROW_FLOATS = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}
_ATOMICS: dict[str, Any] = {
    **dict.fromkeys(("ADD", "FADD"), np.add),
    **dict.fromkeys(("MIN", "UMIN"), np.minimum),
    **dict.fromkeys(("MAX", "UMAX"), np.maximum),
    **{"AND": np.bitwise_and, "OR": np.bitwise_or, "XOR": np.bitwise_xor},
    "XCHG": lambda old, new: new,
}
_TF32_BITS = -(1 << 13)  # tensor cores ignore the rest of an fp32 operand
_tritons_dtype = interpreter._get_np_dtype
_dtypes: dict[str, np.dtype] = {name: np.dtype(kind) for name, kind in _NARROW_FLOATS.items()}


def numpy_dtype(dtype: Any) -> np.dtype:
    """That of the arrays which hold a Triton type's values."""
    name = dtype.scalar.name
    if name not in _dtypes:
        _dtypes[name] = _tritons_dtype(dtype.scalar)
    return _dtypes[name]


def wide(values: np.ndarray) -> np.ndarray:
    """Narrow floats as fp32, and anything else as it is."""
    return (
        values.astype(np.float32) if values.itemsize < 4 and values.dtype.kind in "fV" else values
    )


def wide_sum(reduction: Any, tensor: Any) -> Any:
    """A GPU adds in a tree, which errs far less than adding narrow floats one by one."""
    total = np.sum(wide(tensor.handle.data), axis=reduction.axis, keepdims=reduction.keep_dims)
    return reduction.to_tensor(total, tensor.dtype)


class Builder(InterpreterBuilder):
    """`memory` is that of the launch which is running."""

    memory: Memory

    def __init__(self) -> None:
        super().__init__()
        self.options = InterpreterOptions(sanitize_overflow=False)

    def get_bf16(self, value: float) -> TensorHandle:
        return TensorHandle(np.array([value], _dtypes["bf16"]), tl.bfloat16)

    def cast_impl(self, source: TensorHandle, dtype: Any) -> TensorHandle:
        return self.create_fp_to_fp(source, dtype, None)

    def create_fp_to_fp(self, source: TensorHandle, dtype: Any, rounding: Any) -> TensorHandle:
        values, kind = wide(source.data), numpy_dtype(dtype)
        if dtype.scalar.is_fp8():  # which saturates on a GPU
            values = np.clip(
                values, -float(ml_dtypes.finfo(kind).max), float(ml_dtypes.finfo(kind).max)
            )
        result = values.astype(kind)
        if rounding == ir.ROUNDING_MODE.RTZ:
            result.view(f"u{kind.itemsize}")[abs(wide(result)) > abs(values)] -= 1
        return TensorHandle(result, dtype.scalar)

    def create_dot(
        self, a: TensorHandle, b: TensorHandle, total: TensorHandle, precision: Any, _: Any
    ) -> TensorHandle:
        sides = [a.data, b.data]
        if a.dtype.is_fp32() and precision == ir.INPUT_PRECISION.TF32:
            sides = [(side.view(np.int32) & _TF32_BITS).view(np.float32) for side in sides]
        kind = np.float32 if a.dtype.is_floating() and not a.dtype.is_fp64() else np.float64
        product = np.matmul(sides[0].astype(kind), sides[1].astype(kind)) + wide(total.data)
        return TensorHandle(product.astype(total.data.dtype), total.dtype.scalar)

    def create_masked_load(
        self, pointers: TensorHandle, mask: Any, other: TensorHandle | None, *_: Any, **__: Any
    ) -> TensorHandle:
        dtype = pointers.get_element_ty()
        fill = np.zeros(1, numpy_dtype(dtype)) if other is None else other.data
        lanes = mask.data if isinstance(mask, TensorHandle) else mask
        return TensorHandle(self.memory.load(pointers.data, lanes, fill), dtype)

    def create_masked_store(
        self, pointers: TensorHandle, values: TensorHandle, mask: Any, *_: Any
    ) -> None:
        lanes = mask.data if isinstance(mask, TensorHandle) else mask
        self.memory.store(pointers.data, lanes, values.data)

    def create_atomic_rmw(
        self, op: Any, pointers: TensorHandle, values: TensorHandle, mask: TensorHandle, *_: Any
    ) -> TensorHandle:
        combine, given = _ATOMICS[op.name], values.data
        old = self.memory.update(pointers.data, mask.data, given, lambda old: combine(old, given))
        return TensorHandle(old, values.dtype.scalar)

    def create_atomic_cas(
        self, pointers: TensorHandle, expected: TensorHandle, values: TensorHandle, *_: Any
    ) -> TensorHandle:
        def swap(old: np.ndarray) -> np.ndarray:
            return np.where(old == expected.data, values.data, old)

        everyone = np.ones(pointers.data.shape, bool)
        old = self.memory.update(pointers.data, everyone, values.data, swap)
        return TensorHandle(old, values.dtype.scalar)

    def create_assume(self, condition: TensorHandle) -> None:
        if not condition:
            raise located("it assumes something that is false")

    def create_inline_asm(self, *_: Any) -> None:
        raise CannotJudge("the interpreter cannot run inline assembly")
