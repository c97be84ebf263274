"""Advice on GEMMs and convolutions that miss the fast kernels."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shapelog.analysis.advice.finding import Finding, Step
from shapelog.analysis.sites import Site, costliest_place, grouped
from shapelog.core.ops import named_sizes
from shapelog.core.ops.gemm import operands
from shapelog.costmodel import gemm
from shapelog.costmodel.constants import constants_for
from shapelog.store.derive import with_column

_VECTOR_BYTES = 16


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
    dtypes = rows["input_dtypes"].to_pylist()
    if not any("f32" in dtypes[site.row] for site in step.unclaimed("gemm", "conv")):
        return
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
