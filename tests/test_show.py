import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import FIXTURES, products


@pytest.fixture
def show(cli):
    products("net.parquet", (2, 4, 8, 3), (64, 4, 8, 1))
    return lambda *flags: cli("show", "--logs", "net.parquet", *flags)


def test_signatures_in_the_fields_terms(show):
    header, first, second, *_ = map(str.split, show("mm").out.splitlines())
    assert header == ["id", "M", "N", "K", "T", "calls", "cum", "F/B", "models"]
    assert first[1:] == ["2", "8", "4", "NN", "3", "75%", "0.6", "net"] and second[6] == "100%"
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
        (["--by", "time"], ["flops"]),
        (["--models", "nte"], ["net"]),
    ],
)
def test_bad_filters(show, flags, words):
    show("mm", *flags).refused(*words)


@pytest.mark.parametrize("ops", [[], ["gemm"], ["conv"], ["sdpa"], ["foreach"], ["all"]])
def test_tables_fit_80_plain_columns(cli, ops):
    lines = cli("show", *ops, "--top", 2000).out.splitlines()
    assert len(lines) > 20 and all(len(line) <= 80 and line.isprintable() for line in lines)


def test_the_reference_logs_are_labelled_and_small(cli):
    from shapelog.store.places import reference_folder

    runs = [row for row in cli("status", "--json").rows if row["status"] == "ok"]
    assert {row["execution"] for row in runs} == {"simulated"} and len(
        {row["model"] for row in runs}
    ) >= 80
    assert sum(path.stat().st_size for path in reference_folder().rglob("*")) <= 10e6


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_draws_offline_and_keeps_text_as_text(cli):
    name = "<img src=x onerror=console.error(1)><b>$x"
    log = products(f"{name}.parquet", (2, 4, 8, 3), (64, 4, 8, 1))
    results = FIXTURES / "results-format-1.parquet"
    assert cli("report", "--logs", log, "--results", results, "--out", "report.html").status == 0
    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    command = [
        *("chromium", "--headless", "--no-first-run", *(f"--disable-{what}" for what in quiet)),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        *(f"--user-data-dir={Path.cwd() / 'profile'}", "--enable-logging=stderr"),
        *("--virtual-time-budget=60000", "--dump-dom", Path("report.html").absolute().as_uri()),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    page = re.sub(r"<script.*?</script>", "", done.stdout, flags=re.DOTALL)
    assert "CONSOLE" not in done.stderr and 'data-ready="true"' in page
    assert page.count('js-plotly-plot"') == 6 and "2x8x4 NN f32" in page
    shown = re.sub(r'="[^"]*"', "", page)
    assert "<img" not in shown and shown.count("&lt;img src=x") >= 4
