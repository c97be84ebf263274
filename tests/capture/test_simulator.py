import json
import subprocess

import pandas as pd
import pytest
import simulated_programs
import torch
from helpers import SHAPELOG

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.process]


def record(folder, device, *names):
    command = [
        *SHAPELOG,
        "record",
        "--device",
        device,
        "--allow-writes",
        "--",
        simulated_programs.__file__,
        *names,
    ]
    subprocess.run(command, cwd=folder, check=True)
    logs = folder / "logs/local"
    return json.loads((folder / "outcomes.json").read_text()), pd.read_parquet(logs), logs


@pytest.fixture(scope="module")
def on_a100(tmp_path_factory):
    return record(tmp_path_factory.mktemp("a100"), "sim")


@pytest.mark.parametrize("name", simulated_programs.PROGRAMS)
def test_program(on_a100, name):
    outcome = on_a100[0][name]
    assert outcome["error"] is None, outcome["error"]
    assert set(simulated_programs.PROGRAMS[name][1]) <= set(outcome["ops"])


def test_rows_say_that_they_are_simulated_and_that_values_were_guessed(on_a100):
    outcomes, frame, _ = on_a100
    assert set(zip(frame.execution, frame.gpu, strict=True)) == {
        ("simulated", "NVIDIA A100-SXM4-80GB")
    }
    assert "values" in frame.caveats[0]
    assert "_scaled_dot_product_flash_attention" in outcomes["attention"]["ops"]


def test_calls_that_need_a_gpu_verify_by_shape_without_one(cli, on_a100):
    ops = "_pin_memory,_cudnn_rnn_flatten_weight"
    rows = cli("verify", ops, "--logs", on_a100[2], "--device", "cpu", "--json").rows
    assert len({row["op"] for row in rows}) == 2
    assert {row["status"] for row in rows} <= {"shape-only", "ran"}


def test_newer_cards_get_torchs_choice_of_attention(tmp_path):
    outcomes, frame, _ = record(tmp_path, "sim:h200", "attention")
    backend = "cudnn" if torch.__version__ >= "2.10" else "flash"
    assert f"_scaled_dot_product_{backend}_attention" in outcomes["attention"]["ops"]
    assert frame.gpu[0] == "NVIDIA H200" and len(frame.caveats[0]) == 0
