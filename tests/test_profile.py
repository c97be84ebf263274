import json
from pathlib import Path

import pytest
from fake_torchbench import make_checkout

import shapelog


@pytest.fixture
def profile(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHBENCH_DIR", str(make_checkout(tmp_path / "checkout")))
    return lambda *flags: cli("profile", "--device", "cpu", "--steps", 3, *flags)


def test_ops_by_phase_and_a_trace(profile):
    found = profile("plain", "--trace", "trace.json", "--json")
    rows = {(row["op"], row["phase"]): row for row in found.rows}
    linear, gradients = rows["aten.addmm.default", "forward"], rows["aten.mm.default", "backward"]
    assert (linear["calls_per_step"], gradients["calls_per_step"]) == (2, 3)
    assert linear["flops"] == 2 * 8 * (16 * 32 + 32 * 8) and linear["allocated_bytes"] == 4 * 8 * (
        32 + 8
    )
    assert linear["mean_us"] > 0 and linear["std_us"] >= 0
    assert ("aten.add_.Tensor", "optimizer") in rows and (
        "aten.copy_.default",
        "forward",
    ) not in rows
    assert "in fp32" in found.err and "one step" in found.err
    assert "aten::addmm" in {
        e.get("name") for e in json.loads(Path("trace.json").read_text())["traceEvents"]
    }


def test_signatures_have_the_logs_ids_and_can_be_replayed(profile, cli):
    rows = profile("plain", "--mode", "eval", "--signatures", "--replay", "--json").rows
    cli("harvest", "--models", "plain", "--mode", "eval", "--device", "cpu", "--dtype", "fp32")
    assert {row["id"] for row in rows} == set(shapelog.load().id)
    assert all(row["replay_us"] > 0 for row in rows if row["op"] == "aten.addmm.default")


def test_compile_gives_forward_and_backward_rows(profile, lasting_compile_cache):
    rows = profile("plain", "--compile", "--json").rows
    assert not (lasting_compile_cache / "fxgraph").exists()
    assert [(row["compile_id"], row["phase"]) for row in rows] == [
        ("0/0", "forward"),
        ("0/0", "backward"),
    ]
    assert all(row["total_s"] >= row["inductor_s"] >= row["codegen_s"] > 0 for row in rows)


def test_a_failed_compile_shows_its_reason(profile, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    found = profile("plain", "--compile")
    assert found.status == 1 and "InductorError" in found.out and "C++ compiler" in found.out


def test_a_model_that_raises_gets_one_line(profile):
    found = profile("raises")
    assert found.status == 1 and "ValueError: no good" in found.err and "Traceback" not in found.err
