"""Logs of every age, and logs that other tools have saved again."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from helpers import FIXTURES, files_in, products
from logs_by_hand import mm

import shapelog
from shapelog.core.run import Entry, Origin, Run
from shapelog.store.parquet import write_parquet
from shapelog.store.read import read_regions, read_rows
from shapelog.store.replacing import store_run
from shapelog.store.schema import COST_COLUMNS, SCHEMA
from shapelog.store.write import merge_logs, prepare_logs_folder

duckdb = pytest.importorskip("duckdb")
pl = pytest.importorskip("polars")

OLD = FIXTURES / "log-format-1.parquet"
NEW = FIXTURES / "log-format-2.parquet"
LOGS = Path("logs")


def header(path):
    return json.loads(pq.read_schema(path).metadata[b"shapelog"])


def put(name, table, **facts):
    prepare_logs_folder(LOGS)
    write_parquet(LOGS / name, table, {"kind": "log", "format": 1, **facts})
    return LOGS / name


def replaced(table, **columns):
    for name, value in columns.items():
        values = pa.array([value] * len(table), table[name].type)
        table = table.set_column(table.column_names.index(name), name, values)
    return table


def add_run():
    run = Run(suite="user", model="new", device="cuda", execution="real")
    origins = Origin("Net.a", "net.py:7", 2), Origin(None, None, 3)
    return store_run(LOGS, run, [Entry(mm(2, 4, 3), "forward", 5, origins=origins)]).path


def test_format_2_logs_open_whole():
    stored, rows = pq.read_table(NEW), read_rows(NEW)
    kept = [name for name in stored.column_names if name not in COST_COLUMNS]
    assert rows.select(kept).to_pylist() == stored.select(kept).to_pylist()
    [product] = rows.filter(pc.field("op") == "aten.mm.default").to_pylist()
    assert [product[n] for n in ("m", "n", "k", "tp", "measured_us")] == [2, 4, 3, 2, 1.5]
    assert shapelog.load(NEW, op="tanh").flops.tolist() == [80]  # by a user's rule


@pytest.mark.parametrize(("source", "facts"), [(OLD, {}), (NEW, {"format": 2, "rules": 0})])
def test_costs_from_older_rules_are_derived_again_and_reading_changes_nothing(cli, source, facts):
    path = put("old.parquet", replaced(pq.read_table(source), flops=1, family="x"), **facts)
    before = path.read_bytes()
    rows = cli("show", "gemm", "--logs", LOGS, "--json").rows
    assert rows and all(r["flops"] == 2 * r["batch"] * r["m"] * r["n"] * r["k"] for r in rows)
    assert path.read_bytes() == before


def test_costs_from_newer_rules_are_kept():
    path = put("later.parquet", replaced(pq.read_table(NEW), flops=1), format=2, rules=10**6)
    assert set(shapelog.load(path).flops) == {1}


def test_a_folder_stays_one_table_and_loses_nothing():
    table = pq.read_table(OLD)
    for name, value in {"note": "mine", "m": 7, "kernels": 3}.items():
        table = table.append_column(name, pa.array([value] * len(table)))
    table = table.replace_schema_metadata({**table.schema.metadata, b"owner": b"me"})
    first = put("a.parquet", table, source="abc", label="kept")
    last = put("z.parquet", table)
    first.chmod(0o640)
    new = add_run()

    assert (header(first)["source"], header(first)["label"]) == ("abc", "kept")
    assert "source" not in header(last) and header(last)["format"] == 3
    migrated = pq.read_table(first)
    assert migrated.schema.metadata[b"owner"] == b"me" and first.stat().st_mode & 0o777 == 0o640
    for name in set(table.column_names) - {"family", "flops", "bytes"}:
        now = f"user_{name}" if name in SCHEMA.names else name
        now = now if now in migrated.column_names else name
        assert migrated[now].to_pylist() == table[name].to_pylist()
    calls = 2 * pc.sum(table["count"]).as_py() + 5
    query = "select sum(count), count(note), count(m) > 0 from (select * from 'logs/*.parquet')"
    assert duckdb.sql(query).fetchall() == [(calls, 2 * len(table), True)]
    assert pd.read_parquet(LOGS)["count"].sum() == calls
    assert {path.name for path in LOGS.iterdir()} == {"_runs", first.name, new.name, last.name}


def test_measurements_survive_migration_and_merging():
    path = put("old.parquet", pq.read_table(NEW), format=2, rules=0)
    add_run()
    merge_logs(LOGS, Path("merged.parquet"))
    for file in (path, "merged.parquet"):
        [row] = pd.read_parquet(file).dropna(subset="measured_us").to_dict("records")
        assert (row["measured_us"], list(row["kernels"]), row["tp"]) == (1.5, ["sgemm"], 2)


@pytest.mark.parametrize("folder", [Path(), LOGS])
def test_shapelog_touches_no_file_but_its_own(folder):
    prepare_logs_folder(LOGS)
    shutil.copy(OLD, folder / "old.parquet")
    shutil.copy(NEW, folder / "newer.parquet")
    Path(folder, "broken.parquet").write_text("half")
    before = files_in(Path())
    mine = products(folder / "new.parquet", (2, 3, 4, 1))
    assert files_in(Path()) == before | {mine: mine.read_bytes()}


@pytest.mark.parametrize(("version", "peak", "norms"), [(1, None, 0), (2, 8_577_024, 3)])
def test_an_old_folder_keeps_its_patterns_status_and_peak(cli, version, peak, norms):
    shutil.copytree(FIXTURES / f"folder-format-{version}", LOGS)
    [old] = LOGS.glob("*.parquet")

    def seen():
        [status] = cli("status", "--logs", LOGS, "--models", "train", "--json").rows
        assert (status["status"], status["calls"], status["gpu_peak_bytes"]) == ("ok", 99, peak)
        rows, patterns = read_rows(old), read_regions(old)
        assert pc.sum(rows["count"]).as_py() == 99
        assert set(rows["gpu_peak_bytes"].to_pylist()) == {peak}
        assert patterns["count"].to_pylist() == ([norms, norms] if norms else [])
        return rows, patterns

    before = seen()
    add_run()
    assert header(old)["format"] == 3 and b"shapelog.fused" not in pq.read_schema(old).metadata
    assert seen() == before
    assert duckdb.sql("select sum(count) from 'logs/*.parquet'").fetchall() == [(99 + 5,)]
    assert pd.read_parquet(LOGS)["count"].sum() == 99 + 5


def test_a_users_column_survives_beside_patterns_from_a_footer():
    [source] = (FIXTURES / "folder-format-2").glob("*.parquet")
    table = pq.read_table(source)
    mine = table.append_column("steps", pa.array(["mine"] * len(table)))
    path = put("old.parquet", mine, format=2)
    add_run()
    assert pq.read_table(path)["user_steps"].to_pylist() == ["mine"] * len(table) + [None] * 2


def test_a_log_that_cannot_be_migrated_is_kept_and_so_is_the_new_run():
    path = put("old.parquet", replaced(pq.read_table(OLD), args="{"))
    before = path.read_bytes()
    with pytest.warns(UserWarning, match="old.parquet has damaged arguments"):
        assert add_run().exists()
    assert path.read_bytes() == before


def with_pandas(change):
    return lambda source: change(pd.read_parquet(source).query("count > 1")).to_parquet(
        "out.parquet"
    )


def with_views(source):
    table = pq.read_table(source).filter(pc.field("count") > 1)
    types = [f.with_type(pa.string_view()) if f.type == pa.string() else f for f in table.schema]
    pq.write_table(table.cast(pa.schema(types)), "out.parquet")


RESAVERS = {
    "pandas": with_pandas(lambda frame: frame),
    "index": with_pandas(lambda frame: frame.set_index(["op", "id"])),
    "categories": with_pandas(lambda frame: frame.astype({"op": "category", "gpu": "category"})),
    "floats": with_pandas(lambda f: f.astype(dict.fromkeys(["count", "flops", "seq_len"], float))),
    "dropped": with_pandas(lambda f: f.drop(columns=["id", "signature", "flops", "input_dtypes"])),
    "load": lambda source: (
        shapelog.load(source, "all").query("count > 1").to_parquet("out.parquet")
    ),
    "duckdb": lambda source: duckdb.sql(f"from '{source}' where count > 1").to_parquet(
        "out.parquet"
    ),
    "polars": lambda s: pl.read_parquet(s).filter(pl.col("count") > 1).write_parquet("out.parquet"),
    "views": with_views,
}


@pytest.mark.parametrize("tool", RESAVERS)
@pytest.mark.parametrize("source", [OLD, NEW], ids=["format-1", "format-2"])
def test_a_log_that_another_tool_saved_is_read_by_its_columns(source, tool):
    RESAVERS[tool](source)
    expected = read_rows(source).filter(pc.field("count") > 1)
    assert read_rows(Path("out.parquet")).to_pylist() == expected.to_pylist() != []


@pytest.mark.parametrize("tool", ["pandas", "duckdb", "polars", "load"])
def test_regions_and_origins_survive_other_tools(tool):
    shutil.copytree(FIXTURES / "folder-format-2", LOGS)
    add_run()
    merge_logs(LOGS, source := Path("merged.parquet"))
    {
        "pandas": lambda: pd.read_parquet(source).to_parquet("out.parquet"),
        "duckdb": lambda: duckdb.sql(f"from '{source}'").to_parquet("out.parquet"),
        "polars": lambda: pl.read_parquet(source).write_parquet("out.parquet"),
        "load": lambda: shapelog.load(source, "all").to_parquet("out.parquet"),
    }[tool]()
    rows = read_rows(Path("out.parquet"))
    assert rows.to_pylist() == read_rows(source).to_pylist()
    found = rows["origins"].drop_null().to_pylist()
    assert [[{k: v for k, v in o.items() if k != "count_per_step"} for o in r] for r in found] == [
        [
            {"module": "Net.a", "source": "net.py:7", "count": 2},
            {"module": None, "source": None, "count": 3},
        ]
    ]
    if tool != "load":  # which was asked for the calls alone
        assert shapelog.load("out.parquet", "fused")["count"].tolist() == [3]


def test_a_resaved_log_in_a_logs_folder_is_migrated_too():
    prepare_logs_folder(LOGS)
    pd.read_parquet(OLD).query("count > 1").to_parquet(LOGS / "filtered.parquet")
    calls = pd.read_parquet(LOGS)["count"].sum() + 5
    add_run()
    assert duckdb.sql("from 'logs/*.parquet'").df()["count"].sum() == calls
    assert pd.read_parquet(LOGS)["count"].sum() == shapelog.load(LOGS)["count"].sum() == calls


def test_a_log_that_lost_what_it_needs_says_what(cli):
    frame = pd.read_parquet(OLD)
    frame[["op", "args", "count"]].to_parquet("bare.parquet")
    assert cli("show", "gemm", "--logs", "bare.parquet", "--json").rows[0]["models"] == ["bare"]
    frame.drop(columns="args").to_parquet("cut.parquet")
    cli("show", "--logs", "cut.parquet").refused("cut.parquet", "lacks the column 'args'")
    frame.assign(count=0.5).to_parquet("halves.parquet")
    cli("show", "--logs", "halves.parquet").refused("halves.parquet", "'count'")


def test_a_copy_beside_its_log_is_pointed_out(cli):
    pd.read_parquet(put("log.parquet", pq.read_table(OLD))).to_parquet(LOGS / "copy.parquet")
    assert "copy.parquet and log.parquet hold the same run" in cli("show", "--logs", LOGS).err
