"""A failed or narrower run costs no good log, and no call is counted twice."""

import gzip
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import FIXTURES, files_in, products
from logs_by_hand import attention, mm, relu

from shapelog import ShapeLog, load
from shapelog.collect.job import Failure, Recorded
from shapelog.collect.outcome import store_outcome
from shapelog.core.run import Entry, Run
from shapelog.store.status import read_statuses
from shapelog.store.write import prepare_logs_folder

LOGS = Path("logs/local")
GPU = "NVIDIA A100-SXM4-80GB"
SCRIPT = Run(
    suite="user", model="train", device="cuda", gpu=GPU, execution="simulated", source="a1" * 8
)
MODEL = replace(SCRIPT, suite="builtin", mode="train", source=None)
CALLS = {"mm": mm(2, 3, 4), "relu": relu(8), "sdpa": attention(4, 4)}
DIED = Failure("ImportError", "no module named x")
TEXT = "Operator: aten.relu.default\ncnt: 5, ((T([4], f16),), {})\n"


def run(asked, count=1, failure=None, **found):
    """Stores what a run would: `count` calls of each op that it looks for, or no log if None."""
    prepare_logs_folder(LOGS)
    entries = [Entry(CALLS[op], "forward", count) for op in (asked.ops or "mm,relu").split(",")]
    facts = {"gpu_peak_bytes": count, "caveats": ("partial",) if failure else ()} | found
    recorded = None if count is None else Recorded(replace(asked, **facts), entries)
    return store_outcome(LOGS, asked, recorded, failure, False)


def counts():
    """As pandas sees them, which shapelog must too."""
    found = pd.read_parquet(LOGS).groupby("op")["count"].sum().to_dict()
    assert found == load(LOGS).groupby("op")["count"].sum().to_dict()
    assert sum(status.calls or 0 for status in read_statuses(LOGS)) in (0, sum(found.values()))
    return {name: found[call.op] for name, call in CALLS.items() if call.op in found}


def raising_block(path):
    with pytest.raises(KeyboardInterrupt), ShapeLog(path):
        torch.ones(1)
        raise KeyboardInterrupt


def test_a_block_that_raises_keeps_the_good_log():
    before = Path(products("log.parquet", (2, 3, 4, 5))).read_bytes()
    with pytest.warns(UserWarning, match="kept .*log.parquet.*_partial"):
        raising_block("log.parquet")
    assert Path("log.parquet").read_bytes() == before
    assert load("_partial/log.parquet").caveats.tolist() == [("partial",)]


def test_a_block_that_raises_is_marked_and_an_exit_with_success_is_not():
    for _ in range(2):
        raising_block("log.parquet")
    assert load("log.parquet").caveats.tolist() == [("partial",)] and not Path("_partial").exists()
    with pytest.raises(SystemExit), ShapeLog("log.parquet"):
        torch.ones(1)
        sys.exit()
    assert load("log.parquet").caveats.tolist() == [()]


@pytest.mark.parametrize(
    ("asked", "rerun"),
    [
        (MODEL, {"count": None}),
        (SCRIPT, {"count": None}),
        (SCRIPT, {"count": 2}),
        (SCRIPT, {"count": 2, "device": "cpu", "gpu": None}),
    ],
    ids=["model", "no log", "partial", "before the GPU"],
)
def test_a_failed_rerun_costs_no_log_status_or_peak(asked, rerun):
    good = run(asked, 7)
    assert run(asked, failure=DIED, **rerun).status == "failed"
    assert read_statuses(LOGS) == [good] and good.gpu_peak_bytes == 7
    assert counts() == {"mm": 7, "relu": 7}


def test_a_failed_request_for_the_default_size_keeps_that_sizes_status(cli):
    good = run(MODEL, 7, batch_size=32)
    run(replace(MODEL, batch_size=32), None, DIED)
    assert read_statuses(LOGS) == [good]
    [failed] = cli("status", "--logs", LOGS / "_failed", "--json").rows
    assert failed["fail_type"] == "ImportError"


def test_another_scripts_failure_has_its_own_status():
    run(SCRIPT, 7, device="cpu", gpu=None)
    run(replace(SCRIPT, source="b2" * 8), None, DIED)
    assert sorted(status.status for status in read_statuses(LOGS)) == ["failed", "ok"]


def test_a_whole_run_replaces_one_that_ended_before_the_gpu():
    run(SCRIPT, 2, DIED, device="cpu", gpu=None)
    good = run(SCRIPT, 7)
    assert counts() == {"mm": 7, "relu": 7} and read_statuses(LOGS) == [good]


def test_a_renamed_log_is_not_hidden_by_a_partial_rerun():
    Path(LOGS, run(SCRIPT, 7).log_file).rename(LOGS / "good.parquet")
    run(SCRIPT, 2, DIED)
    assert counts() == {"mm": 7, "relu": 7}


def test_a_log_that_pandas_saved_again_is_still_its_scripts():
    path = LOGS / run(SCRIPT, 7).log_file
    pd.read_parquet(path).to_parquet(path)
    run(SCRIPT, 2)
    assert counts() == {"mm": 2, "relu": 2}


def test_a_script_does_not_replace_a_format_1_run_of_its_name():
    shutil.copytree(FIXTURES / "folder-format-1", LOGS)
    run(SCRIPT, 7), run(SCRIPT, 1)
    assert sorted(load(LOGS).groupby("run")["count"].sum()) == [2, 99]
    assert sorted(status.calls for status in read_statuses(LOGS)) == [2, 99]


@pytest.mark.parametrize("asked", [SCRIPT, MODEL], ids=["script", "model"])
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (None, "mm", {"mm": 1, "relu": 1}),
        ("mm", None, {"mm": 2, "relu": 2}),
        ("mm", "relu", {"mm": 1, "relu": 2}),
        ("mm", "mm,relu", {"mm": 2, "relu": 2}),
        ("mm,relu", "relu,sdpa", {"mm": 1, "relu": 2, "sdpa": 2}),
    ],
)
def test_runs_under_two_filters_count_each_call_once(asked, first, second, expected):
    run(replace(asked, ops=first), 1)
    run(replace(asked, ops=second), 2)
    assert counts() == expected


@pytest.mark.parametrize("other", [{"suffix": "rank1"}, {"gpu": "H100"}, {"model": "after"}])
def test_other_ranks_cards_and_names_are_runs_of_their_own(other):
    run(SCRIPT, 1)
    run(replace(SCRIPT, ops="mm", **other), 2)
    assert counts() == {"mm": 3, "relu": 1}


def test_a_simulated_run_does_not_withdraw_a_real_one():
    run(replace(SCRIPT, ops="mm", execution="real"), 1)
    before = files_in(LOGS)
    assert run(SCRIPT, 2).status == "skipped" and files_in(LOGS) == before


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_counts_once_alone_or_beside_its_namesake(cli, order):
    for folder in "ab":
        Path(folder).mkdir()
        Path(folder, "run.txt").write_text(TEXT)
    for files in [["a/run.txt", "b/run.txt"], [Path("a/run.txt").absolute()]][::order]:
        assert cli("import", *files).status == 0
    assert counts() == {"relu": 10}


def zipped(source, target):
    Path(f"{source}.gz").write_bytes(gzip.compress(Path(source).read_bytes()))
    return f"{source}.gz"


@pytest.mark.parametrize("again", [os.rename, os.link, os.symlink, zipped])
def test_a_list_of_calls_counts_once_under_another_name(cli, again):
    Path("run.txt").write_text(TEXT)
    cli("import", "run.txt")
    assert "replaced" in cli("import", again("run.txt", "other.txt") or "other.txt").err
    assert counts() == {"relu": 5}


def test_a_copy_of_a_trace_counts_once(cli):
    arguments = {"Input Dims": [[4]], "Input type": ["float"], "Concrete Inputs": [""]}
    event = {"ph": "X", "cat": "cpu_op", "name": "aten::relu", "ts": 1, "dur": 1, "args": arguments}
    for name in ("trace.json", "copy.json"):
        Path(name).write_text(json.dumps({"traceEvents": [event | {"pid": 1, "tid": 1}]}))
        assert cli("import", name).status == 0
    assert counts() == {"relu": 1}


@pytest.mark.parametrize("content", [TEXT.encode(), gzip.compress(TEXT.encode())], ids=["", "gz"])
def test_a_pipe_imports_as_its_file_does_and_counts_once(cli, content):
    for _ in range(2):
        reader, writer = os.pipe()
        os.write(writer, content)
        os.close(writer)
        with os.fdopen(reader):
            assert cli("import", f"/dev/fd/{reader}").status == 0
        assert counts() == {"relu": 5}
    Path("run.txt").write_text(TEXT)
    cli("import", "run.txt")
    assert counts() == {"relu": 5}
