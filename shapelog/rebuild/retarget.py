"""The same call on another device, or in another dtype."""

from dataclasses import replace

from shapelog._util.errors import unknown
from shapelog.core.signature import DTYPES, Signature, Symbol, TensorSpec, Value, short_dtype

_ALWAYS_ON_CPU = {"lengths", "batch_sizes", "tensor_indices_or_sections"}


def float_dtype(name: str) -> str:
    """`fp32`, `f32`, `float32` or `torch.float32` gives `f32`."""
    short = short_dtype(name.replace("fp", "f"))
    if short not in DTYPES or not short.startswith(("f", "bf")):
        raise unknown("dtype", name, ("bf16", "fp16", "fp32", "fp64"))
    return short


def retarget(signature: Signature, device: str | None, dtype: str | None = None) -> Signature:
    """Only the call's own device and its first floating-point dtype change.

    So CPU scalars in a GPU call stay on the CPU, and fp32 statistics in a bf16 call stay fp32.
    """
    old_device = signature.device
    new_device = old_device if device is None or signature.host_side else device
    tensors = (*signature.input_tensors, *signature.output_tensors)
    old_dtype = next((t.dtype for t in tensors if t.is_floating and t.dtype in DTYPES), None)
    new_dtype = old_dtype and (dtype or old_dtype)
    if (old_device, old_dtype) == (new_device, new_dtype):
        return signature
    symbols = {Symbol("device", old_device): Symbol("device", new_device)}
    if old_dtype and new_dtype:
        old, new = (Symbol("dtype", DTYPES[name].torch_name) for name in (old_dtype, new_dtype))
        symbols[old] = new

    def change(value: Value, movable: bool = True) -> Value:
        if isinstance(value, tuple):
            return tuple(map(change, value))
        if isinstance(value, Symbol):
            return symbols.get(value, value)
        if isinstance(value, TensorSpec):
            if movable and value.device == old_device:
                value = replace(value, device=new_device)
            if new_dtype and value.dtype == old_dtype:
                offset = value.offset // value.itemsize * DTYPES[new_dtype].itemsize % 16
                value = replace(value, dtype=new_dtype, offset=offset)
        return value

    inputs = tuple((name, change(v, name not in _ALWAYS_ON_CPU)) for name, v in signature.inputs)
    region = signature.region
    if region is not None:
        steps = (
            step._replace(args=change(step.args), kwargs=change(step.kwargs))  # type: ignore[arg-type]
            for step in region.steps
        )
        region = replace(region, steps=tuple(steps))
    outputs = tuple(map(change, signature.outputs))
    return replace(signature, inputs=inputs, outputs=outputs, region=region)
