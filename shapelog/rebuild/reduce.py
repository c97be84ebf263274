"""Smaller calls of the same kind, for one that is too large to check on this machine.

They keep the dtypes, the order and padding of strides, the alignment, and each size's remainder.
Equal sizes are taken to be one dimension, and a meta kernel says whether the result is a call.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from shapelog._util.errors import ShapeLogError
from shapelog._util.trees import map_leaves
from shapelog.capture.infer import infer
from shapelog.capture.recorder.describe import describe_outputs
from shapelog.core.ops import count_flops, family_of, named_sizes
from shapelog.core.ops.regions import PICK
from shapelog.core.ops.triton import is_launch
from shapelog.core.signature import Mask, Signature, TensorSpec, Value
from shapelog.rebuild.call import rebuild

Sizes = Mapping[int, int]  # each logged size that changes, and what it becomes

# A size keeps its remainder by one of these.
_QUANTA, _ROW_QUANTA = (256, 128, 64, 16), (4096, 1024, 256, 128)
_LEAST_SCALAR = 17  # a smaller number among the arguments is more likely an axis than a size
_NOT_SIZES = ("dim", "ignore_index", "groups", "k")


class Limits(NamedTuple):
    """What makes a call small."""

    elements: int  # of any one tensor
    flops: int
    rows: float  # of a tensor, as a kernel may take a program for each; a matrix counts as four


_ALL_SHRUNK = Limits(1 << 21, 1 << 29, 64)
_ONE_WHOLE = Limits(1 << 22, 1 << 28, math.inf)
_FAITHFUL = Limits(1 << 25, 1 << 34, math.inf)


class Reduction(NamedTuple):
    """A kernel may rely on sizes that its tiles divide, so a fault in `call` needs confirming."""

    call: Signature
    control: Signature | None  # the same, with the dimension that it keeps whole shrunk too
    faithful: Signature | None  # a larger one, whose sizes keep their remainders by 256


def reductions(signature: Signature) -> list[Reduction]:
    """First a call that is small all round, then one for each dimension at its full size."""
    if is_launch(signature.op):  # whose sizes are numbers of unknown meaning
        return []

    def small(sizes: Sizes, limits: Limits) -> Signature | None:
        call = _resized(signature, sizes) if sizes else None
        return call if call and _is_small(call, limits, slack=8) else None

    def faithful(whole: int | None) -> Signature | None:
        return small(_shrink(signature, _FAITHFUL, 256, whole), _FAITHFUL)

    shrunk = _shrink(signature, _ALL_SHRUNK, 128, whole=None)
    if (first := small(shrunk, _ONE_WHOLE)) is None:
        return []
    found = {first: Reduction(first, None, faithful(None))}
    for size in shrunk:
        others = _shrink(signature, _ONE_WHOLE, 16, size)
        if call := small(others, _ONE_WHOLE):
            control = _resized(signature, {**others, size: shrunk[size]})
            found.setdefault(call, Reduction(call, control, faithful(size)))
    return list(found.values())


def _is_small(signature: Signature, limits: Limits, slack: int = 1) -> bool:
    tensors = (*signature.input_tensors, *signature.output_tensors)
    flops = count_flops(signature) or 0
    counts = (4 * math.prod(t.shape[:-2]) if flops else math.prod(t.shape[:-1]) for t in tensors)
    rows = max(counts, default=0)
    elements = max((max(t.numel, t.extent) for t in tensors), default=0)
    return all(n <= slack * most for n, most in zip((elements, flops, rows), limits, strict=True))


def _shrink(signature: Signature, limits: Limits, quantum: int, whole: int | None) -> Sizes:
    """Every size but `whole` keeps its remainder by `quantum`, or by less if that is too large.

    Sizes go by their order among the arguments, so that many calls shrink to the same one.
    """
    tensors, named = signature.input_tensors, named_sizes(signature)
    logged = dict.fromkeys(size for tensor in tensors for size in tensor.shape)
    heads, kv_heads = named.get("heads"), named.get("kv_heads")
    fixed = {whole, heads, kv_heads, named.get("head_dim"), named.get("head_dim_v")}
    free = [size for size in logged if size not in fixed]
    # A kernel is often built for the length of its rows, so that shrinks last.
    rows = set() if count_flops(signature) else {t.shape[-1] for t in tensors if t.shape[1:]}
    others, lengths = ([n for n in free if (n in rows) == is_row] for is_row in (False, True))
    rounds = [(q, others) for q in _QUANTA if q <= quantum]
    rounds += [*((q, lengths) for q in _ROW_QUANTA), (2, others)]
    sizes: dict[int, int] = {}
    current = signature
    if heads and kv_heads and kv_heads > 2 and whole not in (heads, kv_heads):
        sizes = {heads: 2 * heads // kv_heads, kv_heads: 2}
        current = _resized(signature, sizes) or signature
    for quantum, chosen in rounds:
        if chosen is lengths and _is_small(current, limits._replace(rows=math.inf)):
            continue
        taken: set[int] = set()
        for size in chosen:
            smaller = _smaller(size, quantum, taken)
            if smaller < sizes.get(size, size) and (
                found := _resized(signature, sizes | {size: smaller})
            ):
                sizes[size], current = smaller, found
            taken.add(sizes.get(size, size))
        if _is_small(current, limits):
            break
    return sizes


def _smaller(size: int, quantum: int, taken: set[int]) -> int:
    """Sizes that differed stay different, and a power of two stays one."""
    smaller = quantum + size % quantum
    while smaller in taken:
        smaller += smaller if size.bit_count() == 1 else quantum
    return smaller


def _resized(signature: Signature, sizes: Sizes) -> Signature | None:
    """None if that is no valid call."""
    logged = {size for tensor in signature.input_tensors for size in tensor.shape}
    shapes = {tensor.shape for tensor in signature.input_tensors}
    derived = {  # what views make of the sizes
        math.prod(part): math.prod(sizes.get(size, size) for size in part)
        for shape in shapes
        for start, end in itertools.combinations(range(len(shape) + 1), 2)
        if math.prod(part := shape[start:end]) not in logged
    }
    halves = {size // 2: sizes.get(size, size) // 2 for size in logged if size % 2 == 0}
    derived |= {half: new for half, new in halves.items() if half not in logged}

    def resize(value: Any, among: tuple = ()) -> Any:
        if isinstance(value, TensorSpec):
            return _resized_tensor(value, sizes)
        if isinstance(value, tuple):
            return tuple(resize(item, value) for item in value)
        is_size = type(value) is int and (value >= _LEAST_SCALAR or (len(among) > 2 and value > 4))
        resized = sizes.get(value, derived.get(value, value)) if is_size else value
        if is_size and len(set(among)) < 2 and halves.get(value, resized) != resized:
            raise ValueError("it may be one size, or where a slice halves another")
        return resized

    try:
        inputs = tuple((n, v if n in _NOT_SIZES else resize(v)) for n, v in signature.inputs)
        region = signature.region
        if region is not None:
            steps = tuple(
                step if step.function == PICK else step._replace(args=tuple(map(resize, step.args)))
                for step in region.steps
            )
            members = [
                replace(
                    call,
                    inputs=tuple(
                        (n, _resized_member(v, {**derived, **sizes})) for n, v in call.inputs
                    ),
                )
                for call in signature.members
                if count_flops(call)
            ]
            region = replace(
                region, steps=steps, members=tuple((m.op, m.to_json()) for m in members)
            )
        found = replace(signature, inputs=inputs, region=region)
        return replace(found, outputs=_outputs(found))
    except (RuntimeError, AssertionError, IndexError, ValueError, ShapeLogError):
        return None  # meta kernels are Python, and refuse in all these ways


def _resized_member(value: Value, sizes: Sizes) -> Value:
    return _resized_tensor(value, sizes) if isinstance(value, TensorSpec) else value


def _outputs(signature: Signature) -> tuple[Value, ...]:
    call = rebuild(signature, "meta")
    if signature.region is not None or family_of(signature.op) == "view":
        outputs = describe_outputs(call.run())
    else:
        outputs = describe_outputs(infer(call.op, call.arguments, signature.device))
    return map_leaves(TensorSpec, lambda spec: replace(spec, device=signature.device), outputs)


def _resized_tensor(spec: TensorSpec, sizes: Sizes) -> TensorSpec:
    if spec.strides is None:
        raise ValueError("only dense tensors shrink")
    shape = tuple(sizes.get(size, size) for size in spec.shape)
    strides, old_end, new_end = [0] * len(shape), 1, 1
    for dim in sorted(range(len(shape)), key=lambda dim: (spec.strides[dim], spec.shape[dim])):  # type: ignore[index]
        stride = spec.strides[dim]
        if stride and spec.shape[dim] == 1:
            strides[dim] = new_end if stride > 1 else 1
        elif stride:
            if (gap := stride - old_end) < 0:
                raise ValueError("its elements overlap")
            strides[dim] = new_end + min(gap, 64 + gap % 64)
            old_end, new_end = stride * spec.shape[dim], strides[dim] * shape[dim]
    summary = spec.summary
    if summary and shape != spec.shape:
        summary = replace(summary, distinct=False)
    mask = spec.mask and _resized_mask(spec.mask, spec.shape, shape)
    return replace(
        spec, shape=shape, strides=tuple(strides), summary=summary, mask=mask, groups=None
    )


def _resized_mask(mask: Mask, old: tuple[int, ...], new: tuple[int, ...]) -> Mask:
    def scaled(keys: int) -> int:
        return round(keys * new[-1] / old[-1])

    def diagonal(offset: int | None) -> int | None:
        from_end = None if offset is None else offset - (old[-1] - old[-2])
        return None if from_end is None else scaled(from_end) + new[-1] - new[-2]

    spans = mask.spans and tuple(
        (scaled(a), max(scaled(b), scaled(a) + 1)) for a, b in mask.spans[: new[0]]
    )
    return replace(
        mask,
        lowest=diagonal(mask.lowest),
        highest=diagonal(mask.highest),
        spans=spans,
        documents=None,
    )
