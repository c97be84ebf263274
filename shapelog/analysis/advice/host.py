"""Advice on what keeps the GPU waiting for the host."""

from collections.abc import Iterator

import numpy as np

from shapelog.analysis.advice.finding import Finding, Step
from shapelog.analysis.sites import Site, grouped
from shapelog.core.ops.members import OpSet

_READS_BACK = OpSet("_local_scalar_dense equal is_nonzero nonzero masked_select *unique* bincount")
_TRANSFERS = OpSet("_to_copy copy")
_INDEXING = OpSet("index")


def _host_and_device_us(step: Step) -> tuple[float, float]:
    steps, rows = step.selected.workload.steps, np.array([site.row for site in step.sites], int)
    counts, times_us = np.array([(site.count, site.us) for site in step.sites]).reshape(-1, 2).T
    return float(steps.host_us[rows] @ counts), steps.device_us(rows, times_us)


def waits(step: Step) -> Iterator[Finding]:
    """What a wait costs depends on how far ahead the host was, which a log does not tell."""
    for place, own in grouped(filter(_waits, step.sites), lambda site: site.place).items():
        count = sum(site.count for site in own)
        often = "once" if count == 1 else f"{count:,.4g} times"
        text = (
            f"The host waits for the GPU here, {often} in each step. Keep the value on the GPU, or "
            "read it less often."
        )
        # With many waits the two take turns, so the shorter one's time is no longer hidden.
        likely_us = min(_host_and_device_us(step)) * max(1 - 1 / count, 0)
        yield Finding("sync", place, None, text, likely_us)


def _waits(site: Site) -> bool:
    if site.op in _READS_BACK:
        return True
    if site.op in _INDEXING:  # a mask decides the result's size
        return any(
            t.dtype == "bool" and t.device == "cuda" for t in site.signature.input_tensors[1:]
        )
    if site.op not in _TRANSFERS or site.signature.arguments.get("non_blocking"):
        return False
    source, target = site.signature.input_tensors[-1], site.signature.output_tensors
    return source.device == "cuda" and any(tensor.device == "cpu" for tensor in target)


def launches(step: Step) -> Iterator[Finding]:
    host_us, device_us = _host_and_device_us(step)
    if host_us > device_us and step.selected.has_all_calls:
        places = grouped(step.sites, lambda site: site.place)
        place = max(places, key=lambda place: sum(site.count for site in places[place]))
        kernels = sum(site.count for site in step.sites)
        text = (
            f"The host takes longer to launch {kernels:,.0f} kernels "
            "than the GPU takes to run them. Use CUDA graphs, as torch.compile(mode="
            "'reduce-overhead') does, or a larger batch."
        )
        yield Finding("launches", place, host_us - device_us, text)
