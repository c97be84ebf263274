"""TunableOp's files of GEMMs: a tuned one's line goes on with its best solution and its time.

GemmTunableOp_Half_TN,tn_64_8_32_ld_32_32_64,Gemm_Hipblaslt_1240,0.0121

BLAS is column-major, so it computes the transpose: its first operand and size are our second.
"""

import csv
import itertools
import operator
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from shapelog.core.ops import packet_of
from shapelog.core.ops.gemm import operands
from shapelog.core.run import Entry
from shapelog.core.signature import DTYPES, Signature, Symbol, TensorSpec, Value, contiguous_strides
from shapelog.interop.binding import benchmarked, bind
from shapelog.interop.source import BadItem, NotExpressible, Parsed
from shapelog.query.calls import CallStats

_TYPE_NAMES = {
    "f32": "float",
    "f64": "double",
    "bf16": "BFloat16",
    "f16": "Half",
    "c64": "c10::complex<float>",
    "c128": "c10::complex<double>",
}
_KINDS = {
    **dict.fromkeys(("aten.mm", "aten.addmm"), "Gemm"),
    **dict.fromkeys(("aten.bmm", "aten.baddbmm"), "GemmStridedBatched"),
}
_DTYPES = {
    **{name: dtype for dtype, name in _TYPE_NAMES.items()},
    **{name.torch_name.capitalize(): dtype for dtype, name in DTYPES.items() if "f8" in dtype},
    **dict.fromkeys(("Float", "tf32"), "f32"),
}
_TYPE = "|".join(map(re.escape, _DTYPES))
_FIRST_CELL = re.compile(
    r'^[ ,;\t"]*(?:Validator|\w*Gemm\w*TunableOp_[\w:<>]+)"? *([,;\t])', re.MULTILINE
)
_OP = re.compile(
    rf"(?P<kind>Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp_(?P<left>{_TYPE})"
    rf"(?:_(?P<right>{_TYPE})_(?P<out>{_TYPE}))?_[NT][NT]"
)
# Early releases of torch wrote neither the leading dimensions nor what follows them.
_PROBLEM = re.compile(
    r"(?P<right>[nt])(?P<left>[nt])_(?P<n>\d+)_(?P<m>\d+)_(?P<k>\d+)(?:_B_(?P<batch>\d+))?"
    r"(?:_ld_(?P<right_step>\d+)_(?P<left_step>\d+)_\d+)?"
    rf"(?:_rw_(?P<rowwise>[01]))?(?:_bias_(?:None|(?P<bias>{_TYPE})))?"
)


def recognises(text: str) -> bool:
    return _FIRST_CELL.search(text, 0, 4096) is not None


def read(text: str) -> Parsed:
    first_cell = _FIRST_CELL.search(text)
    rows = csv.reader(text.split("\n"), delimiter=first_cell[1] if first_cell else ",")
    entries = []
    try:
        for row in rows:
            cells = list(itertools.dropwhile(operator.not_, map(str.strip, row)))
            if cells and not cells[0].startswith(("Validator", "sep=")):
                entries.append(_entry(cells))
    except (ValueError, csv.Error) as error:
        raise BadItem(rows.line_num, error) from error
    return Parsed("tunableop", entries, ("aliasing", "counts"))


def _entry(cells: list[str]) -> Entry:
    name, sizes, _, time, *rest = (*cells, "", "", "")
    op, problem = _OP.fullmatch(name), _PROBLEM.fullmatch(sizes)
    if op is None:
        raise ValueError(f"{name[:60]!r} is not a GEMM such as GemmTunableOp_Half_TN")
    if problem is None or (op["kind"] == "GemmStridedBatched") != bool(problem["batch"]):
        raise ValueError(f"{sizes[:60]!r} does not give the sizes of a {op['kind']}")
    if rest and rest[0].isdigit():
        raise ValueError(f"the time {time},{rest[0]} has a decimal comma instead of a point")
    milliseconds = float(time.replace(",", ".")) if time else None
    return benchmarked(_call(op, problem), milliseconds)


def _call(op: re.Match[str], problem: re.Match[str]) -> Entry:
    m, n, k = (int(problem[size]) for size in "mnk")
    dtype = _DTYPES[op["left"]]
    left = _operand(problem, "left", (m, k), dtype)
    right = _operand(problem, "right", (k, n), _DTYPES[op["right"] or op["left"]])
    caveats = ["strides"] if problem["batch"] or not problem["left_step"] else []
    args: list[Value] = [left, right]
    keywords: dict[str, Value] = {}
    name = "bmm" if problem["batch"] else "mm"
    if op["kind"] == "GemmAndBias":
        name, args = "addmm", [_dense((n,), dtype), left, right]
    elif op["kind"] == "ScaledGemm":
        scales = [(m, 1), (1, n)] if problem["rowwise"] == "1" else [(), ()]
        name, args = "_scaled_mm", [left, right, *(_dense(shape, "f32") for shape in scales)]
        keywords["out_dtype"] = Symbol("dtype", DTYPES[_DTYPES[op["out"] or op["left"]]].torch_name)
        if problem["bias"]:
            keywords["bias"] = _dense((n,), _DTYPES[problem["bias"]])
        caveats.append("arguments")
    return bind(f"aten.{name}.default", args, keywords, 1, caveats=caveats)


def _dense(shape: tuple[int, ...], dtype: str) -> TensorSpec:
    return TensorSpec(shape, dtype, contiguous_strides(shape), "cuda")


def _operand(problem: re.Match[str], side: str, shape: tuple[int, int], dtype: str) -> TensorSpec:
    is_transposed = problem[side] == "t"
    lines, length = reversed(shape) if is_transposed else shape
    step = int(problem[f"{side}_step"] or length)
    strides = (1, step) if is_transposed else (step, 1)
    matrix = TensorSpec(shape, dtype, strides, "cuda")
    if problem["batch"] is None:
        return matrix
    return replace(matrix, shape=(int(problem["batch"]), *shape), strides=(lines * step, *strides))


def _storage(matrix: TensorSpec) -> tuple[str, int]:
    """Whether BLAS sees it transposed, and its leading dimension."""
    assert matrix.strides is not None
    (rows, columns), (row_step, column_step) = matrix.shape[-2:], matrix.strides[-2:]
    if column_step == 1 and row_step >= columns:
        return "n", row_step
    if row_step == 1 and column_step >= rows:
        return "t", column_step
    return "n", columns  # torch copies it first


def convert(stats: CallStats) -> str:
    """Only a line from which torch's tuner makes the same product, under the same key."""
    signature = stats.signature
    kind = _KINDS.get(packet_of(signature.op))
    if kind is None or any(t.strides is None for t in signature.input_tensors):
        raise NotExpressible("TunableOp tunes only dense mm, addmm, bmm and baddbmm")
    left, right = operands(signature)
    if left.dtype not in _TYPE_NAMES:
        raise NotExpressible(f"TunableOp does not tune {left.dtype} products")
    (m, k), n = left.shape[-2:], right.shape[-1]
    if min(m, n, k) <= 1:
        raise NotExpressible("offline tuning does not take products with a size of 1")
    (right_form, right_step), (left_form, left_step) = _storage(right), _storage(left)
    forms = right_form + left_form
    _check_result(signature, left)
    if _fuses_bias(signature, left, n):
        if forms != "tn":
            raise NotExpressible("offline tuning takes a bias only in `linear`'s layout, TN")
        kind = "GemmAndBias"
    tight = (k if right_form == "t" else n), (m if left_form == "t" else k)
    if (right_step, left_step) != tight:
        # The tuner cuts padded operands out of matrices of this many rows, and in some
        # releases takes a leading dimension that equals one of the sizes for no padding.
        is_cut_short = left_form == "n" and m > max(n, k)
        if len(left.shape) == 3 or is_cut_short or {right_step, left_step} <= {m, n, k}:
            raise NotExpressible("offline tuning would make another shape of this padded product")
    batch = f"_B_{left.shape[0]}" if len(left.shape) == 3 else ""
    return (
        f"{kind}TunableOp_{_TYPE_NAMES[left.dtype]}_{forms.upper()},"
        f"{forms}_{n}_{m}_{k}{batch}_ld_{right_step}_{left_step}_{n}"
    )


def _check_result(signature: Signature, left: TensorSpec) -> None:
    asked = signature.arguments.get("out_dtype")
    if isinstance(asked, Symbol) and asked.name != left.torch_dtype:
        raise NotExpressible("TunableOp does not tune a product with another output dtype")
    out = signature.arguments.get("out")
    if isinstance(out, TensorSpec) and out.numel and not out.is_contiguous:
        raise NotExpressible("offline tuning takes only products with a contiguous result")


def _fuses_bias(signature: Signature, left: TensorSpec, n: int) -> bool:
    """Whether torch adds `addmm`'s bias within the GEMM, and so looks up another kind of key."""
    arguments = signature.arguments
    if "mat1" not in arguments or arguments["beta"] != 1 or not left.is_floating:
        return False
    bias = arguments["self"]
    if bias.shape == (1, n) and bias.is_contiguous:
        raise NotExpressible("whether torch fuses a bias of shape [1, N] depends on its release")
    return bias.shape == (n,) and bias.is_contiguous


def write(path: Path, items: Iterable[tuple[CallStats, str]]) -> None:
    path.write_text("".join(f"{line}\n" for line in dict.fromkeys(line for _, line in items)))
