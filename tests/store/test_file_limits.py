"""Files that are too large, or oddly saved, give the true cause or the same result."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shapelog import ShapeLogError
from shapelog._util import limits

ROWS = 4400


def repeated(text, rows=ROWS):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), [text])


def save(columns, **options):
    rows = len(next(iter(columns.values())))
    plain = {"op": repeated("aten.mm.default", rows), "args": repeated("{}", rows)}
    table = pa.table(plain | {"op_name": plain["op"], "count": np.ones(rows, int)} | columns)
    pq.write_table(table, "log.parquet", compression="zstd", **options)


@pytest.mark.parametrize("options", [{}, {"store_schema": False, "row_group_size": 400}])
@pytest.mark.parametrize("column", ["args", "kernels"])
def test_text_that_unpacks_beyond_the_limit_is_refused_unread(cli, column, options):
    cells = repeated("x" * (1 << 20))
    save(
        {column: pa.ListArray.from_arrays([0, ROWS], cells) if column == "kernels" else cells},
        **options,
    )
    assert Path("log.parquet").stat().st_size < 1 << 20
    pool, allocated = pa.default_memory_pool(), pa.default_memory_pool().total_bytes_allocated()
    cli("show", "--logs", "log.parquet").refused("log.parquet unpacks to over the limit")
    assert pool.total_bytes_allocated() - allocated < 1 << 28


def test_an_import_is_held_to_the_same_limit(cli):
    save({"args": repeated("x" * (1 << 20))})
    cli("import", "log.parquet").refused("log.parquet unpacks to over the limit")


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "dictionary", "list of numbers"])
def test_the_limit_is_on_the_unpacked_size_in_any_encoding(monkeypatch, encoding):
    table = pa.table({"x": [[0] * 125 if "list" in encoding else "x" * 1000] * 1000})
    delta = {"use_dictionary": False, "column_encoding": encoding}
    pq.write_table(table, "a.parquet", **(delta if "DELTA" in encoding else {}))
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1_050_000)
    limits.check_parquet_size("a.parquet")
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 950_000)
    with pytest.raises(limits.OverLimit):
        limits.check_parquet_size("a.parquet")


def test_too_many_rows_are_not_called_damage(cli, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", ROWS - 1)
    save({"args": repeated("{}")})
    found = cli("show", "--logs", "log.parquet")
    found.refused("log.parquet holds 4,400 rows, over the limit of 4,399")
    assert "damaged" not in found.err


def test_a_pipe_is_not_called_a_damaged_log(cli):
    os.mkfifo("pipe")
    cli("show", "--logs", "pipe").refused("pipe is a pipe", "name a file")


@pytest.mark.slow
def test_a_config_reads_the_same_in_any_encoding():
    from shapelog.collect.suites.builtin.hf import load_config

    def load(source):
        request = SimpleNamespace(model=f"hf:{source}", trust_remote_code=False)
        return load_config(SimpleNamespace(config=None, source=source), request, Path())[0]

    Path("net").mkdir()
    with pytest.raises(ShapeLogError, match=r"holds no config.json"):
        load("net")
    file = Path("net/config.json")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file.write_text(json.dumps({"model_type": "gpt2", "n_layer": 3}), encoding)
        assert load("net").n_layer == load(str(file)).n_layer == 3
    file.write_text('{"model_type": "gpt2",\n}')
    with pytest.raises(ShapeLogError, match=r"line 2 column 1.*mend its config.json"):
        load("net")
