import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from fake_torchbench import make_checkout
from helpers import tiny_bert
from torch.autograd import DeviceType

import shapelog
from shapelog.bench.profile import worker
from shapelog.bench.profile.events import device_microseconds, op_inside
from shapelog.bench.profile.findings import ProfilePlan
from shapelog.bench.profile.plan import mean_and_deviation, replay_settings


@pytest.fixture
def profile(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHBENCH_DIR", str(make_checkout(tmp_path / "checkout")))
    return lambda *flags: cli("profile", "--device", "cpu", "--steps", 3, *flags)


@pytest.mark.process
def test_ops_by_phase_and_a_trace(profile):
    found = profile("plain", "--trace", "trace.json", "--json")
    rows = {(row["op"], row["phase"]): row for row in found.rows}
    linear, gradients = rows["aten.addmm.default", "forward"], rows["aten.mm.default", "backward"]
    assert (linear["calls_per_step"], gradients["calls_per_step"]) == (2, 3)
    assert linear["flops"] == 2 * 8 * (16 * 32 + 32 * 8) and linear["allocated_bytes"] == 4 * 8 * (
        32 + 8
    )
    # Two calls take microseconds, and three steps never take just the same time.
    assert 1 < linear["mean_us"] < 1e6 and 0 < linear["std_us"] < 2 * linear["mean_us"]
    assert ("aten.add_.Tensor", "optimizer") in rows and (
        "aten.copy_.default",
        "forward",
    ) not in rows
    assert "in fp32" in found.err and "one step" in found.err
    assert "aten::addmm" in {
        e.get("name") for e in json.loads(Path("trace.json").read_text())["traceEvents"]
    }


@pytest.mark.process
def test_signatures_have_the_logs_ids_and_can_be_replayed(profile, cli):
    rows = profile("plain", "--mode", "eval", "--signatures", "--replay", "--json").rows
    cli("harvest", "--models", "plain", "--mode", "eval", "--device", "cpu", "--dtype", "fp32")
    assert {row["id"] for row in rows} == set(shapelog.load().id)
    assert all(row["replay_us"] > 0 for row in rows if row["op"] == "aten.addmm.default")


@pytest.mark.process
def test_compile_gives_forward_and_backward_rows(profile, lasting_compile_cache):
    rows = profile("plain", "--compile", "--json").rows
    assert not (lasting_compile_cache / "fxgraph").exists()
    assert [(row["compile_id"], row["phase"]) for row in rows] == [
        ("0/0", "forward"),
        ("0/0", "backward"),
    ]
    assert all(row["total_s"] >= row["inductor_s"] >= row["codegen_s"] > 0 for row in rows)


@pytest.mark.process
def test_a_failed_compile_shows_its_reason(profile, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    found = profile("plain", "--compile")
    assert found.status == 1 and "InductorError" in found.out and "C++ compiler" in found.out


@pytest.mark.process
def test_a_model_that_raises_gets_one_line(profile):
    found = profile("raises")
    assert found.status == 1 and "ValueError: no good" in found.err and "Traceback" not in found.err


def test_the_deviation_is_the_samples():
    assert mean_and_deviation([10, 20, 30]) == {"mean_us": 20, "std_us": 10}
    assert mean_and_deviation([10])["std_us"] is None


def test_a_trace_does_not_replace_the_models_config(cli, tmp_path):
    model, config = tiny_bert(tmp_path / "bert"), Path("bert/config.json")
    before = config.read_bytes()
    cli("profile", model, "--device", "cpu", "--trace", config).refused("would be lost")
    assert config.read_bytes() == before


def test_a_trace_does_not_replace_the_models_code(profile):
    code = Path("checkout/torchbenchmark/models/plain/__init__.py")
    before = code.read_bytes()
    profile("plain", "--trace", code).refused("would be lost")
    assert code.read_bytes() == before


def test_a_simulated_process_is_not_profiled(profile, monkeypatch):
    monkeypatch.setenv("SHAPELOG_SIMULATED", "1")
    profile("plain").refused("simulated")


def event(name, *children, kernels=(), annotation=False):
    return SimpleNamespace(
        name=name,
        cpu_children=children,
        kernels=[SimpleNamespace(duration=duration) for duration in kernels],
        is_user_annotation=annotation,
        device_type=DeviceType.CPU,
    )


def test_kernels_that_overhead_records_also_claim_are_counted_once():
    launch = event("cudaLaunchKernel", event("Lazy Function Loading", kernels=[8]))
    inner = event("aten::copy_", kernels=[3])
    op = event(
        "aten::addmm", inner, launch, event("Activity Buffer Request", kernels=[8]), kernels=[8]
    )
    label = event("shapelog#0", op, event("Activity Buffer Request"), annotation=True)
    assert op_inside(label) is op and device_microseconds(op) == 11


@pytest.mark.parametrize("lost", [0, 100, 10**6])
def test_a_step_is_profiled_again_if_cupti_lost_its_start(monkeypatch, lost):
    paddings, steps = [32, 512], []

    def events():
        return [event("shapelog::padding", kernels=[1] * max(paddings[0] - lost, 0))]

    monkeypatch.setattr(worker, "_profiler", lambda device: SimpleNamespace(events=events))
    arguments = lambda *_: steps.append(paddings[0]), worker._Labeller(), "cuda", paddings
    if lost > 512:  # as when there is no CUPTI
        with pytest.raises(worker.NoKernelRecords):
            worker._profiled_step(*arguments)
    else:
        worker._profiled_step(*arguments)
    assert steps == ([32, 512] if lost else [32])


def test_on_a_gpu_the_replay_is_timed_as_the_model_is():
    settings = replay_settings(ProfilePlan(device="cuda", steps=1, warmup=1, threads=1), budget=1)
    assert (settings.cold, settings.timer) == (False, "profiler")
