"""The families of regions: runs of calls, such as an RMSNorm's, that one kernel could replace."""

from dataclasses import replace

from shapelog.core.ops.arguments import Arguments, Unknown
from shapelog.core.ops.attention import SDPA
from shapelog.core.ops.conv import CONV
from shapelog.core.ops.family import Family, Sizes
from shapelog.core.ops.gemm import GEMM
from shapelog.core.ops.members import OpSet
from shapelog.core.ops.rnn import RNN
from shapelog.core.signature import Signature, TensorSpec, contiguous_strides
from shapelog.core.signature.region import GRAD_OUTPUT

_IN_TORCH = """add sub mul div pow neg sqrt rsqrt reciprocal exp sigmoid tanh erf mean sum mm
    cat stack clone reshape squeeze unsqueeze t transpose permute select split split_with_sizes
    unbind eq masked_fill gather bitwise_not log_softmax rms_norm complex view_as_complex
    view_as_real"""
# All that a pattern's steps can call, and where in `torch` each is. A log names only the keys.
STEP_FUNCTIONS = {
    **{name: name for name in _IN_TORCH.split()},
    "to": "Tensor.to",
    "expand": "Tensor.expand",
    "silu": "nn.functional.silu",
    "gelu": "nn.functional.gelu",
    "linalg_vector_norm": "linalg.vector_norm",
    "slice": "ops.aten.slice.Tensor",
    "nll_loss": "ops.aten.nll_loss.default",
    "nll_loss2d": "ops.aten.nll_loss2d.default",
}
PICK = "pick"  # a step that takes an item of a list
READ = "read"  # marks where a module's Python read a value, on which its later steps may depend
PACK = "pack"  # one that makes a tuple of a module's results


def is_backward(signature: Signature) -> bool:
    """Whether it is the backward pass of a region."""
    return signature.region is not None and GRAD_OUTPUT in signature.arguments


def backward_of(forward: Signature) -> Signature:
    """It takes the first output's gradient too, and returns those of the inputs. No members."""
    assert forward.region is not None
    gradients = tuple(_dense(forward.arguments[name]) for name in forward.region.requires_grad)
    output = next(tensor for tensor in forward.output_tensors if tensor.is_floating)
    return replace(
        forward,
        inputs=(*forward.inputs, (GRAD_OUTPUT, output)),
        outputs=gradients,
        region=replace(forward.region, members=()),
    )


def _dense(spec: TensorSpec) -> TensorSpec:
    return TensorSpec(spec.shape, spec.dtype, contiguous_strides(spec.shape), spec.device)


def _sizes(args: Arguments) -> Sizes:
    """The first input as a table: `m` rows of `n` elements."""
    tensors = args.signature.input_tensors
    if not tensors or not tensors[0].shape or not tensors[0].numel:
        raise Unknown("rows")
    return {"m": tensors[0].numel // tensors[0].shape[-1], "n": tensors[0].shape[-1]}


def _flops(args: Arguments) -> int:
    """Those of its GEMMs, convolutions and attention, which a fused kernel has to do as well."""
    counts = [
        family.flops(Arguments(call))
        for call in args.signature.members
        for family in (GEMM, CONV, SDPA, RNN)
        if family.flops and call.op in family.members
    ]
    if not counts:
        raise Unknown("flops")
    return sum(counts)


# A region has no overload, unlike an op of a library that is itself named `fused`.
FUSED = Family("fused", OpSet("fused::*."), sizes=_sizes, flops=_flops)
MODULE = Family("region", OpSet("region::*."), sizes=_sizes, flops=_flops)
REGION_FAMILIES = (FUSED.name, MODULE.name)


def is_region(op: str) -> bool:
    """Whether the name stands for a graph of other logged calls."""
    return op in FUSED.members or op in MODULE.members


def names_regions(term: str) -> bool:
    """Whether a term of OPS may select regions, which `all` and bare globs never do."""
    return term.partition(".")[0] in REGION_FAMILIES
