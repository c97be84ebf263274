import contextlib
import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from helpers import FIXTURES, only, products, recorded
from hypothesis import given, settings
from hypothesis import strategies as st

import shapelog
from shapelog import ShapeLogError, open_logs
from shapelog.bench.replay.files import read_results
from shapelog.core.caveats import Caveat
from shapelog.core.run import Entry, Run
from shapelog.store.parquet import write_parquet
from shapelog.store.replacing import RealRunKept, store_run
from shapelog.store.write import merge_logs, prepare_logs_folder, write_log

RUN = Run(
    suite="builtin", model="net", mode="train", device="cuda", gpu="A100", execution="simulated"
)
LOGS = Path("logs/local")


def store(run=RUN, count=1, **options):
    [signature] = recorded(torch.mm, torch.ones(2, 3), torch.ones(3, 4))["aten.mm.default"]
    prepare_logs_folder(LOGS)
    return store_run(LOGS, run, [Entry(signature, "forward", count)], **options).path


def test_pandas_and_duckdb_read_a_folder_as_one_table():
    duckdb = pytest.importorskip("duckdb")
    store(count=2)
    store(replace(RUN, model="other", batch_size=8), count=3)
    frame = pd.read_parquet(LOGS)
    assert frame["count"].sum() == 5 and str(frame.batch_size.dtype) == "Int64"
    assert duckdb.sql(f"select sum(count), max(flops) from '{LOGS}/*.parquet'").fetchall() == [
        (5, 48)
    ]


def test_a_new_run_replaces_its_namesake_but_a_simulated_one_needs_force():
    store(count=2)
    store(replace(RUN, execution="real"), count=3)
    with pytest.raises(RealRunKept):
        store(count=4)
    assert list(pd.read_parquet(LOGS)["count"]) == [3]
    store(count=4, force=True)
    assert list(pd.read_parquet(LOGS)["count"]) == [4]


def test_a_failed_calls_values_stand_for_its_signature():
    def entry(index, *caveats):
        logs = recorded(torch.index_select, torch.ones(9), 0, torch.tensor([index]))
        return Entry(only(logs, "aten.index_select.default"), "forward", 1, caveats=caveats)

    write_log(Path("log.parquet"), RUN, [entry(1), entry(8, Caveat.FAILED)])
    [(signature, count)] = open_logs("log.parquet")["aten.index_select.default"].items()
    assert (signature.arguments["index"].summary.high, count) == (8, 2)


def test_runs_are_picked_by_size_and_by_short_name(cli):
    store(replace(RUN, model="hf:owner/net", batch_size=1), count=1)
    store(replace(RUN, model="hf:owner/net", batch_size=8, tp=2), count=10)
    for flags, count in [("--batch-size 8", 10), ("--tp 1", 1), ("--models net --tp 1,2", 11)]:
        assert cli("show", "mm", *flags.split(), "--json").rows[0]["count"] == count


def test_a_selection_that_mixes_cards_says_so(cli):
    store()
    store(replace(RUN, gpu="H100"))
    assert "several cards (A100, H100); --gpu picks one" in cli("show", "mm").err
    picked = cli("show", "mm", "--gpu", "H100", "--json")
    assert picked.rows[0]["count"] == 1 and "several" not in picked.err


def test_merged_logs_take_no_new_runs_and_logs_folders_take_no_results(cli):
    log = store()
    Path("merged").mkdir()
    merge_logs(LOGS, Path("merged/all.parquet"))
    cli("harvest", "--models", "resnet18", "--logs", "merged").refused("merged logs")
    cli("replay", "mm", "--out", LOGS / "results.parquet").refused("logs folder")
    Path("link.csv").symlink_to(LOGS / "shapes.csv")
    cli("export", "mm", "--format", "csv", "--out", "link.csv").refused("logs folder")
    cli("export", "mm", "--format", "csv", "--out", log).refused("would be lost")


@pytest.mark.parametrize("name", ["mine.log", "mine"])
def test_a_log_of_any_name_is_not_written_over(cli, name):
    Path(name).write_bytes(before := store().read_bytes())
    cli("export", "mm", "--format", "csv", "--out", name).refused("would be lost")
    assert Path(name).read_bytes() == before


def test_a_pipe_or_device_is_not_replaced_by_a_file(cli):
    store()
    os.mkfifo("pipe")
    cli("export", "mm", "--format", "csv", "--out", "pipe").refused("pipe or a device")
    with pytest.raises(ShapeLogError, match="pipe or a device"), shapelog.ShapeLog("pipe"):
        pass
    assert Path("pipe").is_fifo()
    with Path("appended.txt").open("a") as stream:
        out = f"/dev/fd/{stream.fileno()}"
        cli("export", "mm", "--format", "csv", "--out", out).refused("pipe or a device")


def test_a_link_is_written_through(cli):
    store()
    Path("kept.csv").write_text("old")
    Path("latest.csv").symlink_to("kept.csv")
    assert cli("export", "mm", "--format", "csv", "--out", "latest.csv").status == 0
    assert Path("latest.csv").is_symlink() and "aten.mm" in Path("kept.csv").read_text()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_keeps_the_earlier_file(monkeypatch, code):
    store(count=2)
    before = sorted(LOGS.iterdir())

    def fail(table, sink, **_):
        sink.write(b"PAR1 half a file")
        raise OSError(code, "")

    monkeypatch.setattr(pq, "write_table", fail)
    with pytest.raises(ShapeLogError, match=os.strerror(code)):
        store(count=3)
    assert sorted(LOGS.iterdir()) == before and list(pd.read_parquet(LOGS)["count"]) == [2]


def test_a_folder_that_takes_no_files_is_refused_before_any_run(cli):
    cli("harvest", "--models", "resnet18", "--logs", "/proc/self").refused("cannot write")


def test_foreign_damaged_and_newer_files_are_named(cli):
    log = store()
    pd.DataFrame({"a": [1]}).to_parquet("foreign.parquet")
    Path("cut.parquet").write_bytes(log.read_bytes()[:-9])
    write_parquet(Path("newer.parquet"), pq.read_table(log), {"kind": "log", "format": 4})
    for name, cause in [
        ("foreign", "not a shapelog"),
        ("cut", "damaged"),
        ("newer", "upgrade"),
        ("absent", "No such file"),
    ]:
        cli("show", "--logs", f"{name}.parquet").refused(f"{name}.parquet", cause)
    cli("compare", log, log).refused("name a results file")


@settings(max_examples=30)
@given(st.data())
@pytest.mark.parametrize(
    ("name", "read"),
    [("log-format-1.parquet", open_logs), ("results-format-1.parquet", read_results)],
)
def test_a_damaged_file_gives_only_our_error(name, read, data):
    content = bytearray((FIXTURES / name).read_bytes())
    for _ in range(3):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    Path(name).write_bytes(content)
    with contextlib.suppress(ShapeLogError):
        assert read(Path(name))


def test_format_1_logs_open_whole():
    path = FIXTURES / "log-format-1.parquet"
    frame, logs = pd.read_parquet(path), open_logs(path)
    found = {(s.id, str(s)): count for calls in logs.values() for s, count in calls.items()}
    assert {key: n for (key, _), n in found.items()} == frame.groupby("id")["count"].sum().to_dict()
    assert set(found) <= set(zip(frame.id, frame.signature, strict=True)) and len(found) > 100


@pytest.mark.process
def test_format_1_logs_run(cli):
    path = FIXTURES / "log-format-1.parquet"
    assert {row["status"] for row in cli("verify", "--logs", path, "--json").rows} == {"ran"}


def test_format_1_results_open_whole(cli):
    path = FIXTURES / "results-format-1.parquet"
    saved, table = read_results(path), pq.read_table(path)
    assert [{k: vars(r)[k] for k in table.column_names} for r in saved.results] == table.to_pylist()
    assert saved.environment == json.loads(table.schema.metadata[b"shapelog"])["environment"]
    assert {row["verdict"] for row in cli("compare", path, path, "--json").rows} == {"same"}


def test_load_gives_named_sizes_and_groupable_shapes():
    frame = shapelog.load(products("log.parquet", (2, 3, 4, 5), (6, 7, 8, 1)), op="aten.mm")
    assert frame[["m", "k", "n", "count"]].to_numpy().tolist() == [[2, 3, 4, 5], [6, 7, 8, 1]]
    assert frame.groupby("input_shapes")["count"].sum().to_dict()[(2, 3), (3, 4)] == 5
    assert shapelog.load("log.parquet", op="conv").empty


def test_readers_default_to_local_logs_and_else_to_the_reference(cli):
    assert "reference logs" in cli("show", "dot").err
    store()
    assert "reading logs/local" in cli("show").err


def test_paths_with_spaces_and_accents(cli):
    folder = Path("dossier d'été [1]")
    folder.mkdir()
    shutil.move(products("modèle à moi.parquet", (2, 3, 4, 1)), folder)
    assert cli("show", "mm", "--logs", folder, "--json").rows[0]["models"] == ["modèle à moi"]
