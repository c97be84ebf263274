import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from helpers import products, saved

from shapelog._util import limits, text
from shapelog._util.text import duration
from shapelog.cli import output
from shapelog.costmodel import times
from shapelog.query import calls
from shapelog.report.results import _rate
from shapelog.store.migrate import write_rows
from shapelog.store.places import reference_folder
from shapelog.store.read import read_rows


@pytest.fixture
def show(cli):
    products("net.parquet", (2, 4, 8, 3), (64, 4, 8, 1))
    return lambda *flags: cli("show", "--logs", "net.parquet", *flags)


def test_signatures_in_the_fields_terms(show):
    header, first, second, *_ = map(str.split, show("mm").out.splitlines())
    assert header == ["id", "M", "N", "K", "T", "calls", "time", "share", "cum", "models"]
    assert first[1:6] == ["2", "8", "4", "NN", "3"] and first[6][0] == "~" and second[8] == "100%"
    assert show("mm", "--by", "calls").out.splitlines()[1].split()[6:] == ["75%", "0.6", "net"]
    assert "calls: 3" in show(first[0]).out


def test_ops_and_rankings(show):
    [op] = show("--json").rows
    assert (op["count"], op["signatures"], op["flops"]) == (4, 2, 2 * 4 * 8 * (3 * 2 + 64))
    assert [row["m"] for row in show("mm", "--by", "flops", "--json").rows] == [64, 2]


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        (["--where", "m>=64,k=4"], [64]),
        (["--where", "m!=64"], [2]),
        (["--phase", "backward"], []),
        (["--input-dtype", "bf16"], []),
        (["--models", "n*", "--top", "1"], [2]),
        (["--cover", "0.5"], [2]),
    ],
)
def test_filters(show, flags, sizes):
    assert [row["m"] for row in show("mm", *flags, "--json").rows] == sizes


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--where", "q>1"], ["trans_a"]),
        (["--where", "m"], ["m>=1024"]),
        (["--by", "size"], ["flops"]),
        (["--models", "nte"], ["net"]),
    ],
)
def test_bad_filters(show, flags, words):
    show("mm", *flags).refused(*words)


def test_a_filter_says_what_it_could_not_test(cli):
    x = torch.ones(4, 4)
    sparse = x.to_sparse()
    log = saved("log.parquet", lambda: (x @ x, sparse @ x, sparse @ x))
    found = cli("show", "gemm", "--logs", log, "--where", "m=4", "--json")
    assert len(found.rows) == 1 and "left out 2 calls whose sizes are unknown: aten.mm" in found.err


def test_each_kind_of_mask_has_its_own_row(cli):
    q, causal = torch.ones(1, 2, 12, 8), torch.ones(12, 12, dtype=torch.bool).tril()
    masks = causal, causal, causal.triu(-3)
    attend = torch.nn.functional.scaled_dot_product_attention
    log = saved("log.parquet", lambda: [attend(q, q, q, mask) for mask in masks])
    first, second = cli("show", "sdpa", "--logs", log, "--cover", 1, "--json").rows
    assert (first["count"], second["count"], second["cumulative_share"]) == (2, 1, 1)
    assert first["id"] == second["id"] and "window" in second["mask"] != first["mask"]
    assert (
        first["cumulative_share"] < 1 and "mask" in cli("show", "sdpa", "--logs", log).out.split()
    )
    assert re.findall(r"calls: (\d)", cli("show", first["id"], "--logs", log).out) == ["2", "1"]


def test_a_filter_that_tested_every_call_has_no_note(show):
    assert "unknown" not in show("mm", "--where", "m>=64").err


@pytest.fixture(scope="module")
def varied_logs(tmp_path_factory):
    """From the reference logs: each op's longest signature, and a sample of the heavy calls."""
    rows = read_rows(reference_folder())
    frame = rows.select(["op"]).append_column("length", pc.utf8_length(rows["args"])).to_pandas()
    longest = frame.sort_values("length").groupby("op").tail(1).index
    heavy = pc.is_in(rows["family"], pa.array(["gemm", "conv", "sdpa"])).to_pandas()
    chosen = sorted({*longest, *frame[heavy].index[::20]})
    path = tmp_path_factory.mktemp("varied") / "log.parquet"
    write_rows(path, rows.take(chosen), {})
    return path


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setattr(text, "sys", SimpleNamespace(stdout=SimpleNamespace(isatty=lambda: True)))
    monkeypatch.setenv("COLUMNS", "80")


def long_call():
    x = torch.ones(1000, 2000, 3000, 4000, device="meta")
    path = saved(f"{'a_long_name' * 5}.parquet", lambda: (x.addcmul(x, x), x[:1, :1].relu()))
    return path, " ".join(["f32[1000,2000,3000,4000]"] * 3)


def test_a_piped_table_is_whole_with_a_line_for_each_row(cli):
    path, inputs = long_call()
    lines = cli("show", "addcmul,relu", "--logs", path).out.splitlines()
    assert inputs in lines[1] and "relu" in lines[2] and "cum" in lines[0]


def test_sizes_that_a_terminal_has_no_room_for_go_below_their_row(cli, terminal):
    path, inputs = long_call()
    out = cli("show", "addcmul,relu", "--logs", path).out
    assert f"inputs: {inputs}" in " ".join(out.split()) and "f32[1,1,3000,4000]" in out
    assert max(map(len, out.splitlines())) <= 80


def test_a_folder_of_too_many_rows_is_refused(cli, monkeypatch):
    Path("logs").mkdir()
    for name in "ab":
        products(f"logs/{name}.parquet", (2, 3, 4, 1), (5, 6, 7, 1))
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    cli("show", "--logs", "logs").refused("over the limit of 3", "split the folder")


def test_signatures_are_the_same_in_batches_of_any_size(cli, varied_logs, monkeypatch):
    flags = "show", "sdpa,rnn,loss", "--logs", varied_logs, "--by", "time", "--json"
    whole = cli(*flags).rows
    monkeypatch.setattr(calls, "_ROWS_AT_ONCE", 3)
    monkeypatch.setattr(times, "_ROWS_AT_ONCE", 7)
    monkeypatch.setattr(output, "_LINES_AT_ONCE", 2)
    assert cli(*flags).rows == whole and len(whole) > 20


@pytest.mark.process
@pytest.mark.parametrize(
    "command", ["show all --logs", "estimate --on h100 --logs", "diff reference"]
)
def test_reading_logs_imports_neither_torch_nor_pandas(varied_logs, command):
    program = (
        "import sys; from shapelog.cli import run; status = run(sys.argv[1:]); "
        "print(status, {'torch', 'pandas'} & set(sys.modules))"
    )
    arguments = [sys.executable, "-c", program, *command.split(), varied_logs]
    assert subprocess.run(arguments, capture_output=True, text=True).stdout.endswith("0 set()\n")


@pytest.mark.parametrize("ops", [[], ["gemm"], ["conv"], ["sdpa"], ["rnn"], ["foreach"], ["all"]])
def test_tables_fit_80_plain_columns(cli, varied_logs, terminal, ops):
    lines = cli("show", *ops, "--logs", varied_logs, "--top", 2000).out.splitlines()
    assert len(lines) > 4 and all(len(line) <= 80 and line.isprintable() for line in lines)


def test_the_reference_logs_are_labelled_and_small(cli):
    runs = [row for row in cli("status", "--json").rows if row["status"] == "ok"]
    assert {row["execution"] for row in runs} == {"simulated"} and len(
        {row["model"] for row in runs}
    ) >= 80
    assert sum(path.stat().st_size for path in reference_folder().rglob("*")) <= 12e6


def test_very_large_and_small_figures_have_no_exponent():
    assert list(map(_rate, (1234.5, 56.78, 0.0123, 1e-5))) == ["1234", "56.8", "0.012", "<0.001"]
    assert duration(1.2e9) == "1,200s"


@pytest.mark.parametrize("command", ["show", "replay", "verify"])
def test_an_unknown_id_is_bad_usage(cli, command):
    cli(command, "deadbeef", "--logs", "reference").refused("no signature deadbeef", "--logs")
