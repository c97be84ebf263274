"""The harvest and the torchbench adapter, on a suite of our own with torchbench's quirks."""

import os
import signal
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from fake_torchbench import MODELS, make_checkout
from helpers import (
    SHAPELOG,
    SIMULATED,
    files_in,
    is_running,
    shapelog_json,
    start_shapelog,
    wait_until,
)

from shapelog._util.shards import take_shard
from shapelog.capture.simulator import runtime

pytestmark = pytest.mark.process


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return make_checkout(tmp_path_factory.mktemp("a checkout é"))


@pytest.fixture(scope="module")
def harvested(checkout, tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("work"), files_in(checkout)
    models = ",".join([*(set(MODELS) - {"waits"}), "canary"])
    flags = "--torchbench", checkout, "--device", SIMULATED
    environment = {**os.environ, "TORCH_HOME": str(tmp_path_factory.mktemp("hub"))}
    rows = shapelog_json("harvest", "--models", models, *flags, cwd=folder, env=environment)
    assert files_in(checkout) == before and [path.name for path in folder.iterdir()] == ["logs"]
    return folder / "logs/local", {(row["model"], row["mode"]): row for row in rows}


@pytest.mark.parametrize(
    ("model", "mode", "expected"),
    [
        ("plain", "train", {"status": "ok", "precision": "bf16", "batch_size": 8, "caveats": []}),
        ("plain", "eval", {"status": "ok", "batch_size": 4, "execution": "simulated"}),
        ("canary", "eval", {"status": "ok"}),
        ("extra_forward", "train", {"caveats": ["extra-forward"]}),
        ("fp32_input", "train", {"status": "ok", "precision": "amp"}),
        ("fp32_only", "train", {"status": "ok", "precision": "fp32"}),
        ("fp64_only", "eval", {"status": "ok", "precision": "fp64"}),
        (
            "returns_error",
            "train",
            {"status": "skipped", "fail_reason": "has no train mode here: no training here"},
        ),
        ("slow_start", "train", {"status": "ok"}),
        ("idle", "eval", {"status": "failed", "fail_type": "NoOps"}),
        ("module_only", "eval", {"status": "ok"}),
        ("module_only", "train", {"status": "skipped"}),
        (
            "needs_package",
            "eval",
            {"fail_reason": "needs package_that_is_absent: pip install package_that_is_absent"},
        ),
        ("pretrained", "eval", {"status": "ok", "caveats": ["weights"]}),
        ("messy", "eval", {"status": "ok"}),
        ("distributed", "train", {"status": "ok"}),
        ("too_big", "train", {"status": "ok", "batch_size": 2, "caveats": ["batch"]}),
        (
            "raises",
            "eval",
            {"status": "failed", "fail_type": "ValueError", "fail_reason": "no good"},
        ),
        ("exits", "eval", {"fail_type": "SystemExit", "fail_reason": "called exit(3)"}),
        ("segfaults", "eval", {"fail_type": "Crash", "fail_reason": "killed by SIGSEGV"}),
    ],
)
def test_each_quirk(harvested, model, mode, expected):
    row = harvested[1][model, mode]
    assert {key: row[key] for key in expected} == expected, row


def test_a_fallback_says_why_the_better_choices_failed(harvested):
    notes = ["bf16 cast: TypeError: only fp32", "bf16 autocast: TypeError: only fp32"]
    assert harvested[1]["fp32_only", "eval"]["notes"] == notes


def test_one_step_is_recorded_and_labelled(harvested):
    frame = pd.read_parquet(harvested[0])
    plain = frame[(frame.model == "plain") & (frame["mode"] == "train")]
    assert plain[plain.family == "gemm"].groupby("phase")["count"].sum().to_dict() == {
        "forward": 2,
        "backward": 3,
    }
    assert set(frame.execution) == {"simulated"}


def test_status_keeps_what_a_failed_run_printed(harvested, cli):
    found = cli("status", "--logs", harvested[0], "--models", "raises", "--output")
    assert "ValueError: no good" in found.out and "last words" in found.out
    assert len(cli("status", "--logs", harvested[0], "--json").rows) == len(harvested[1])


@pytest.fixture
def harvest(checkout, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHBENCH_DIR", str(checkout))
    monkeypatch.setenv("FAKE_GATE", str(tmp_path / "gate"))
    return ["harvest", "--device", "cpu", "--mode", "eval", "--models"]


def test_a_model_that_hangs_fails_alone(cli, harvest):
    found = cli(*harvest, "waits,plain,slow_start", "--timeout", 6, "--json")
    assert [(row["status"], row["fail_type"]) for row in found.rows] == [
        ("ok", None),
        ("ok", None),
        ("failed", "Timeout"),
    ]
    assert found.status == 1 and not is_running(int(Path("gate.pid").read_text()))


def start_until_waiting(arguments):
    process = start_shapelog(*arguments)
    marker = Path("gate.pid")
    wait_until(
        lambda: (
            marker.exists() and marker.read_text() and list(Path("logs/local/_runs").glob("*.json"))
        )
    )
    return process, int(marker.read_text())


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_harvest_keeps_its_runs_and_resumes(cli, harvest, blow):
    process, worker = start_until_waiting([*harvest, "plain,waits"])
    process.send_signal(blow)
    assert "Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == (130 if blow == signal.SIGINT else -blow)
    wait_until(lambda: not is_running(worker), 20)
    kept = files_in(Path("logs/local"))
    assert set(pd.read_parquet("logs/local").model) == {"plain"}
    Path("gate").touch()
    assert cli(*harvest, "plain,waits", "--resume").status == 0
    assert set(pd.read_parquet("logs/local").model) == {"plain", "waits"}
    assert kept.items() <= files_in(Path("logs/local")).items()


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_a_killed_worker_fails_one_run(cli, harvest, victim):
    process, worker = start_until_waiting([*harvest, "plain,waits,slow_start"])
    server = int(Path(f"/proc/{worker}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(worker if victim == "worker" else server, signal.SIGKILL)
    assert "Traceback" not in process.communicate(timeout=120)[1]
    assert [row["status"] for row in cli("status", "--json").rows] == ["ok", "ok", "failed"]
    assert not is_running(worker) and not is_running(server)


def test_two_harvests_and_two_shards_fill_one_folder(harvest):
    command = [*SHAPELOG, *harvest, "plain,slow_start", "--ops", "gemm"]
    runs = [
        subprocess.Popen([*command, *shard])
        for shard in ([], ["--shard", "1/2"], ["--shard", "2/2"])
    ]
    assert [run.wait() for run in runs] == [0, 0, 0]
    frame = pd.read_parquet("logs/local")
    assert frame.groupby("model")["count"].sum().to_dict() == {"plain": 2, "slow_start": 2}
    assert set(frame.execution) == {"real"}


@pytest.mark.parametrize("first", [0, 1])
def test_shards_cover_everything_once(first):
    shards = [take_shard(range(10), f"{index + first}/3") for index in range(3)]
    assert sorted(item for shard in shards for item in shard) == list(range(10))


def test_auto_says_why_it_falls_back_to_the_cpu_device(cli, harvest, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("shapelog.collect.target.visible_gpus", dict)
    found = cli(*harvest, "plain", "--device", "auto")
    assert runtime.obstacle() in found.err and "sim:cpu" in found.err
    frame = pd.read_parquet("logs/local")
    assert (set(frame.device), set(frame.execution)) == ({"cpu"}, {"simulated"})


def test_cuda_without_a_gpu_names_the_simulator(cli, monkeypatch):
    monkeypatch.setattr("shapelog.collect.target.visible_gpus", dict)
    cli("harvest", "--models", "resnet18", "--device", "cuda").refused("--device sim")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--models", "resnet5"], ["resnet50"]),
        (["--mode", "tran"], ["train"]),
        (["--dtype", "half"], ["fp16"]),
        (["--device", "sim:v100"], ["sim:a100"]),
        (["--suite", "torchbench"], ["--torchbench"]),
        (["--batch-size", "0"], ["--batch-size"]),
        (["--shard", "3/2"], ["--shard"]),
        (["--jobs", "many"], ["--jobs"]),
        (["--modles", "x"], ["--modles"]),
    ],
)
def test_bad_flags(cli, flags, words):
    cli("harvest", "--models", "resnet18", *flags).refused(*words)
