"""Advice on the kernels that only move memory: what could be fused, and what need not be copied."""

from collections import defaultdict
from collections.abc import Iterator

from shapelog.analysis.advice.finding import Finding, Step
from shapelog.analysis.fusion import copy_of, savings
from shapelog.analysis.sites import Site, costliest_place, grouped, sites_of, total_us
from shapelog.core.ops import launches_kernel
from shapelog.core.signature import Signature

_COMPILE = "Wrap it in torch.compile"
_REMEDIES = {"fused.rms_norm": "Call F.rms_norm, or wrap it in torch.compile"}
_CONTAINS_ANOTHER = "fused.linear_cross_entropy"
_FEWEST_CHAINED = 3  # elementwise kernels on one line
_COPIES = ("aten.clone.default", "aten.repeat.default")
_LARGE_COPY_BYTES = 1 << 17
_CAST = "aten._to_copy.default"


def unfused_patterns(step: Step) -> Iterator[Finding]:
    if step.patterns is None:
        return
    found = savings(step.patterns, list(step.patterns.call_stats()))
    each_us = {one.stats.signature.id: one.eager_us - one.fused_us for one in found}
    sites = [site for site in sites_of(step.patterns) if site.op != _CONTAINS_ANOTHER]
    sites = [site for site in sites if len(_kernels(site.signature)) > 1]
    members = {(s.place.module, call.id) for s in sites for call in _kernels(s.signature)}
    ids = step.selected.rows["id"].to_pylist()
    step.claimed.update(s for s in step.sites if (s.place.module, ids[s.row]) in members)
    for (op, _), own in grouped(sites, lambda site: (site.op, site.place.source)).items():
        saving_us = sum(site.count * each_us[site.signature.id] for site in own)
        forward = next((site for site in own if site.phase == "forward"), own[0])
        text = (
            f"{op}, around this line, runs as {len(_kernels(forward.signature))} kernels. "
            f"{_REMEDIES.get(op, _COMPILE)}; `shapelog replay {op}` checks a kernel of your own."
        )
        yield Finding("fusion", costliest_place(own), saving_us, text)


def _kernels(region: Signature) -> list[Signature]:
    return [call for call in region.members if launches_kernel(call.op)]


def unfused_lines(step: Step) -> Iterator[Finding]:
    """A formula on one line, such as a GELU that is written out, in which no pattern was found."""

    def elements(site: Site) -> int:
        call = site.signature
        tensors = call.input_tensors if site.family == "reduction" else call.output_tensors
        return max((tensor.numel for tensor in tensors), default=0)

    fusible = (
        site
        for site in step.unclaimed("pointwise", "reduction", "copy")
        if site.phase != "optimizer" and (site.family != "copy" or site.op == _CAST)
    )
    on_gpu = (site for site in fusible if site.family == "pointwise" or _stays_on_gpu(site))
    chains: dict[object, list[Site]] = defaultdict(list)
    fused: dict[object, list[tuple[Signature, float]]] = defaultdict(list)
    kernels: dict[object, int] = {}
    for (place, size), own in grouped(on_gpu, lambda s: (s.place, elements(s))).items():
        forward = [site for site in own if site.phase != "backward"]
        chained = [site for site in forward if site.family == "pointwise"]
        runs = min((site.count for site in chained), default=0)
        if place.source and runs and sum(site.count for site in chained) >= _FEWEST_CHAINED * runs:
            tensor_bytes = size * min(site.signature.output_tensors[0].itemsize for site in chained)
            # One kernel reads and writes a tensor. Backward, it also reads the gradient.
            passes = (2, 3) if len(own) > len(forward) else (2,)
            fused[place.source] += [(copy_of(n * tensor_bytes), runs) for n in passes]
            chains[place.source] += own
            kernels[place.source] = round(sum(site.count for site in forward) / runs)
    for line, own in chains.items():
        step.claimed.update(own)
        if total_us(own) > step.least_saving_us:  # pricing is slow, and lines are many
            saving_us = total_us(own) - step.price_us(fused[line])
            text = f"This line runs as {kernels[line]} kernels. {_COMPILE}, or use a fused op."
            yield Finding("fusion", costliest_place(own), saving_us, text)


def copies(step: Step) -> Iterator[Finding]:
    """A cast counts only if it is undone, and none that autocast makes does."""
    on_gpu = [s for s in step.unclaimed("copy") if s.phase != "optimizer" and _stays_on_gpu(s)]
    clones = (site for site in on_gpu if site.op in _COPIES and _is_large(site.signature))
    in_place = {site.place for site in step.sites if "_." in site.op and site.family == "pointwise"}
    for own in grouped(clones, lambda site: site.line).values():
        if forward := [site for site in own if site.phase != "backward"]:
            largest = max(forward, key=lambda site: site.us)
            text = _copy_text(largest.signature, largest.place in in_place)
            yield Finding("copy", costliest_place(own), total_us(own), text)
    is_amp = step.selected.rows["precision"][0].as_py() == "amp"
    computing = {site.place for site in step.sites if site.family != "copy"} if is_amp else set()
    casts = (site for site in on_gpu if site.op == _CAST and site.place not in computing)
    for own in grouped(
        casts, lambda s: (s.place.module, s.signature.input_tensors[0].numel)
    ).values():
        ways = {_dtypes(site.signature) for site in own if site.phase != "backward"}
        if undone := sorted(way for way in ways if way[::-1] in ways and way[0] != way[1]):
            text = "A tensor is cast from {} to {} and back. ".format(*undone[0])
            text += "Keep it in one dtype, or compile this code."
            yield Finding("copy", costliest_place(own), total_us(own), text)


def _is_large(copy: Signature) -> bool:
    """A small one costs only its launch, and is as a rule made within one of torch's functions."""
    return copy.footprint >= _LARGE_COPY_BYTES


def _stays_on_gpu(site: Site) -> bool:
    tensors = *site.signature.input_tensors, *site.signature.output_tensors
    return bool(site.signature.output_tensors) and all(t.device == "cuda" for t in tensors)


def _dtypes(cast: Signature) -> tuple[str, str]:
    return cast.input_tensors[0].dtype, cast.output_tensors[0].dtype


def _copy_text(copy: Signature, then_in_place: bool) -> str:
    source, result = copy.input_tensors[0], copy.output_tensors[0]
    subject = f"{result.dtype}[{','.join(map(str, result.shape))}]"
    if 0 in (source.strides or ()) or result.numel > source.numel:
        return f"A tensor is repeated into {subject}. Broadcast it, or pass enable_gqa=True."
    if source.significant_strides == result.significant_strides:
        if then_in_place:
            return f"{subject} is copied and then changed in place. Use the out-of-place op."
        return f"{subject} is copied as it is. Drop the clone, unless one of the two is changed."
    return (
        f"{subject} is copied into another layout, as by contiguous() or reshape(). "
        "Keep one layout, or compile this code."
    )
