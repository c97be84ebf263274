"""Matrix products: [batch, m, k] @ [batch, k, n]."""

from shapelog.ops.cost import Sizes, flops_rule, sizes_rule
from shapelog.ops.names import bare_name
from shapelog.signature import Signature, TensorSpec

OPERANDS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "_int_mm": ("self", "mat2"),
    "_scaled_mm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "_addmm_activation": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "addbmm": ("batch1", "batch2"),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
    "dot": ("self", "tensor"),
    "vdot": ("self", "other"),
}


def operands(signature: Signature) -> tuple[TensorSpec, TensorSpec]:
    left, right = OPERANDS[bare_name(signature.op).removesuffix("_")]
    return signature.arguments[left], signature.arguments[right]


def _is_transposed(matrix: TensorSpec) -> bool:
    """Whether it is stored column by column."""
    strides = matrix.significant_strides or ()
    return len(strides) >= 2 and strides[-2] == 1 and strides[-1] not in (1, None)


def _dimensions(signature: Signature) -> tuple[int, int, int, int]:
    a, b = operands(signature)
    batch, m, k = (1, 1, *a.shape)[-3:]
    return batch, m, b.shape[-1] if len(b.shape) > 1 else 1, k


@sizes_rule(*OPERANDS)
def gemm_sizes(signature: Signature) -> Sizes:
    batch, m, n, k = _dimensions(signature)
    trans_a, trans_b = map(_is_transposed, operands(signature))
    return {"batch": batch, "m": m, "n": n, "k": k, "trans_a": trans_a, "trans_b": trans_b}


@flops_rule(*OPERANDS)
def gemm_flops(signature: Signature) -> int:
    batch, m, n, k = _dimensions(signature)
    return 2 * batch * m * n * k
