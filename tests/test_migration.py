"""Logs of every age, and logs that other tools have saved again."""

import fcntl
import json
import shutil
import threading
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from helpers import FIXTURES, products

import shapelog
from shapelog.store.migrate import migrate
from shapelog.store.parquet import write_parquet
from shapelog.store.read import read_rows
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
    return products(LOGS / "new.parquet", (2, 3, 4, 5))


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
    add_run()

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
    assert {path.name for path in LOGS.iterdir()} == {
        "_runs",
        "a.parquet",
        "new.parquet",
        "z.parquet",
    }


def test_measurements_survive_migration_and_merging():
    path = put("old.parquet", pq.read_table(NEW), format=2, rules=0)
    add_run()
    merge_logs(LOGS, Path("merged.parquet"))
    for file in (path, "merged.parquet"):
        [row] = pd.read_parquet(file).dropna(subset="measured_us").to_dict("records")
        assert (row["measured_us"], list(row["kernels"]), row["tp"]) == (1.5, ["sgemm"], 2)


def test_shapelog_migrates_the_logs_beside_it_and_no_other_file():
    shutil.copy(OLD, "old.parquet")
    shutil.copy(FIXTURES / "results-format-1.parquet", "results.parquet")
    pd.read_parquet(OLD).to_parquet("analysis.parquet")
    Path("broken.parquet").write_text("half")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    products("new.parquet", (2, 3, 4, 1))
    assert [path.name for path in before if path.read_bytes() != before[path]] == ["old.parquet"]


def test_a_log_that_cannot_be_migrated_is_kept_and_so_is_the_new_run():
    path = put("old.parquet", replaced(pq.read_table(OLD), args="{"))
    before = path.read_bytes()
    with pytest.warns(UserWarning, match="old.parquet has damaged arguments"):
        assert add_run().exists()
    assert path.read_bytes() == before


def test_a_migration_does_not_undo_a_run_that_replaced_its_file():
    path = put("old.parquet", pq.read_table(OLD))
    newer = Path(products("newer.parquet", (2, 3, 4, 1)))
    content = newer.read_bytes()
    with path.open("rb") as other_harvest:
        fcntl.flock(other_harvest, fcntl.LOCK_EX)
        waiting = threading.Thread(target=migrate, args=[path])
        waiting.start()
        waiting.join(0.5)
        assert waiting.is_alive()
        newer.replace(path)
    waiting.join()
    assert path.read_bytes() == content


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
