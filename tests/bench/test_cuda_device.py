"""Faults that only a real GPU shows, on the model of one and on a stand-in for `torch.cuda`."""

import contextlib
import itertools
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from fake_gpu import MIB, FakeGpu, FakeGraph, FakeKernel
from test_timers import median, start

from shapelog.bench.replay.worker import cuda, nvml
from shapelog.bench.timers import GPU_TIMERS, CannotTime, Gpu
from shapelog.bench.timers.device import Clocks
from shapelog.process.workers import gpus
from shapelog.query.select import Selection, select
from shapelog.store.places import locate


@pytest.fixture
def new_device(monkeypatch):
    """Our `CudaDevice`, on a card whose streams are numbers that come round as torch's do."""
    numbers = itertools.cycle(range(32))
    on_cpu = {name: getattr(torch, name) for name in ("int16", "int32")}
    stand_in = mock.MagicMock(
        **on_cpu, empty=lambda n, dtype, device: torch.empty(n, device="meta")
    )
    stand_in.cuda.Stream = lambda: next(numbers)
    monkeypatch.setattr(cuda, "torch", stand_in)

    def make(l2=50 * MIB, version="13.0", hip=None):
        stand_in.version = SimpleNamespace(cuda=None if hip else version, hip=hip)
        stand_in.cuda.get_device_properties.return_value.L2_cache_size = l2
        return cuda.CudaDevice()

    return make


def timer_on(gpu, name, kernel):
    subject = kernel.on(gpu.device)
    return GPU_TIMERS[name](subject, gpu.survey(subject), gpu)


@pytest.mark.parametrize("shares_a_stream", [False, True])
def test_the_baselines_graph_outlives_a_candidates(new_device, shares_a_stream):
    real, model = new_device(), FakeGpu()

    def new_graph():
        owner = real.new_graph()
        graph = FakeGraph(model, "one" if shares_a_stream else f"stream {owner.own_stream}")
        graph.owner = owner
        return graph

    model.new_graph, gpu = new_graph, Gpu(model, cold=False)
    baseline = timer_on(gpu, "graph", FakeKernel(300))
    with (
        pytest.raises(AssertionError, match="freed")
        if shares_a_stream
        else contextlib.nullcontext()
    ):
        for _ in range(40):  # more than torch has streams
            timer_on(gpu, "graph", FakeKernel(300, launch=500))
            assert baseline.sample() == pytest.approx(300, rel=0.01)


def test_graphs_never_outnumber_the_streams(new_device):
    device = new_device()
    graphs = [device.new_graph() for _ in range(32)]
    assert len({graph.own_stream for graph in graphs}) == 32
    with pytest.raises(CannotTime, match="stream"):
        device.new_graph()


def test_a_seed_on_the_host_is_never_captured():
    calls = select(locate("reference"), Selection(ops="sdpa", suite="torchbench")).call_stats()
    hazards = {call.signature.id[:8]: cuda.capture_hazard(call.signature) for call in calls}
    assert None in hazards.values()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        start("graph", FakeKernel(5, seed_on_host=True))
    with pytest.raises(CannotTime, match="seed"):
        start("graph", FakeKernel(5, seed_on_host=True), uncapturable=hazards["c6ca7d28"])


def test_a_time_that_holds_the_launch_is_marked():
    kernel = FakeKernel(40)
    timer = start("events", kernel)
    timer.sample()
    assert not timer.timing().holds_launch and "launch" not in timer.timing().timer
    kernel.launch = 5000  # the host has become far slower than any stall allows for
    assert median(timer) > 1000
    assert timer.timing().holds_launch and "with the launch" in timer.timing().timer


@pytest.mark.parametrize("query", [300, 10_000])
@pytest.mark.parametrize("time", [3, 20_000])
@pytest.mark.parametrize("name", GPU_TIMERS)
def test_the_clocks_are_those_of_a_busy_gpu(name, time, query):
    device = FakeGpu(clocks=[Clocks(1200, 2619, ("power cap",))], query=query)
    timer = start(name, FakeKernel(time, in_place=True), device=device)
    timer.sample()
    assert (timer.timing().sm_clock_mhz, timer.timing().throttle_reasons) == (1200, ["power cap"])


@pytest.mark.parametrize("name", GPU_TIMERS)
def test_one_rows_trace_does_not_slow_the_next(name):
    gpu = Gpu(FakeGpu(), cold=True)
    rows = [timer_on(gpu, name, FakeKernel(50, launch=8)).timing() for _ in range(3)]
    assert [row.launch_us for row in rows] == pytest.approx([8] * 3)
    assert all(row.kernels == ["my_kernel"] for row in rows)


@pytest.mark.parametrize(("version", "at_ends"), [("13.0", ["0", "1"]), ("12.4", ["0"])])
def test_kineto_is_told_to_detach_only_between_rows(new_device, monkeypatch, version, at_ends):
    seen = []

    @contextlib.contextmanager
    def profile(activities):
        yield SimpleNamespace(events=list)
        seen.append(os.environ["TEARDOWN_CUPTI"])

    monkeypatch.delenv("TEARDOWN_CUPTI", raising=False)
    monkeypatch.setattr(cuda, "profile", profile)
    monkeypatch.setattr(cuda, "supported_activities", lambda: [cuda.ProfilerActivity.CUDA])
    device = new_device(version=version)
    device.trace(device.mark)
    device.detach_cupti()
    assert seen == at_ends and "TEARDOWN_CUPTI" not in os.environ


def test_a_cache_beyond_the_l2_is_flushed_and_rotated_through(new_device):
    mi300x = new_device(l2=4 * MIB, hip="7.0")
    assert mi300x._flush_buffer.nbytes > 256 * MIB and new_device().cache_bytes == 50 * MIB
    model = FakeGpu(l2_bytes=4 * MIB, cache_bytes=256 * MIB)
    model.cache_bytes = mi300x.cache_bytes
    timer = start("graph", FakeKernel(20, warm=10, size=3 * MIB), device=model)
    assert median(timer) == pytest.approx(20, rel=0.01)


def test_old_bindings_of_nvml_give_the_same_clocks(monkeypatch, request):
    request.addfinalizer(nvml._handle.cache_clear)
    old = SimpleNamespace(
        NVMLError=OSError,
        NVMLError_FunctionNotFound=OSError,
        NVML_CLOCK_SM=1,
        NVML_CLOCK_MEM=2,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=bytes.decode,
        nvmlDeviceGetClockInfo=lambda _, kind: 700 * kind,
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda _: 0x45,
    )
    monkeypatch.setitem(sys.modules, "pynvml", old)
    reasons = "power cap", "hardware thermal slowdown"
    assert nvml.read_clocks("GPU-old") == Clocks(700, 1400, reasons)


@pytest.mark.parametrize(
    ("is_amd", "variables", "selectors"),
    [
        (True, {"HIP": "4,6"}, ["4", "6"]),
        (True, {"HIP": "4,6", "CUDA": "0,1"}, ["4", "6"]),
        (True, {"ROCR": "4,6"}, ["0", "1"]),
        (True, {"ROCR": "4,5,6", "HIP": "2,0"}, ["2", "0"]),
        (True, {"CUDA": "4,6"}, ["4", "6"]),
        (False, {"HIP": "4,6", "CUDA": "1,3"}, ["1", "3"]),
    ],
)
def test_a_worker_gets_one_of_the_gpus_that_the_user_chose(
    monkeypatch, is_amd, variables, selectors
):
    probe = SimpleNamespace(setup_result=(["card"] * 2, is_amd))
    monkeypatch.setattr(gpus, "_has_driver", lambda: True)
    monkeypatch.setattr(gpus, "Server", lambda _: contextlib.nullcontext(probe))
    monkeypatch.setattr(torch.version, "hip", "7.0" if is_amd else None)
    chosen = {f"{name}_VISIBLE_DEVICES": listed for name, listed in variables.items()}

    def seen_by_torch(*shown):
        with mock.patch.dict(os.environ, gpus.showing_only(*shown)):
            return torch.cuda._parse_visible_devices()

    with mock.patch.dict(os.environ, chosen, clear=True):
        assert list(gpus.visible_gpus.__wrapped__()) == selectors
        assert [seen_by_torch(one) for one in selectors] == [[int(one)] for one in selectors]
        assert seen_by_torch() == []
