"""Matrix products: [batch, m, k] @ [batch, k, n]."""

from typing import Any

from shapelog.core.ops.arguments import Arguments
from shapelog.core.ops.family import Columns, Family, Sizes
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.traffic import whole_tensors
from shapelog.core.signature import Signature, TensorSpec

GROUPED = OpSet("_grouped_mm _scaled_grouped_mm*")
_PACKED_WEIGHT = OpSet("_weight_int?pack_mm*")


def operands(signature: Signature) -> tuple[TensorSpec, TensorSpec]:
    """The two matrices that a GEMM multiplies."""
    return _operands(Arguments(signature))


def _operands(args: Arguments) -> tuple[TensorSpec, TensorSpec]:
    """`self` is the left operand only where it is not a bias."""
    left = args.tensor("mat1", "batch1", "mat", "self", min_dims=1)
    right = args.tensor("mat2", "batch2", "vec", "tensor", "other", min_dims=1)
    return left, right


def _is_transposed(matrix: TensorSpec) -> bool:
    """Whether it is stored column by column."""
    strides = matrix.significant_strides or ()
    return len(strides) >= 2 and strides[-2] == 1 and strides[-1] not in (1, None)


def _sizes(args: Arguments) -> Sizes:
    left, right = _operands(args)
    batch, m, k = (1, 1, *left.shape)[-3:]
    n = right.shape[-1] if len(right.shape) > 1 else 1
    if left.dtype == "f4e2m1fnx2":  # two numbers in each element
        k *= 2
    sizes = {"batch": batch, "m": m, "n": n, "k": k}
    sizes |= {"trans_a": _is_transposed(left), "trans_b": _is_transposed(right)}
    if args.op in _PACKED_WEIGHT:
        sizes |= {"n": _packed_features(args), "trans_b": True}
    if args.op in GROUPED:
        sizes |= _grouped_sizes(args, left, right)
    return sizes


def _packed_features(args: Arguments) -> int:
    """Each device packs an int4 weight in its own way, but its scales are always [k / group, n]."""
    if args.has("scales"):
        return args.tensor("mat2").shape[0]
    return args.tensor("qScaleAndZeros", "qScale", min_dims=2).shape[1]


def _grouped_sizes(args: Arguments, left: TensorSpec, right: TensorSpec) -> Sizes:
    """The size that the groups share out counts them all together, so FLOPs stay 2 * m * n * k."""
    if len(left.shape) == len(right.shape) == 3:
        groups, rows, _ = left.shape
        return {"batch": 1, "m": groups * rows, "groups": groups}
    stacked = [operand for operand in (left, right) if len(operand.shape) == 3]
    per_group = stacked[0] if stacked else args.tensor("offs", min_dims=1)
    return {"batch": 1, "groups": per_group.shape[0]}


def _flops(args: Arguments) -> int:
    sizes = _sizes(args)
    return 2 * sizes["batch"] * sizes["m"] * sizes["n"] * sizes["k"]


def _bytes(args: Arguments) -> int:
    read = {}
    if args.get("beta") == 0:
        read["self"] = 0
    if args.op in GROUPED:
        left, right = _operands(args)
        if (len(left.shape), len(right.shape)) == (2, 3):  # an expert with no row is not read
            read["mat2"] = left.shape[0] * right.shape[1] * right.shape[2]
    return whole_tensors(args, read)


def _cells(sizes: Sizes) -> dict[str, Any]:
    form = "".join("T" if sizes[name] else "N" for name in ("trans_a", "trans_b"))
    dimensions = {"B": sizes["batch"], "M": sizes["m"], "N": sizes["n"], "K": sizes["k"]}
    return {**dimensions, "T": form, "G": sizes.get("groups")}


def _brief(cells: dict[str, Any]) -> str:
    text = "{M}x{N}x{K} {T}".format(**cells)
    if cells["B"] != 1:
        text = f"{cells['B']}*{text}"
    if cells["G"] is not None:
        text += f" g{cells['G']}"
    return text


GEMM = Family(
    "gemm",
    OpSet(
        """mm addmm bmm baddbmm addbmm mv addmv dot vdot _addmm_activation _int_mm _scaled_mm*
        _grouped_mm _scaled_grouped_mm* _weight_int?pack_mm*"""
    ),
    sizes=_sizes,
    flops=_flops,
    bytes=_bytes,
    columns=Columns(
        cells=_cells,
        brief=_brief,
        legend={
            "M": "[B, M, K] @ [B, K, N]; T: whether each operand is transposed",
            "G": "G: groups, which are counted together",
        },
        text=("T",),
        foldable=("B",),
    ),
)
