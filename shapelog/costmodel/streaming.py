"""All other calls, whose kernels stream through memory and spend some instructions on each element.

A family that this module does not name is priced as `gather` is, so a new one needs no change here.
"""

from typing import NamedTuple

import numpy as np

from shapelog.core.cards import Card
from shapelog.core.ops.copies import FSDP_COPIES
from shapelog.core.ops.members import OpSet
from shapelog.costmodel.calls import Array, Calls, Tensors, allow_tf32
from shapelog.costmodel.hardware import (
    Constants,
    as_multiplied,
    flops_per_us,
    instructions_per_us,
    memory_us,
    slower_of,
)

SLOW_PATHS = {
    "strided": "its operands are broadcast, have gaps or differ in layout, so the kernel cannot "
    "use vector loads",
    "copies_input": "its input is not contiguous, so the op first copies it",
    "long_softmax": "a row of over 1,024 elements takes torch's slower softmax kernel, which "
    "reads it three times",
    "planes_in_series": "its kernel has a thread for each output pixel only, which walks through "
    "the whole batch and all channels, so a small image leaves the GPU idle",
    "crosses_bus": "it copies between the host and the GPU, over a bus far slower than the "
    "GPU's memory",
}

# Each has a group of fitted constants.
KINDS = (
    *("vectorized", "strided", "transposing", "concatenation", "batch_norm", "row_norm"),
    *("strided_concatenation", "group_norm", "softmax", "long_softmax", "reduction", "window"),
    *("gather", "rms_norm", "row_norm_backward", "fused_pointwise", "fused_reduction"),
)

_ELEMENTWISE_FAMILIES = ("pointwise", "factory", "random", "foreach")
_PLAIN_COPIES = OpSet("copy _to_copy clone")
_CONCATENATIONS = OpSet("cat stack")
_BATCH_NORMS = OpSet("*batch_norm*")
_ROW_NORMS = OpSet("*layer_norm* *rms_norm*")
_INTERPOLATIONS = OpSet("upsample_bilinear2d upsample_bicubic2d")
_READS_BACK = OpSet("_local_scalar_dense")
_LONGEST_WARP_SOFTMAX = 1024
_SHARE_OF_PEAK_FLOPS = 0.6  # assumed of a kernel that is known only by its FLOPs
_USUAL_OPERATIONS = 10
_ROW_NORM_THREADS = 128
_LONG_SOFTMAX_THREADS = 1024


class Work(NamedTuple):
    """What the time of some streaming kernels depends on."""

    kind: Array  # its place in `KINDS`
    bytes: Array
    elements: Array  # or in one of Inductor's kernels, the operations on all of them
    blocks: Array  # if the kernel gives each row a block of threads, else 0
    threads: Array  # in each of those
    flops: Array  # that a cost rule or a family such as rnn states
    dtype: Array
    input_bytes: Array
    strided: Array
    copies_input: Array
    long_softmax: Array
    planes_in_series: Array  # how many images and channels one thread walks through, or 0
    crosses_bus: Array


def takes(calls: Calls) -> Array:
    return np.ones(len(calls), bool)


def describe(calls: Calls) -> Work:
    operands = [calls.input(position) for position in range(3)]
    first = operands[0]
    outputs = calls.output_shape.prod(axis=1)
    moved = _bytes(calls, operands, outputs)
    elements = np.minimum(np.maximum(outputs, first.numel), moved / first.itemsize)

    elementwise = calls.in_family(*_ELEMENTWISE_FAMILIES) | calls.are(_PLAIN_COPIES)
    strided, transposing = _layouts(calls, operands, elements)
    row_length = first.shape[:, -1].clip(1)
    softmax, row_norm = calls.in_family("softmax"), calls.in_family("norm") & calls.are(_ROW_NORMS)
    backward = calls.test("op", lambda op: "backward" in op)
    long_softmax = softmax & (row_length > _LONGEST_WARP_SOFTMAX)
    for dims in np.unique(first.dims[long_softmax]):  # only if it is over the last dimension
        alike = long_softmax & (first.dims == dims)
        long_softmax[alike] = calls.args_match(f'"dim":(-1|{dims - 1})[,}}]', alike)[alike]
    all_contiguous = np.all([operand.is_contiguous for operand in operands], axis=0)
    fused = calls.in_family("inductor")
    tests = {
        "fused_reduction": fused & calls.test("op", lambda op: "_red_" in op or "_per_" in op),
        "fused_pointwise": fused,
        "transposing": elementwise & transposing,
        "strided": elementwise & strided,
        "vectorized": elementwise | calls.in_family("triton") | calls.are(FSDP_COPIES),
        "strided_concatenation": calls.are(_CONCATENATIONS) & ~all_contiguous,
        "concatenation": calls.are(_CONCATENATIONS),
        "batch_norm": calls.are(_BATCH_NORMS),
        "row_norm_backward": row_norm & backward,
        "rms_norm": row_norm & calls.test("op", lambda op: "rms_norm" in op),
        "row_norm": row_norm,
        "group_norm": calls.in_family("norm"),
        "long_softmax": long_softmax,
        "softmax": softmax,
        "reduction": calls.in_family("reduction", "loss"),
        "window": calls.in_family("pool", "upsample"),
    }
    copies_on_host = calls.args_match('"device":"cpu"', among=calls.are(_PLAIN_COPIES))
    transfers = calls.args_match('"device":"cuda"', among=copies_on_host)
    per_pixel = calls.are(_INTERPOLATIONS) & first.is_contiguous
    return Work(
        kind=np.select(list(tests.values()), list(map(KINDS.index, tests)), KINDS.index("gather")),
        bytes=moved,
        elements=np.where(fused, _fused_steps(calls, elements), elements),
        blocks=elements / row_length * (row_norm | long_softmax),
        threads=np.where(long_softmax, _LONG_SOFTMAX_THREADS, _ROW_NORM_THREADS * (1 + backward)),
        flops=calls.number("flops", default=0),
        dtype=as_multiplied(_product_dtype(operands), allow_tf32(calls.rows)),
        input_bytes=first.bytes,
        strided=elementwise & (strided | transposing),
        copies_input=(softmax | row_norm) & ~first.is_contiguous,
        long_softmax=long_softmax,
        planes_in_series=first.shape[:, :-2].prod(axis=1) * per_pixel,
        crosses_bus=transfers | calls.are(_READS_BACK),
    )


def _fused_steps(calls: Calls, elements: Array) -> Array:
    """A trace does not tell how many operations a kernel has."""
    steps = calls.given("elements") * calls.given("operations").clip(1)
    return np.where(np.isnan(steps), elements * _USUAL_OPERATIONS, steps)


def _product_dtype(operands: list[Tensors]) -> Array:
    """Packed weights may come first, but are multiplied in the other operand's floating dtype."""
    first, second = operands[0].dtype, operands[1].dtype
    return np.where((first == "u8") & np.isin(second, ("bf16", "f16")), second, first)


def _bytes(calls: Calls, operands: list[Tensors], outputs: Array) -> Array:
    """Where no rule knows them, the first operands are read and as much as one is written."""
    first, known = operands[0], calls.number("bytes")
    # An op that returns nothing updates a buffer, such as a KV cache, and seldom the whole of it.
    most = np.where(calls.has_outputs, np.inf, first.bytes)
    written = np.maximum(outputs, first.numel) * first.itemsize
    guessed = written + sum(np.minimum(operand.bytes, most) for operand in operands)
    sparse = calls.args_match('"layout":"sparse', among=np.isnan(known))  # far below its shape
    guessed[sparse] = [call.signature.footprint for call in calls.where(sparse).parsed()]
    return np.where(np.isnan(known), guessed, known)


def _layouts(calls: Calls, operands: list[Tensors], elements: Array) -> tuple[Array, Array]:
    """Whether an elementwise kernel must work out offsets, and whether its accesses scatter."""
    first = operands[0]
    made_contiguous = calls.args_match('"contiguous_format"', among=~first.is_contiguous)
    strided = made_contiguous.copy()
    transposing = made_contiguous & (first.fastest_dim != first.last_dim)
    for operand in operands:
        is_array = operand.numel > 1
        is_whole = (operand.numel >= elements) & (first.numel >= elements)
        same_order = ((operand.strides == first.strides) | (operand.shape <= 1)).all(axis=1)
        strided |= is_array & ~(is_whole & operand.is_dense & same_order)
        transposing |= is_array & is_whole & (operand.fastest_dim != first.fastest_dim)
    # The operands of a foreach op are separate tensors, and a factory reads none.
    applies = ~calls.in_family("foreach", "factory")
    return strided & applies, transposing & applies


def time_us(work: Work, card: Card, constants: Constants) -> Array:
    fit = constants["streaming"]

    def kernel_us(kind: Array, moved: Array, least_us: Array | float = 0) -> Array:
        latency, traffic, instructions = (
            np.array([constants[name][constant] for name in KINDS])[kind]
            for constant in ("latency_us", "traffic", "instructions")
        )
        memory = memory_us(moved, card, fit["cached_cost"]) * traffic / fit["memory"]
        compute = work.elements * instructions / instructions_per_us(card) + least_us
        return latency + slower_of(compute, memory)

    # A block for each row pays for its threads' reductions, and few rows leave SMs idle.
    idle = np.where(work.blocks > 0, np.maximum(card.processors / work.blocks.clip(1), 1), 1)
    rows_us = work.blocks * work.threads * fit["thread_instructions"] / instructions_per_us(card)
    products_us = work.flops / (flops_per_us(card, work.dtype) * _SHARE_OF_PEAK_FLOPS)
    planes_us = work.planes_in_series * fit["plane_ns"] / 1000
    times = kernel_us(work.kind, work.bytes * idle, rows_us + products_us + planes_us)
    copy = np.full(len(times), KINDS.index("transposing"))
    times = times + work.copies_input * kernel_us(copy, 2 * work.input_bytes)
    over_bus = fit["latency_us"] + work.input_bytes / (fit["bus_gb_per_second"] * 1000)
    return np.where(work.crosses_bus, over_bus, times)
