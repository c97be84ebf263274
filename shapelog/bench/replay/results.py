"""A replay's results: one for each signature and implementation."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from shapelog._util.text import plural
from shapelog.bench.replay import stats
from shapelog.bench.replay.impls import Impl
from shapelog.bench.replay.outcomes import (
    Checked,
    Compiled,
    Measurement,
    Reason,
    Status,
    is_over_budget,
)
from shapelog.bench.replay.passes import counted_once, training_id
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.stats import Verdict
from shapelog.core.cards import card_named
from shapelog.core.ops import family_of
from shapelog.core.ops.brief import brief
from shapelog.core.ops.cost import Costs
from shapelog.core.signature import Signature
from shapelog.query.calls import CallStats

NOT_REACHED = "the replay stopped before it"
_TINY_BYTES = 16 << 10
_PROCESS_BIAS = 0.02  # what one kernel can differ by in two processes, even when they take turns
_CALLING_US = 1.5  # what `torch.ops.aten.mm` may cost over `torch.mm`, for the same kernel


@dataclass(kw_only=True)
class Result:
    """Its fields are the columns of a results file. Add to them, with defaults; change none."""

    id: str
    op: str
    signature: str  # as replayed, so in the dtype of `--dtype`
    count: int
    impl: str
    status: Status
    reason: str | None = None
    median_us: float | None = None
    iqr_us: float | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    verdict: Verdict | None = None
    position: int = 0  # among the implementations; 0 is the baseline
    share: float | None = None  # of this implementation's count-weighted time
    tflops: float | None = None  # of the work done, which for causal attention is under `flops`
    gb_per_s: float | None = None
    shape: str = ""  # in the field's terms
    flops: int | None = None
    bytes: int | None = None
    models: list[str] = field(default_factory=list)
    model_counts: list[int] = field(default_factory=list)
    simulated: bool = False  # whether the call was logged on a simulated device
    timer: str | None = None
    launch_us: float | None = None
    compile_seconds: float | None = None
    kernels: list[str] = field(default_factory=list)
    overhead_bound: bool = False
    drift: bool = False
    instructions: float | None = None
    samples_us: list[float] = field(default_factory=list)
    functions: list[str] = field(default_factory=list)
    function_instructions: list[float] = field(default_factory=list)
    # Format 2 added these.
    checked: Checked | None = None  # None in an older file, which does not say
    check_note: str | None = None  # why it was not checked in full
    mask: str | None = None  # calls that share an id have a row for each kind of attention mask
    traceback: str | None = None
    output: str | None = None  # what a failed kernel printed
    timer_fallback: str | None = None  # why a better timer was not used
    peak_share: float | None = None  # of the card's FLOP/s or bandwidth, whichever is the nearer
    sm_clock_mhz: int | None = None  # the lowest seen while it was timed
    memory_clock_mhz: int | None = None
    throttle_reasons: list[str] = field(default_factory=list)
    # Format 3 added these.
    time_share: float | None = None  # of the selection's estimated time
    with_forward: bool = False  # whether this backward row's time includes its forward pass
    training_id: str | None = None  # what the rows of a forward and a backward pass share
    compiled: list[Compiled] = field(default_factory=list)  # Triton's launches, without a GPU
    dropped_configs: list[str] = field(default_factory=list)  # why a real tuner would drop each

    @property
    def key(self) -> tuple[str, str | None]:
        """What its signature's results share."""
        return self.id, self.mask

    @property
    def calls_by_model(self) -> Counter[str]:
        """A file that has lost its lists of models counts under a blank name."""
        return Counter(dict(zip(self.models, self.model_counts, strict=False)) or {"": self.count})

    @property
    def over_budget(self) -> bool:
        return is_over_budget(self.reason)

    @property
    def was_left_out(self) -> bool:
        """Whether the replay never tried it, for want of time or because it was stopped."""
        return self.reason == NOT_REACHED or self.over_budget


COLUMNS = fields(Result)
RAW_FIELDS = ("samples_us", "functions", "function_instructions")  # stored, but not printed


def results_of(
    call: CallStats,
    signature: Signature,
    impls: Sequence[Impl],
    measurements: Sequence[Measurement],
    comparisons: int,
    settings: Settings,
) -> list[Result]:
    """`signature` is the call's as it was replayed, so in the dtype of `--dtype`."""
    results, baseline, costs = [], measurements[0], Costs(signature, call.user_costs)
    for position, (impl, found) in enumerate(zip(impls, measurements, strict=True)):
        result = Result(
            id=call.signature.id,
            op=signature.op,
            signature=str(signature),
            count=call.count,
            impl=impl.name,
            position=position,
            status=found.status,
            reason=found.reason,
            checked=found.checked,
            check_note=found.check_note,
            mask=call.signature.mask,
            traceback=found.traceback,
            output=found.output,
            shape=brief(signature),
            flops=call.flops,
            bytes=call.bytes and costs.bytes,
            models=call.models,
            model_counts=[call.calls_by_model[model] for model in call.models],
            simulated=call.simulated,
            time_share=call.time_share,
            training_id=training_id(call.signature),
            compiled=found.launches.compiled,
            dropped_configs=found.launches.dropped,
        )
        if found.samples_us:
            _add_times(result, found, costs)
        is_paired = position > 0 and found.samples_us and baseline.samples_us
        if is_paired and (found.has_own_backward or baseline.has_own_backward):
            result.reason = Reason.ONE_PASS
        elif is_paired:
            speedup = speedup_over((impls[0], impl), (baseline, found), comparisons, settings)
            result.speedup, result.verdict = speedup.value, speedup.verdict
            result.speedup_low, result.speedup_high = speedup.low, speedup.high
        elif found.status is Status.OK and baseline.status is not Status.OK:
            result.reason = Reason.NO_BASELINE
        results.append(result)
    return results


def speedup_over(
    impls: Sequence[Impl], found: Sequence[Measurement], comparisons: int, settings: Settings
) -> stats.Speedup:
    """Of the second implementation over the first."""
    first, second = impls
    baseline, other = (each.samples_us for each in found)
    least = settings.least_effect
    times_the_host = found[0].timing is None or not found[0].timing.on_gpu
    if first.kind != second.kind and times_the_host:
        least = max(least, _CALLING_US / min(map(statistics.median, (baseline, other))))
    bias = 0 if first.python == second.python else _PROCESS_BIAS
    return stats.paired(baseline, other, comparisons, least, bias)


def _add_times(result: Result, found: Measurement, costs: Costs) -> None:
    signature = costs.signature
    result.samples_us, result.drift = found.samples_us, stats.drifts(found.samples_us)
    median = result.median_us = statistics.median(found.samples_us)
    result.iqr_us = stats.iqr(found.samples_us)
    result.with_forward = found.with_forward
    if not result.with_forward:  # or the time would cover more work than these count
        if work := result.flops and (costs.executed_flops or result.flops):
            result.tflops = work / median / 1e6
        if result.bytes:
            result.gb_per_s = result.bytes / median / 1e3
    if timing := found.timing:
        result.timer, result.timer_fallback = timing.timer, found.timer_fallback
        result.launch_us, result.kernels = timing.launch_us, timing.kernels
        result.sm_clock_mhz, result.memory_clock_mhz = timing.sm_clock_mhz, timing.memory_clock_mhz
        result.throttle_reasons = timing.throttle_reasons
    is_tiny = family_of(signature.op) == "view" or signature.footprint <= _TINY_BYTES
    overhead_us = result.launch_us or 10 * _CALLING_US
    result.overhead_bound = is_tiny or overhead_us > min(found.samples_us)
    if found.compile_seconds:  # which so far includes one call
        result.compile_seconds = max(found.compile_seconds - median / 1e6, 0)
    if counts := found.instructions_by_function:
        result.instructions = sum(counts.values())
        result.functions, result.function_instructions = list(counts), list(counts.values())


def add_peak_share(result: Result, signature: Signature, environment: Mapping[str, Any]) -> None:
    """By the datasheet of the GPU that ran it. A warm L2 can outrun the memory's bandwidth."""
    card = card_named(environment["device_name"])
    if card is None or signature.host_side:
        return
    shares = []
    if result.gb_per_s:
        shares.append(result.gb_per_s * 1e9 / card.bytes_per_second)
    if result.tflops and signature.input_tensors:
        # A bias or a scale may be wider than the operands, and a mask or an index is no operand.
        floats = [tensor for tensor in signature.input_tensors if tensor.is_floating]
        operand = min(floats or signature.input_tensors, key=lambda tensor: tensor.itemsize)
        uses_cudnn = family_of(signature.op) in ("conv", "rnn")
        tf32 = environment["tf32_cudnn" if uses_cudnn else "tf32_matmul"]
        if peak := card.peak_flops(operand.dtype, tf32):
            shares.append(result.tflops * 1e12 / peak)
    result.peak_share = max(shares, default=None)


def stop_text(results: Sequence[Result]) -> str | None:
    """How far the replay got, if it did not finish."""
    unreached = {result.key for result in results if result.reason == NOT_REACHED}
    selected = len({result.key for result in results})
    text = f"stopped after {selected - len(unreached):,} of {plural(selected, 'signature')}"
    return text if unreached else None


def fill_shares(results: Sequence[Result]) -> None:
    """Sets each row's share of its implementation's time."""
    for position in {result.position for result in results}:
        timed = [r for r in results if r.position == position and r.median_us]
        weights = [r.count * (r.median_us or 0) for r in counted_once(timed)]
        if total := sum(weights):
            for result, weight in zip(timed, weights, strict=True):
                result.share = weight / total
