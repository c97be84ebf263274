"""A whole call from its signature."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog._util.errors import ShapeLogError, first_line
from shapelog._util.limits import MAX_TENSOR_BYTES
from shapelog._util.trees import leaves
from shapelog.core.ops.inductor import INDUCTOR
from shapelog.core.ops.triton import is_launch
from shapelog.core.signature import (
    DTYPES,
    Opaque,
    Signature,
    Symbol,
    TensorSpec,
    Value,
    contiguous_strides,
)
from shapelog.rebuild import rules  # noqa: F401  (registers them)
from shapelog.rebuild.bound import Call
from shapelog.rebuild.devices import is_out_of_memory
from shapelog.rebuild.inputs import Draft, rules_for
from shapelog.rebuild.region_op import RegionOp
from shapelog.rebuild.resolve import CannotRebuild, resolve_op, resolve_symbol
from shapelog.rebuild.retarget import float_dtype, retarget
from shapelog.rebuild.tensors import NORMAL, Fill, make_tensor
from shapelog.rebuild.triton_op import InductorOp, TritonOp, triton_dtype

_NOT_DIFFERENTIABLE = ("running_", "save_", "total_weight")


class InvalidInputs(ShapeLogError):
    """Making a call's inputs went wrong: its arguments do not fit together."""


def op_of(signature: Signature) -> internals.Op:
    """What makes the call: one of torch's ops, a region's steps, or a Triton kernel."""
    if signature.region is not None:
        return RegionOp(signature)
    if signature.op in INDUCTOR.members:
        return InductorOp(signature)
    if is_launch(signature.op):
        return TritonOp(signature)
    return resolve_op(signature.op)


def rebuild(
    signature: Signature,
    device: Any = None,
    seed: int = 0,
    dtype: Any = None,
    requires_grad: bool = False,
    fills: Mapping[str, Fill] | None = None,
    floats_on_meta: bool = False,
    alter: Callable[[Draft], None] | None = None,
) -> Call:
    """`fills` says how to draw the floats of some arguments, before rules make them valid.

    `alter` may then change them, before a backward op's saved tensors are derived from them.
    With `floats_on_meta`, only the integers get memory, and the call cannot be run.
    """
    fills = fills or {}
    place = resolve_symbol(Symbol("device", str(device or signature.device)))
    if place.type == "cuda" and not torch.cuda.is_available():
        raise CannotRebuild("the inputs are for CUDA and there is no GPU; ask for device 'cpu'")
    signature = retarget(signature, place.type, dtype and float_dtype(str(dtype)))
    op = checked_op(signature)
    with internals.without_modes(), torch.no_grad(), _seeded(seed, place):
        try:
            arguments = _Builder(signature, place, floats_on_meta).arguments(fills)
            if place.type != "meta" or signature.host_side:
                draft = Draft(signature, arguments, fills)
                for make_valid in rules_for(str(op), alter):
                    make_valid(draft)
        except (RuntimeError, IndexError) as error:  # how torch refuses sizes and dimensions
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise InvalidInputs(f"cannot make inputs for {signature.op} ({cause})") from error
    call = Call(op, arguments)
    for tensor in differentiable_inputs(call) if requires_grad else ():
        tensor.requires_grad_()
    return call


def differentiable_inputs(call: Call) -> list[Tensor]:
    """Those that may require gradients."""
    written = set(map(id, call.written()))
    wanted = [v for name, v in call.arguments.items() if not name.startswith(_NOT_DIFFERENTIABLE)]
    return [
        tensor
        for tensor in leaves(Tensor, wanted)
        if (tensor.is_floating_point() or tensor.is_complex()) and id(tensor) not in written
    ]


def checked_op(signature: Signature) -> internals.Op:
    """The call's op, after refusing everything that can be refused before any memory is taken."""
    op = op_of(signature)
    parameters = internals.parameters(op)
    given = signature.arguments
    unknown = set(given) - {p.name for p in parameters}
    missing = {p.name for p in parameters if p.required} - set(given)
    if unknown or missing:
        names = ", ".join(sorted(unknown | missing))
        raise CannotRebuild(f"the log and this torch's {signature.op} disagree about {names}")
    for spec in (*signature.input_tensors, *signature.output_tensors):
        if spec.extent * spec.itemsize > MAX_TENSOR_BYTES:
            raise CannotRebuild(f"{spec} is over the limit of {MAX_TENSOR_BYTES >> 40} TiB")
    if (room := storage_reached(signature)) and room * given["self"].itemsize > MAX_TENSOR_BYTES:
        raise CannotRebuild(f"its view is over the limit of {MAX_TENSOR_BYTES >> 40} TiB")
    for spec in signature.input_tensors:
        if spec.dtype not in DTYPES:
            raise CannotRebuild(f"{spec.dtype} tensors need more than a log holds")
    constants: list[Opaque | Symbol] = leaves(Opaque | Symbol, given)  # type: ignore[arg-type]
    for value in constants:
        if isinstance(value, Symbol):
            if value.kind != "triton_dtype":
                resolve_symbol(value)
        elif value.type_name != "Generator":
            raise CannotRebuild(f"it takes a {value.type_name}, of which a log holds only the type")
    return op


@contextlib.contextmanager
def _seeded(seed: int, place: torch.device) -> Iterator[None]:
    with torch.random.fork_rng(devices=[place] if place.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        with torch.cuda.device(place) if place.type == "cuda" else contextlib.nullcontext():
            if place.type == "cuda":
                torch.cuda.manual_seed(seed)
            yield


class _Builder:
    def __init__(self, signature: Signature, place: torch.device, floats_on_meta: bool) -> None:
        self.signature, self.place, self.floats_on_meta = signature, place, floats_on_meta
        self.tensors: list[Tensor] = []

    def arguments(self, fills: Mapping[str, Fill]) -> dict[str, Any]:
        return {
            name: self.value(value, fills.get(name, NORMAL))
            for name, value in self.signature.inputs
        }

    def value(self, value: Value, fill: Fill) -> Any:
        match value:
            case TensorSpec():
                self.tensors.append(self.tensor(value, fill))
                return self.tensors[-1]
            case tuple():
                return [self.value(item, fill) for item in value]
            case Symbol("device", name):
                return self.device(name)
            case Symbol("triton_dtype", name):
                return triton_dtype(name)
            case Symbol():
                return resolve_symbol(value)
            case Opaque():
                return torch.Generator(self.drawing_device()).manual_seed(torch.initial_seed())
        return value

    def drawing_device(self) -> torch.device:
        """Where the op draws its random numbers. A run on a GPU shuffles its data on the CPU."""
        has_gpu_input = any(spec.device == "cuda" for spec in self.signature.input_tensors)
        makes_gpu_output = self.signature.arguments.get("device") == Symbol("device", "cuda")
        if self.place.type == "cuda" and (has_gpu_input or makes_gpu_output):
            return self.place
        return torch.device("cpu")

    def device(self, name: str) -> torch.device:
        return self.place if name == self.place.type else resolve_symbol(Symbol("device", name))

    def tensor(self, spec: TensorSpec, fill: Fill) -> Tensor:
        if spec.same_as is not None:
            return self.tensors[spec.same_as]
        room = 0 if self.tensors else storage_reached(self.signature)
        device = self.device("meta" if self.floats_on_meta and spec.is_floating else spec.device)
        return make_tensor(spec, device, room, fill)


def storage_reached(signature: Signature) -> int:
    """`as_strided` may look at more of `self`'s storage than `self` itself spans."""
    if not signature.op.startswith("aten.as_strided"):
        return 0
    args = signature.arguments
    own = args["self"].offset // args["self"].itemsize
    view = TensorSpec(args["size"], "u8", args["stride"] or contiguous_strides(args["size"]), "cpu")
    return view.extent + (own if args["storage_offset"] is None else args["storage_offset"])
