"""The `report` command, and the data that it packs. `test_report_page.py` opens the page."""

import base64
import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import FIXTURES, ROOT
from logs_by_hand import mm, write
from report_pages import MANY, SHARED, write_logs

from shapelog.core.caveats import Caveat
from shapelog.core.ops.brief import main_dtype
from shapelog.query.select import Selection, select
from shapelog.report.page import calls


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return write_logs(tmp_path_factory.mktemp("report") / "logs")


@pytest.fixture
def packed(cli, logs):
    def run(*flags, logs=logs):
        outcome = cli("report", "--logs", logs, *flags, "--out", "page.html")
        assert outcome.status == 0, outcome.err
        text = Path("page.html").read_text().partition('id="data">')[2].partition("<")[0]
        return json.loads(gzip.decompress(base64.b64decode(text))) | {"err": outcome.err}

    return run


def test_the_page_never_replaces_its_inputs(cli, logs):
    results = Path(shutil.copy(FIXTURES / "results-format-1.parquet", "results.parquet"))
    before = results.read_bytes()
    cli("report", "--logs", logs, "--results", results, "--out", results).refused("would be lost")
    assert results.read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "runs"),
    [
        (["--models", "t5"], ["t5 ok", "t5 ok"]),
        (["--models", "serving"], ["serving ok"]),
        (["--mode", "train"], ["gan skipped", "rnn failed", "t5 ok"]),
        (["--suite", "llm"], ["chat ok"]),
        (["--where", "heads=4"], ["chat ok", "gan skipped", "rnn failed"]),
        (["--batch-size", "3"], []),
    ],
)
def test_only_the_selected_runs_are_listed(packed, flags, runs):
    assert sorted(f"{run['model']} {run['status']}" for run in packed(*flags)["runs"]) == runs


def test_a_page_that_cannot_list_everything_says_so_and_keeps_its_totals(packed, monkeypatch):
    whole = packed("--models", "t5_large")["calls"]
    monkeypatch.setattr(calls, "MOST_SIGNATURES", 3)
    page = packed("--models", "t5_large")
    listed = set(page["calls"]["signatures"]["id"]) - {None}
    assert listed == {SHARED.id, MANY[-1].id, MANY[-2].id}
    assert sum(page["calls"]["rows"]["calls"]) == 258 + 40
    assert sum(page["calls"]["rows"]["us"]) == pytest.approx(sum(whole["rows"]["us"]), rel=1e-5)
    for text in page["err"], Path("page.html").read_text():
        assert "lists 3 of 41 signatures" in text and "The other 38 take" in text


def test_a_replayed_shape_is_listed_however_light(logs, monkeypatch):
    monkeypatch.setattr(calls, "MOST_ROWS", 1)
    selected = select(logs, Selection(models="t5_large"))
    runs = selected.rows["run"].unique().to_pylist()
    columns, _ = calls.pack_calls(selected, runs, always_listed=[MANY[0].id])
    assert set(columns["signatures"]["id"]) == {MANY[0].id, None}


def test_a_time_that_is_no_number_does_not_break_the_page(packed):
    folder = write("odd", {mm(2, 2, 2): 1}, measured={mm(2, 2, 2): float("nan")})
    assert packed(logs=folder)["calls"]["rows"]["calls"] == [1]


def test_dtypes_from_text_are_those_of_the_signatures():
    selected = select(FIXTURES / "log-format-2.parquet", Selection())
    found = calls.main_dtypes(selected.rows["signature"]).to_pylist()
    by_id = dict(zip(selected.rows["id"].to_pylist(), found, strict=True))
    signatures = [stats.signature for stats in selected.call_stats()]
    assert by_id == {signature.id: main_dtype(signature) for signature in signatures}


def test_the_page_explains_every_caveat_in_the_manual():
    manual = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    tables = re.findall(r"^\| caveat \|.*?\n\n", manual + "\n\n", re.MULTILINE | re.DOTALL)
    documented = set(re.findall(r"^\| `([\w-]+)` \|", "".join(tables), re.MULTILINE))
    assert documented == set(Caveat)
