"""Whether a call may round its fp32 inputs to TF32."""

import os

from shapelog._torch import internals
from shapelog.core.ops import family_of
from shapelog.core.signature import Signature

# By family, as `torch.backends` names them. Attention's kernels obey none.
_SETTINGS = {"gemm": "matmul", "conv": "conv", "rnn": "rnn"}
_REGIONS_WITH_PRODUCTS = ("fused.linear_cross_entropy", "region.")


def setting_of(op: str) -> str | None:
    """Which of torch's TF32 settings the op obeys: `matmul`, `conv`, `rnn` or none."""
    return "matmul" if op.startswith(_REGIONS_WITH_PRODUCTS) else _SETTINGS.get(family_of(op))


def matters_to(signature: Signature) -> bool:
    """Whether this is a call on a GPU that TF32 can change."""
    if setting_of(signature.op) is None or signature.device != "cuda":
        return False
    dtypes = {t.dtype for t in signature.input_tensors if t.is_floating or t.dtype == "c64"}
    return bool(dtypes) and dtypes <= {"f32", "c64"}


def is_allowed(signature: Signature) -> bool | None:
    """For a call that is made now. None if TF32 cannot change it."""
    setting = setting_of(signature.op)
    if setting is None or not matters_to(signature):
        return None
    is_overruled = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"  # by NVIDIA's libraries
    return internals.fp32_precision("cuda", setting) == "tf32" and not is_overruled
