"""The GPU timers' logic, on a model of a device whose true times are known."""

import contextlib
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import pynvml
import pytest
import torch
import torch.nn.functional as F
from fake_gpu import MIB, FakeGpu, FakeKernel
from helpers import only, recorded

from shapelog.bench.replay.impls import ATEN, Impl
from shapelog.bench.replay.outcomes import Checked, FirstCall, Judgement, Measurement, Status
from shapelog.bench.replay.pool import Pool
from shapelog.bench.replay.results import add_peak_share, results_of
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.trial import Trial
from shapelog.bench.replay.worker import nvml
from shapelog.bench.timers import GPU_TIMERS, CannotTime, Gpu
from shapelog.bench.timers.device import Clocks, KernelRecord
from shapelog.bench.timers.tracing import busy_seconds
from shapelog.core.ops import count_bytes, count_flops
from shapelog.query.calls import CallStats
from shapelog.report.results import replay_notes

EVENT_BIAS = 2  # microseconds that the model's events add


def start(name, kernel, cold=True, device=None, **changes):
    device = device or FakeGpu()
    gpu, subject = Gpu(device, cold), replace(kernel.on(device), **changes)
    return GPU_TIMERS[name](subject, gpu.survey(subject), gpu)


def median(timer):
    return statistics.median(timer.sample_alone(0.01))


@pytest.mark.parametrize("launch", [8, 300, 5000])
@pytest.mark.parametrize("name", GPU_TIMERS)
def test_neither_the_launch_nor_a_slow_first_call_reaches_the_time(name, launch):
    timer = start(name, FakeKernel(69, launch=launch, first_launch=440_000))
    assert all(69 - 1e-3 <= sample <= 69.01 + EVENT_BIAS for sample in timer.sample_alone(0.01))
    timing = timer.timing()
    assert timing.launch_us == pytest.approx(launch) and timing.kernels == ["my_kernel"]


def test_only_events_cannot_resolve_a_short_kernel():
    found = {name: median(start(name, FakeKernel(2))) for name in GPU_TIMERS}
    assert found == pytest.approx({"events": 2 + EVENT_BIAS, "graph": 2, "profiler": 2}, rel=0.01)


def test_a_call_that_synchronizes_is_not_charged_for_our_stall():
    timer = start("events", FakeKernel(4, launch=4, synchronizes=True))
    assert median(timer) < 12
    assert timer.timing().launch_us == pytest.approx(8) and "synchronizes" in timer.timing().timer


def test_a_sample_in_which_the_host_paused_is_taken_again():
    timer = start("events", FakeKernel(600, hiccup_every=3))
    assert not timer.survey.synchronizes
    assert [timer.sample() for _ in range(9)] == pytest.approx([600 + EVENT_BIAS] * 9)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("size", [4096, 3 * MIB])
@pytest.mark.parametrize("name", GPU_TIMERS)
def test_the_l2_is_cold_or_warm_as_asked_and_inputs_are_restored(name, size, in_place):
    for cold, expected in ((True, 20), (False, 10)):
        timer = start(name, FakeKernel(20, warm=10, size=size, in_place=in_place), cold)
        assert expected - 1e-3 <= median(timer) <= expected + EVENT_BIAS + 1e-3
        assert timer.timing().timer.endswith("cold L2" if cold else "warm L2")


def test_a_lookup_whose_traffic_is_unknown_is_cold_too():
    timer = start("graph", FakeKernel(20, warm=10, size=4096), footprint=200 * MIB, traffic=None)
    assert median(timer) == pytest.approx(20, rel=0.01)


@pytest.mark.parametrize("lost", [0, 5, 32, 33, 600])
def test_records_that_cupti_loses_spoil_nothing(lost):
    timer = start("profiler", FakeKernel(7), device=FakeGpu(records_lost=lost))
    assert median(timer) == pytest.approx(7) and timer.timing().kernels == ["my_kernel"]


def test_kernels_that_overlap_are_counted_once():
    spans = (0, 4), (1, 2), (3, 6), (8, 9)
    assert busy_seconds([KernelRecord("k", *span) for span in spans]) == 7


class FakePool(Pool):
    """Kernels on the model, and their bench."""

    scratch = Path()

    def __init__(self, kernels, device, timer):
        impls = [ATEN, Impl("mine", "user")][: len(kernels)]
        super().__init__(impls, Settings(device="cuda", timer=timer))
        self.gpu, self.restarts = Gpu(device, cold=True), 0
        self.subjects = [kernel.on(device) for kernel in kernels]
        self.surveys, self.timers = {}, {}

    def _start(self, stack):
        pass

    def using(self, index, timeout):
        return contextlib.nullcontext(self)

    def restart(self, index):
        self.restarts += 1

    def load(self, signature, inputs, attempt, scope):
        self.timers.clear()

    def nothing(self, *_):
        return None

    next_kind = stop_checking = new_timed_values = observe_in_timer = refuse_memoising = nothing

    def first_call(self, index, checking):
        began = self.gpu.device.now()
        self.subjects[index].run()
        return FirstCall(self.gpu.device.now() - began)

    def check(self, index, outputs):
        return Judgement(Status.OK, Checked.FULL)

    def survey(self, index):
        self.surveys[index] = self.gpu.survey(self.subjects[index])
        return self.surveys[index]

    def start_timer(self, index, timer):
        try:
            self.timers[index] = GPU_TIMERS[timer](
                self.subjects[index], self.surveys[index], self.gpu
            )
        except CannotTime as error:
            return error.obstacle
        return None

    def sample(self, index):
        return self.timers[index].sample()

    def sample_alone(self, index, seconds):
        return self.timers[index].sample_alone(seconds)

    def timing(self, index):
        return self.timers[index].timing()


@pytest.fixture(scope="module")
def matmul():
    a = torch.ones(4096, 4096, dtype=torch.bfloat16, device="meta")
    return only(recorded(lambda: a @ a.T.clone()), "aten.mm.default")


def rows_of(signature, impls, measurements):
    call = CallStats(signature, "", count_flops(signature), count_bytes(signature))
    return results_of(call, signature, impls, measurements, 1, Settings(device="cuda"))


def trial_of(signature, *kernels, timer="auto", **device):
    pool = FakePool(kernels, FakeGpu(**device), timer)
    trial = Trial(pool, signature, comparisons=1, estimate=0)
    trial.run(sampling=0.2 if len(kernels) == 1 else 0, longest_call=60)
    return trial, pool, rows_of(signature, pool.impls, trial.measurements)


@pytest.mark.parametrize(
    ("time", "traits", "setting", "method", "reason"),
    [
        (500, {}, {}, "CUDA events", None),
        (3, {}, {}, "CUDA graph", None),
        (500, {"synchronizes": True}, {}, "CUPTI", None),
        (500, {"synchronizes": True}, {"cupti": False}, "CUDA events", "CUPTI"),
        (3, {"capturable": False}, {}, "CUPTI", "mine cannot be captured (it allocates)"),
        (3, {"capturable": False}, {"cupti": False}, "CUDA events", "; no profiler timer"),
        (3, {"stream": "default"}, {}, "CUPTI", "mine launches on the default stream"),
        (3, {}, {"free": 16 * MIB}, "CUPTI", "more copies of its inputs"),
        (500, {}, {"timer": "graph"}, "CUDA graph", None),
        (3, {}, {"timer": "events"}, "CUDA events", None),
        (3, {"synchronizes": True}, {"timer": "graph"}, "CUDA events", "mine waits for the GPU"),
        (3, {}, {"timer": "profiler", "cupti": False}, "CUDA events", "CUPTI"),
    ],
)
def test_both_sides_get_one_timer_and_a_fallback_says_why(
    matmul, time, traits, setting, method, reason
):
    _, pool, rows = trial_of(matmul, FakeKernel(time), FakeKernel(time, **traits), **setting)
    assert [row.timer.startswith(method) for row in rows] == [True, True]
    assert pool.restarts == ("capturable" in traits)  # a failed capture spoils its process
    if reason is None:
        assert rows[1].timer_fallback is None and rows[1].speedup == pytest.approx(1)
    else:
        assert any(
            note.startswith("2 rows had no") and reason in note for note in replay_notes(rows)
        )


def test_a_microsecond_on_the_gpu_counts(matmul):
    _, _, rows = trial_of(matmul, FakeKernel(3), FakeKernel(2))
    assert (rows[1].verdict, rows[1].speedup) == ("faster", pytest.approx(1.5, rel=0.01))


def test_the_cost_of_a_call_is_learnt_once_it_is_warm(matmul):
    trial, _, _ = trial_of(matmul, FakeKernel(69, first_launch=440_000))
    assert trial.call_seconds() == pytest.approx((69 + EVENT_BIAS) / 1e6)


def test_the_lowest_clock_and_every_throttle_reason_are_kept(matmul):
    clocks = [Clocks(1980, 2619), Clocks(1200, 2619, ("power cap",))]
    _, _, [row] = trial_of(matmul, FakeKernel(500), clocks=clocks)
    assert (row.sm_clock_mhz, row.memory_clock_mhz) == (1200, 2619)
    assert any("(power cap), down to 1,200 MHz" in note for note in replay_notes([row]))


def test_nvml_names_what_throttles_and_may_be_absent(monkeypatch, request):
    request.addfinalizer(nvml._handle.cache_clear)
    reasons = pynvml.nvmlClocksEventReasonGpuIdle | pynvml.nvmlClocksEventReasonSwPowerCap
    mhz = {pynvml.NVML_CLOCK_SM: 1410, pynvml.NVML_CLOCK_MEM: 1593}
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", lambda _, kind: mhz[kind])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda _: reasons)
    assert nvml.read_clocks("GPU-1") == Clocks(1410, 1593, ("power cap",))
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert nvml.read_clocks("GPU-2") is None


def share_of_peak(signature, microseconds, card="NVIDIA H100 80GB HBM3"):
    [row] = rows_of(signature, [ATEN], [Measurement(samples_us=[microseconds] * 3)])
    add_peak_share(row, signature, {"device_name": card, "tf32_matmul": False, "tf32_cudnn": True})
    return row


def test_the_share_of_the_peak_is_of_the_nearer_limit(matmul):
    assert share_of_peak(matmul, 200).peak_share == pytest.approx(2 * 4096**3 / 200e-6 / 989e12)
    x = torch.ones(1 << 20)
    relu = only(recorded(x.relu), "aten.relu.default")
    assert share_of_peak(relu, 5).peak_share == pytest.approx(8 * (1 << 20) / 5e-6 / 3350e9)
    assert share_of_peak(relu, 5, "an unknown card").peak_share is None


def test_causal_attentions_rate_is_of_the_work_done():
    q = torch.ones(1, 2, 256, 16)
    logs = recorded(F.scaled_dot_product_attention, q, q, q, is_causal=True)
    row = share_of_peak(only(logs, "aten._scaled_dot_product_flash_attention_for_cpu.default"), 1)
    assert row.flops == 4 * 2 * 256 * 256 * 16
    assert row.tflops == pytest.approx(row.flops / 2 / 1e6, rel=0.01)
