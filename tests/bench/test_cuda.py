"""The real-GPU path."""

import statistics
import subprocess
import sys
import time

import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from helpers import saved, tiny_bert

from shapelog import benchmark, construct_input, open_logs
from shapelog.bench.replay.worker.cuda import CudaDevice
from shapelog.bench.timers import GPU_TIMERS, CannotTime, Gpu, Subject

pytestmark = pytest.mark.cuda


@pytest.fixture
def log():
    a = torch.ones(1024, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    q = a.view(2, 8, 1024, 64)
    attend = F.scaled_dot_product_attention
    return saved(
        "log.parquet",
        lambda: ((a @ a).sum() + attend(q, q + 1, q + 2, dropout_p=0.1).sum()).backward(),
    )


def test_backward_calls_from_autograds_thread_are_recorded_and_rebuilt(log):
    products = pq.read_table(log, filters=[("op", "=", "aten.mm.default")])
    assert set(products["phase"].to_pylist()) == {"forward", "backward"}
    assert torch.ops.aten.mm.default(
        **construct_input(open_logs(log), "aten.mm", "cuda")[0]
    ).is_cuda


@pytest.mark.process
def test_a_real_harvest_verifies(cli, tmp_path):
    found = cli("harvest", "--models", tiny_bert(tmp_path / "bert"), "--device", "cuda", "--json")
    assert {(row["status"], row["execution"]) for row in found.rows} == {("ok", "real")}
    assert {row["status"] for row in cli("verify", "--device", "cuda", "--json").rows} == {"ran"}


@pytest.mark.simulated_gpu
@pytest.mark.process
def test_the_simulator_agrees_with_this_gpu():
    script = "-m", "scripts.validate.real_and_simulated"
    subprocess.run([sys.executable, *script, "--models", "hf_Bert"], check=True)


@pytest.mark.process
@pytest.mark.parametrize(
    ("timer", "method"),
    [("events", "CUDA events"), ("graph", "CUDA graph"), ("profiler", "CUPTI kernel durations")],
)
def test_replay_reports_device_time_launch_time_and_kernels(cli, log, timer, method):
    rows = cli("replay", "mm,sdpa", "--logs", log, "--timer", timer, "--json").rows
    assert {(row["timer"], row["timer_fallback"]) for row in rows} == {(f"{method}, cold L2", None)}
    assert all(1 < row["launch_us"] < 2000 and row["kernels"] for row in rows)
    assert all(row["peak_share"] is None or 0.01 < row["peak_share"] < 1 for row in rows)


@pytest.mark.process
def test_attention_backends_agree(cli, log):
    impls = "--impl", "aten", "--impl", "sdpa:efficient", "--impl", "sdpa:math"
    assert [
        row["status"] for row in cli("replay", "sdpa", "--logs", log, *impls, "--json").rows
    ] == ["ok"] * 6


@pytest.mark.process
def test_profile_sees_device_time(cli, tmp_path):
    rows = cli("profile", tiny_bert(tmp_path / "bert"), "--json").rows
    assert all(row["mean_us"] > 0 for row in rows if row["op"] == "aten.mm.default") and rows


def timer_for(name, function, *inputs, cold=True):
    def subject():
        own = [tensor.clone() for tensor in inputs]
        size = 2 * sum(tensor.nbytes for tensor in inputs)
        return Subject(run=lambda: function(*own), copy=subject, footprint=size, traffic=size)

    gpu, first = Gpu(CudaDevice(), cold), subject()
    return GPU_TIMERS[name](first, gpu.survey(first), gpu)


def median_us(*arguments, **options):
    return statistics.median(timer_for(*arguments, **options).sample_alone(0.1))


@pytest.mark.parametrize("name", GPU_TIMERS)
def test_each_timer_agrees_with_tritons_on_a_long_kernel(name):
    testing = pytest.importorskip("triton.testing")
    x = torch.randn(1 << 27, device="cuda")
    expected = 1e3 * testing.do_bench(x.neg, return_mode="median")
    assert median_us(name, torch.neg, x) == pytest.approx(expected, rel=0.15)


def test_a_graph_and_cupti_resolve_a_kernel_that_events_cannot():
    x = torch.ones(32, device="cuda")
    found = {name: median_us(name, torch.neg, x, cold=False) for name in GPU_TIMERS}
    assert 0.3 < found["graph"] < found["events"] and 0.3 < found["profiler"] < found["events"]


@pytest.mark.parametrize("name", ["events", "graph"])
def test_a_slow_launch_is_not_device_time(name):
    def slow_to_launch(x):
        time.sleep(0.005)
        return -x

    assert median_us(name, slow_to_launch, torch.ones(32, device="cuda")) < 100


def test_a_call_that_synchronizes_is_seen_to_and_does_not_wait_for_our_stall():
    x = torch.ones(1, device="cuda")
    timer = timer_for("events", torch.Tensor.item, x)
    assert timer.survey.synchronizes and timer.timing().launch_us < 500
    with pytest.raises(CannotTime):
        timer_for("graph", torch.Tensor.item, x)


def test_a_kernel_on_the_default_stream_is_not_timed_as_an_empty_graph():
    def on_default_stream(x):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return -x

    with pytest.raises(CannotTime, match="default stream"):
        timer_for("graph", on_default_stream, torch.ones(32, device="cuda"))


@pytest.mark.parametrize("name", GPU_TIMERS)
def test_a_cold_l2_is_slower(name):
    x = torch.ones(CudaDevice().l2_bytes // 32, device="cuda")
    assert median_us(name, torch.neg, x, cold=True) > median_us(name, torch.neg, x, cold=False)


@pytest.mark.process
def test_a_failed_capture_falls_back_and_spoils_no_later_call():
    def uncapturable(x):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize()
        return -x

    tensors = [torch.ones(size, device="cuda") for size in (32, 64)]
    log = saved("log.parquet", lambda: [-x for x in tensors])
    frame = benchmark("neg", uncapturable, logs=log)
    assert list(frame.status) == ["ok"] * 4
    assert all("cannot be captured" in reason for reason in frame.timer_fallback)


def test_the_clocks_are_read():
    pytest.importorskip("pynvml")
    timer = timer_for("events", torch.neg, torch.ones(1 << 20, device="cuda"))
    timer.sample()
    assert 100 < timer.timing().sm_clock_mhz < 4000
