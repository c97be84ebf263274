"""What two calls have in common when they do the same work in different ways."""

import re
from collections.abc import Hashable

from shapelog.core.ops import bare_name, family_of, family_record
from shapelog.core.ops.brief import main_dtype
from shapelog.core.ops.cost import family_sizes
from shapelog.core.signature import Signature, Symbol, TensorSpec, Value

# The parts of an op's name that say which library runs it.
_BACKEND_WORDS = re.compile(r"cudnn|miopen|mkldnn|native|fused|legit|no_training|no_update|_")
# The named sizes that only say how a call is laid out, or that backends want in different forms.
_BACKEND_SIZES = ("trans_a", "trans_b", "kv_heads", "packed")


def without_layout(signature: Signature) -> Hashable:
    """An `out` is left out too, as compiled code passes one to calls that eager code does not."""

    def plain(value: Value) -> Hashable:
        if isinstance(value, TensorSpec):
            return value.shape, value.dtype, value.device
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        if isinstance(value, Symbol) and value.kind == "memory_format":
            return None
        return None if isinstance(value, float) and signature.any_floats else value

    return tuple(plain(value) for name, value in signature.inputs if name != "out")


def without_backend(signature: Signature) -> Hashable:
    """None for a call that no other op could have made."""
    family = family_of(signature.op)
    if family == "gemm":  # whose ops differ in what they compute, such as a bias
        return None
    if family != "norm" and not family_record(signature.op).sizes:
        return None
    if sizes := family_sizes(signature):
        work = tuple(item for item in sizes.items() if item[0] not in _BACKEND_SIZES)
        return "backward" in signature.op, main_dtype(signature), work
    if family == "norm" and signature.input_tensors:
        name = _BACKEND_WORDS.sub("", bare_name(signature.op))
        return name, main_dtype(signature), signature.input_tensors[0].shape
    return None
