"""Advice on GEMMs and attention."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shapelog.analysis.advice.finding import Finding, Step
from shapelog.analysis.sites import Site, costliest_place, grouped, total_us
from shapelog.core.ops import named_sizes
from shapelog.core.ops.gemm import operands
from shapelog.core.signature import Signature, TensorSpec, Value, contiguous_strides
from shapelog.costmodel import gemm
from shapelog.costmodel.constants import constants_for
from shapelog.store.derive import with_column

_VECTOR_BYTES = 16
_MOST_FLASH_HEAD_DIM = 256
_MASKING = ("masked_fill", "where", "tril")


def misaligned(step: Step) -> Iterator[Finding]:
    """One size slows all the GEMMs that have it, so they make one finding."""
    if gemm not in step.selected.workload.parts:
        return
    taken, work = step.selected.workload.parts[gemm]
    better_us, is_slow = step.selected.times.estimated_us.copy(), np.zeros(len(taken), bool)
    aligned = work._replace(misaligned=0 * work.misaligned)
    better_us[taken] = gemm.time_us(aligned, step.card, constants_for(step.card))
    is_slow[taken] = work.misaligned > 0
    slow = (site for site in step.unclaimed("gemm") if is_slow[site.row])
    for odd, sites in grouped(slow, _odd_size).items():
        if odd is not None:
            size, multiple = odd
            text = (
                f"The size {size:,} is no multiple of {multiple}, so its GEMMs lose the fast "
                f"kernels. Pad it to {size + -size % multiple:,}."
            )
            yield Finding(
                "alignment", costliest_place(sites), step.saving_us(sites, better_us), text
            )


def _odd_size(site: Site) -> tuple[int, int] | None:
    """The greatest size that a row's length follows from, and the multiple that it should be."""
    matrices = operands(site.signature)
    multiple, sizes = _VECTOR_BYTES // matrices[0].itemsize, named_sizes(site.signature)
    lengths = [sizes["n"], *(max((m.strides or (0,))[-2:]) for m in matrices if len(m.shape) > 1)]
    odd = [length for length in lengths if length % multiple and length > multiple]
    return (max(odd), multiple) if odd else None


def without_tf32(step: Step) -> Iterator[Finding]:
    """A trace does not say what the setting was, so it gets no such advice."""
    rows = step.selected.rows
    is_off = np.array([setting is False for setting in rows["tf32"].to_pylist()])
    if rows["execution"][0].as_py() != "imported":
        is_off |= rows["tf32"].is_null().to_numpy()
    allowed = with_column(rows, "tf32", pa.repeat(True, len(rows)))
    better_us = step.selected.workload_of(allowed).time_us(step.card)
    is_slow = is_off & (better_us < step.selected.times.estimated_us)
    remedies = {
        "gemm": "Call torch.set_float32_matmul_precision('high')",
        "conv": "Set torch.backends.cudnn.allow_tf32 = True",
    }
    for family, remedy in remedies.items():
        if sites := [site for site in step.unclaimed(family) if is_slow[site.row]]:
            text = f"fp32 products run without tensor cores. {remedy} to let them use TF32."
            yield Finding("tf32", costliest_place(sites), step.saving_us(sites, better_us), text)


def slow_attention(step: Step) -> Iterator[Finding]:
    for sites in grouped(step.sites, lambda site: site.place.module).values():
        yield from _written_out(step, sites)
    for sites in grouped(step.unclaimed("sdpa"), lambda site: site.place).values():
        yield from _on_slow_backend(step, sites)


def _written_out(step: Step, sites: list[Site]) -> Iterator[Finding]:
    """A softmax over what one batched GEMM wrote and another reads, in one module."""
    for softmax in (s for s in sites if s.family == "softmax" and s.phase != "backward"):
        scores = softmax.signature.input_tensors[0]
        if softmax in step.claimed or len(scores.shape) < 3:
            continue

        def is_scores(tensor: TensorSpec, scores: TensorSpec = scores) -> bool:
            is_alike = sorted(tensor.shape[-2:]) == sorted(scores.shape[-2:])
            return is_alike and tensor.numel == scores.numel and len(tensor.shape) > 2

        own = [
            site
            for site in sites
            if any(map(is_scores, (*site.signature.input_tensors, *site.signature.output_tensors)))
        ]
        products = [site for site in own if site.family == "gemm" and site.phase != "backward"]
        writers = [site for site in products if is_scores(site.signature.output_tensors[0])]
        if not writers or not any(is_scores(operands(site.signature)[0]) for site in products):
            continue
        # torch's own fallback does all on one line. Written out, its GEMMs first copy operands.
        is_fallback, lines = "_safe_softmax" in softmax.op, {site.place for site in products}
        beside = (site for site in sites if site.place in lines and site not in own)
        own += [
            site
            for site in beside
            if site.family == "copy" or (is_fallback and site.family != "gemm")
        ]
        query = operands(writers[0].signature)[0]
        if query.shape[-1] > _MOST_FLASH_HEAD_DIM or query.dtype == "f64":
            continue
        step.claimed.update(own)
        sizes = {"batch": 1, "heads": math.prod(scores.shape[:-2]), "head_dim": query.shape[-1]}
        sizes |= dict(zip(("q_len", "kv_len"), scores.shape[-2:], strict=True))
        is_masked = any(word in site.op for site in own for word in _MASKING)
        casts = (t.dtype for site in own if is_fallback for t in site.signature.input_tensors)
        dtype = next((dtype for dtype in casts if dtype in ("bf16", "f16")), query.dtype)
        passes = [False, True][: 1 + any(site.phase == "backward" for site in own)]
        fused_us = step.price_us(*(_fused(step, sizes, dtype, is_masked, b) for b in passes))
        remedy = (
            "torch fell back to its math backend: remove any sdpa_kernel() that forces it, and "
            "give it 4-D inputs in bf16 or fp16, with a head size that is a multiple of 8."
            if is_fallback
            else "Call F.scaled_dot_product_attention instead."
        )
        text = (
            f"Attention writes all its {scores.shape[-2]}x{scores.shape[-1]} scores out. {remedy}"
        )
        yield Finding(
            "attention", costliest_place(own), total_us(own) - softmax.count * fused_us, text
        )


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
    fused_us = sum(
        site.count * step.price_us(_fused(step, own, dtype, is_causal, "backward" in site.op))
        for site in sites
        if (own := named_sizes(site.signature))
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
