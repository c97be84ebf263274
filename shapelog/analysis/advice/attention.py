"""Advice on attention that writes its scores out, or runs on a slow backend."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from shapelog.analysis.advice.finding import Finding, Step
from shapelog.analysis.sites import Site, costliest_place, grouped, total_us
from shapelog.core.ops import named_sizes
from shapelog.core.ops.gemm import operands
from shapelog.core.signature import Signature, TensorSpec, Value, contiguous_strides

_MOST_FLASH_HEAD_DIM = 256
_MASKING = ("masked_fill", "where", "tril")


class _Unfused(NamedTuple):
    """One size of attention: the calls that it makes, and those that would replace them."""

    softmax: Site
    sites: list[Site]
    fused: list[Signature]


def slow_attention(step: Step) -> Iterator[Finding]:
    by_line = defaultdict(list)
    for sites in grouped(step.sites, lambda site: site.place.module).values():
        for found in _written_out(step, sites):
            by_line[found.softmax.line].append(found)
    yield from (_finding(step, sizes) for sizes in by_line.values())
    for sites in grouped(step.unclaimed("sdpa"), lambda site: site.place).values():
        yield from _on_slow_backend(step, sites)


def _size(tensor: TensorSpec) -> tuple:
    """What the scores share with their transpose, however their batch is folded."""
    return len(tensor.shape) > 2, tensor.numel, *sorted(tensor.shape[-2:])


def _written_out(step: Step, sites: list[Site]) -> Iterator[_Unfused]:
    """A softmax over what one batched GEMM wrote and another reads, in one module."""
    softmaxes = [s for s in sites if s.family == "softmax" and s.phase != "backward"]
    by_size, by_place = defaultdict(list), grouped(sites, lambda site: site.place)
    for site in sites if softmaxes else ():
        tensors = *site.signature.input_tensors, *site.signature.output_tensors
        for size in set(map(_size, tensors)):
            by_size[size].append(site)
    for softmax in softmaxes:
        scores = softmax.signature.input_tensors[0]
        if softmax in step.claimed or len(scores.shape) < 3:
            continue
        own = [site for site in by_size[_size(scores)] if site not in step.claimed]
        products = [site for site in own if site.family == "gemm" and site.phase != "backward"]
        writers = [s for s in products if _size(s.signature.output_tensors[0]) == _size(scores)]
        if not writers or _size(scores) not in (_size(operands(s.signature)[0]) for s in products):
            continue
        query = operands(writers[0].signature)[0]
        if query.shape[-1] > _MOST_FLASH_HEAD_DIM or query.dtype == "f64":
            continue
        step.claimed.update(own)
        # torch's own fallback does all on one line. Written out, its GEMMs first copy operands.
        is_fallback = _is_fallback(softmax)
        beside = [
            site
            for product in products
            for site in by_place.pop(product.place, ())
            if site.family == "copy" or (is_fallback and site.family not in ("gemm", "softmax"))
        ]
        own += [site for site in beside if site not in step.claimed]
        step.claimed.update(own)
        sizes = {"batch": 1, "heads": math.prod(scores.shape[:-2]), "head_dim": query.shape[-1]}
        sizes |= dict(zip(("q_len", "kv_len"), scores.shape[-2:], strict=True))
        is_masked = any(word in site.op for site in own for word in _MASKING)
        casts = (t.dtype for site in own if is_fallback for t in site.signature.input_tensors)
        dtype = next((dtype for dtype in casts if dtype in ("bf16", "f16")), query.dtype)
        passes = [False, True][: 1 + any(site.phase == "backward" for site in own)]
        yield _Unfused(softmax, own, [_fused(step, sizes, dtype, is_masked, b) for b in passes])


def _is_fallback(softmax: Site) -> bool:
    return "_safe_softmax" in softmax.op


def _finding(step: Step, sizes: list[_Unfused]) -> Finding:
    sites = [site for size in sizes for site in size.sites]
    fused_us = step.price_us([(call, size.softmax.count) for size in sizes for call in size.fused])
    softmax = max((size.softmax for size in sizes), key=lambda site: site.us)
    remedy = (
        "torch fell back to its math backend: remove any sdpa_kernel() that forces it, and "
        "give it 4-D inputs in bf16 or fp16, with a head size that is a multiple of 8."
        if _is_fallback(softmax)
        else "Call F.scaled_dot_product_attention instead."
    )
    queries, keys = softmax.signature.input_tensors[0].shape[-2:]
    text = f"Attention writes all its {queries}x{keys} scores out. {remedy}"
    return Finding("attention", costliest_place(sites), total_us(sites) - fused_us, text)


def _on_slow_backend(step: Step, sites: list[Site]) -> Iterator[Finding]:
    forward = [site for site in sites if "backward" not in site.op] or sites
    signature = forward[0].signature
    sizes, dtype = named_sizes(signature), signature.input_tensors[0].dtype
    if not sizes or sizes["q_len"] == 1:
        return
    fits_flash = sizes["head_dim"] == sizes["head_dim_v"] <= _MOST_FLASH_HEAD_DIM
    if signature.mask == "causal" and sizes["q_len"] == sizes["kv_len"]:
        text = "A causal mask is passed as a tensor, so the hidden scores are computed too. "
        text += "Pass is_causal=True instead."
    elif "efficient" in signature.op and fits_flash and dtype != "f32" and not sizes["masked"]:
        text = "Attention runs on the memory-efficient backend, though a faster one takes these "
        text += "inputs. Remove any sdpa_kernel() that forces it."
    else:
        return
    is_causal = sizes["causal"] or signature.mask == "causal"
    fused_us = step.price_us(
        [
            (_fused(step, own, dtype, is_causal, "backward" in site.op), site.count)
            for site in sites
            if (own := named_sizes(site.signature))
        ]
    )
    yield Finding("attention", costliest_place(sites), total_us(sites) - fused_us, text)


def _fused(step: Step, sizes: dict, dtype: str, is_causal: bool, backward: bool) -> Signature:
    """On the backend that torch prefers for this card and dtype."""

    def tensor(heads: int, length: int) -> TensorSpec:
        shape = sizes["batch"], heads, length, sizes["head_dim"]
        return TensorSpec(shape, dtype, contiguous_strides(shape), "cuda")

    query = tensor(sizes["heads"], sizes["q_len"])
    key = tensor(sizes.get("kv_heads", sizes["heads"]), sizes["kv_len"])
    backend = "efficient" if dtype == "f32" else "cudnn" if step.card.sm in (90, 100) else "flash"
    op = f"aten._scaled_dot_product_{backend}_attention{'_backward' * backward}.default"
    inputs: dict[str, Value] = {"query": query, "key": key, "value": key, "is_causal": is_causal}
    return Signature(op, tuple(inputs.items()), (query,))
