"""The report in a real browser, used as a reader would use it."""

import re
import shlex
import shutil
from pathlib import Path
from unittest import mock
from urllib.parse import urlencode

import pytest
from helpers import FIXTURES, products
from playwright.sync_api import expect, sync_playwright
from report_pages import (
    CAUSAL,
    CROWDED,
    DECODE,
    GLU,
    HOSTILE,
    MANY,
    NORM,
    SHARED,
    SMALL,
    WIDE,
    write_comparison,
    write_logs,
)

from shapelog._util.text import duration
from shapelog.analysis.fusion import savings
from shapelog.bench.replay.files import read_results
from shapelog.bench.replay.totals import by_position, total
from shapelog.cli import run as run_command
from shapelog.query.select import Selection, select
from shapelog.report.page import calls

pytestmark = [
    pytest.mark.process,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium"),
]
expect.set_options(timeout=30_000)  # as for actions, so that a busy machine fails nothing
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
# Where a point of a chart is in the window.
POSITION = """(plot, [x, y]) => {
    const {xaxis, yaxis} = plot._fullLayout, box = plot.getBoundingClientRect();
    return [box.x + xaxis._offset + xaxis.d2p(x), box.y + yaxis._offset + yaxis.d2p(y)];
}"""


def short(signature):
    return signature.id[:8]


def report(out, *flags):
    assert run_command(["report", *map(str, flags), "--out", str(out)]) == 0
    return Path(out).absolute()


class Reader:
    """An open page. Any script error, dialog or request for another file is a fault."""

    def __init__(self, browser, path, **device):
        usual = {"viewport": {"width": 1300, "height": 900}}
        permissions = ["clipboard-read", "clipboard-write"]
        self.context = browser.new_context(**usual | device, permissions=permissions, offline=True)
        self.page = page = self.context.new_page()
        self.faults = []
        page.on("pageerror", self.faults.append)
        page.on("console", self.faults.append)
        page.on("dialog", lambda dialog: (self.faults.append(dialog), dialog.dismiss()))
        page.on("request", lambda r: r.is_navigation_request() or self.faults.append(r))
        page.goto(path.as_uri())
        self.wait()

    def wait(self):
        self.page.wait_for_selector("body[data-ready]")

    def visit(self, **state):
        """As by editing the address."""
        script = """(hash) => new Promise((done) => {
            if (location.hash.slice(1) === hash) return done();
            addEventListener("hashchange", () => done(), {once: true});
            location.hash = hash;
        })"""
        self.page.evaluate(script, urlencode(state))

    def choose(self, **filters):
        for name, value in filters.items():
            self.page.select_option(f"#filters [name={name}]", value)

    def search(self, words, table="shape"):
        self.page.fill(f"#{table}-table input[type=search]", words)
        return self.rows(table)

    def rows(self, table="shape"):
        script = """(table) => [...table.tBodies[0].querySelectorAll("tr:not(.details)")].map(
            (row) => Object.fromEntries([...row.cells].map(
                (cell, place) => [table.rows[0].cells[place].textContent, cell.textContent])))"""
        return self.page.locator(f"#{table}-table table").evaluate(script)

    def column(self, title, table="shape"):
        return [row[title] for row in self.rows(table)]

    def press(self, name, within):
        self.page.locator(within).get_by_role("button", name=name, exact=True).first.click()

    def text(self, selector):
        return " ".join(self.page.locator(selector).inner_text().split())

    def card(self, impl):
        heading = self.page.get_by_role("heading", name=impl, exact=True)
        return self.page.locator(".card").filter(has=heading)

    def traces(self, chart):
        return self.page.locator(f"#{chart} .plot").evaluate("(plot) => plot.data")

    def position(self, chart, x, y):
        plot = self.page.locator(f"#{chart} .plot")
        plot.evaluate("(plot) => plot.scrollIntoView({block: 'center'})")
        return plot.evaluate(POSITION, [x, y])

    def hover(self, chart, x, y):
        self.page.mouse.move(*self.position(chart, x, y))
        return self.page.locator(f"#{chart} .hovertext")

    def click(self, chart, x, y):
        expect(self.hover(chart, x, y)).to_be_visible()
        self.page.mouse.click(*self.position(chart, x, y))

    def copy_first_command(self, table):
        self.press("copy", f"#{table}-table")
        expect(self.page.locator(f"#{table}-table")).to_contain_text("copied")
        return shlex.split(self.page.evaluate("navigator.clipboard.readText()"))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    logs, results = write_logs(folder / "my logs"), write_comparison(folder / "results.parquet")
    report(folder / "page.html", "--logs", logs, "--results", results)
    return folder


@pytest.fixture(scope="module")
def shared_reader(browser, folder):
    return Reader(browser, folder / "page.html")


@pytest.fixture
def reader(shared_reader):
    shared_reader.visit()
    yield shared_reader
    faults, shared_reader.faults[:] = list(shared_reader.faults), []
    assert not faults


@pytest.fixture
def open_page(browser):
    readers = []

    def opened(path, **device):
        readers.append(Reader(browser, path, **device))
        return readers[-1]

    yield opened
    for each in readers:
        each.context.close()
        assert not each.faults


def test_results_come_first_with_their_setting(reader):
    assert reader.page.locator("h2").first.inner_text() == "Results"
    setting = reader.text("#setting")
    assert all(words in setting for words in ("baseline is aten", "bf16, f32", "Made-up 9000"))
    assert "CPU times, and do not predict a GPU's" in reader.text("#result-warnings")


@pytest.mark.parametrize(
    ("impl", "counts", "overall"),
    [
        ("k.py:wrong", [4, 0, 0, 0, 0, 0], "no speed-up"),
        ("k.py:partly", [1, 0, 1, 0, 0, 2], "2.00× overall speed-up, on only 2 of 4 shapes"),
        (HOSTILE, [0, 1, 0, 0, 3, 0], "1.00× overall speed-up, on only 3 of 4 shapes (2.4% of"),
        ("k.py:slow", [0, 0, 0, 3, 0, 1], "0.50× overall speed-up, on 4 shapes"),
    ],
    ids=["wrong", "partly", "failed", "slow"],
)
def test_each_implementation_has_its_outcomes(reader, impl, counts, overall):
    outcomes = "wrong", "failed", "skipped", "slower", "same", "faster"
    expected = [f"{count} {name}" for count, name in zip(counts, outcomes, strict=True)]
    assert reader.card(impl).locator(".counts button").all_text_contents() == expected
    assert overall in reader.card(impl).locator(".overall").inner_text()


def test_errors_lead_the_results_and_a_count_leads_to_its_rows(reader):
    assert reader.column("outcome", "result")[:6] == [*["wrong"] * 5, "failed"]
    reader.card("k.py:partly").get_by_role("button", name="1 wrong").click()
    [row] = reader.rows("result")
    assert (row["id"], row["error or note"]) == (short(WIDE), "row 7 differs by 0.31")
    assert row["shape"] == "aten.mm M=512 N=7680 K=64 NN bf16"
    reader.visit()
    reader.press("speed-up", "#result-table")
    assert reader.column("speed-up", "result")[:3] == ["4.00×", "2.00×", "2.00×"]
    assert [row["implementation"] for row in reader.search("failed", "result")] == [HOSTILE]
    reader.press(short(SHARED), "#result-table")
    assert f"Traceback: {HOSTILE}" in reader.text("#result-table .details")


def test_the_baseline_is_plotted_at_its_own_time(reader):
    times = {us for trace in reader.traces("speedups") for us in trace["x"]}
    assert times == {134_000, 5_000, 2, 3}
    expect(reader.hover("speedups", 134_000, 0.5)).to_contain_text("baseline: 134 ms")
    reader.click("speedups", 134_000, 0.5)
    assert set(reader.column("id", "result")) == {short(SHARED)}


def is_green(colour):
    if colour.startswith("#"):
        red, green, blue = bytes.fromhex(colour[1:])
    else:
        red, green, blue = map(int, re.findall(r"\d+", colour))
    return green > red + 30 and green > blue + 30


def test_only_a_right_and_faster_kernel_is_green(reader):
    def overall_colour(impl):
        return reader.card(impl).locator("strong").evaluate("(e) => getComputedStyle(e).color")

    greens = [is_green(overall_colour(f"k.py:{name}")) for name in ("fast", "partly", "slow")]
    assert greens == [True, False, False]
    for trace in reader.traces("speedups"):
        assert is_green(trace["marker"]["color"]) == (min(trace["y"]) > 1)
    assert not any(is_green(trace["marker"]["color"]) for trace in reader.traces("roofline")[:-1])


def test_counts_are_those_of_the_selection(reader):
    def shared_calls(table):
        return {row["calls"] for row in reader.rows(table) if row["id"] == short(SHARED)}

    assert shared_calls("shape") == shared_calls("result") == {"328"}
    reader.choose(model="t5")
    assert shared_calls("shape") == shared_calls("result") == {"70"}
    reader.choose(mode="train")
    assert shared_calls("shape") == shared_calls("result") == {"21"}
    reader.choose(phase="backward")
    assert shared_calls("shape") == shared_calls("result") == {"14"}
    assert reader.text("#summary") == "14 calls of 1 shape, from 1 run of 1 model."
    assert reader.column("calls", "run") == ["14"]
    assert "filters hide 4 wrong or failed results" in reader.text("#result-warnings")
    assert reader.traces("gemm")[-1]["y"] == [3072] and reader.traces("ops")[0]["x"] == [1]
    for absent in "#conv", "#decode", "#patterns":
        expect(reader.page.locator(absent)).to_be_hidden()


@pytest.mark.parametrize(
    ("filters", "summary"),
    [
        ({"suite": "llm"}, "53 calls of 6 shapes, from 1 run"),
        ({"family": "sdpa"}, "40 calls of 4 shapes, from 2 runs"),
        ({"dtype": "f32"}, "5 calls of 1 shape, from 1 run"),
        ({"mode": "none"}, "1 call of 1 shape, from 1 run"),
        ({"model": "of another report"}, "No logged call matches"),
    ],
)
def test_each_filter_is_read_from_the_address(reader, filters, summary):
    reader.visit(**filters)
    assert reader.text("#summary").startswith(summary)
    [(name, value)] = filters.items()
    assert reader.page.input_value(f"#filters [name={name}]") == value


def test_a_view_survives_a_reload_and_can_be_undone_or_cleared(reader):
    everything = reader.text("#summary")
    reader.choose(model="t5", family="gemm")
    reader.search("768")
    reader.page.reload()
    reader.wait()
    assert reader.column("calls") == ["70"]
    reader.page.go_back()
    expect(reader.page.locator("#filters [name=family]")).to_have_value("")
    reader.press("Clear filters", "#filters")
    assert reader.text("#summary") == everything and reader.page.url.endswith("#")


def test_shapes_rank_as_show_ranks_them(reader, folder, cli):
    reader.choose(family="gemm")
    shown = cli("show", "gemm", "--logs", folder / "my logs", "--by", "time", "--json").rows
    expected = {row["id"][:8]: f"{row['time_share']:.1%}" for row in shown}
    rows = reader.rows()
    assert {row["id"]: row["share"].replace("<0.1", "0.0") for row in rows} == expected
    shares = [float(row["share"].strip("<%")) for row in rows]
    assert shares == sorted(shares, reverse=True)
    assert [rows[0][name] for name in ("M", "N", "K", "layout")] == ["2048", "768", "3072", "NN"]


def test_a_table_sorts_by_any_column_and_reaches_every_row(reader):
    reader.choose(family="gemm")
    for title in "K", "calls":
        reader.press(title, "#shape-table")
        descending = list(map(int, reader.column(title)))
        reader.press(title, "#shape-table")
        assert list(map(int, reader.column(title))) == descending[::-1] == sorted(descending)
    reader.choose(family="pointwise")
    seen = reader.column("id")
    while reader.page.locator("#shape-table").get_by_text("Next").is_enabled():
        reader.press("Next", "#shape-table")
        seen += reader.column("id")
    assert sorted(seen) == sorted(map(short, MANY))


def test_search_matches_what_is_visible(reader):
    [causal] = reader.search("causal")
    sizes = [causal[name] for name in ("heads", "kv_heads", "q_len", "kv_len", "head_size")]
    assert causal["id"] == short(CAUSAL) and sizes == ["32", "8", "512", "512", "128"]
    assert {row["op"] for row in reader.search("GEMM")} == {"aten.mm"}
    assert [row["id"] for row in reader.search("n=768")] == [short(SHARED)]
    assert [row["id"] for row in reader.search(short(WIDE))] == [short(WIDE)]
    assert not reader.search("is_causal") and not reader.search("(.*")


def test_a_models_name_in_a_search_means_that_model_alone(reader):
    assert [row["calls"] for row in reader.search("t5 aten.mm")] == ["70", "5", "2"]
    assert set(reader.column("models")) == {"t5"}
    reader.search("large aten.mm")
    reader.press("Count only t5_large", "#shape-table")
    assert reader.column("calls") == ["258"]


def test_commands_are_quoted_for_a_shell(reader, folder):
    reader.choose(model="t5")
    logs = ["--logs", str(folder / "my logs")]
    assert reader.copy_first_command("shape") == ["shapelog", "replay", SHARED.id, *logs]
    words = reader.copy_first_command("result")
    assert HOSTILE in words and words[-6:] == ["--device", "cpu", "--threads", "4", *logs]


def test_a_real_replays_page_agrees_with_it_and_its_command_repeats_it(cli, open_page):
    log = products("net.parquet", (64, 32, 16, 3), (8, 32, 16, 1))
    Path("k.py").write_text(
        "def tail(a, b):\n    return a @ b + (len(a) == 8)\n\n"
        "def twice(a, b):\n    return (a @ b + a @ b) / 2\n"
    )
    impls = "--impl", "aten", "--impl", "k.py:tail", "--impl", "k.py:twice"
    flags = "--logs", log, "--in-process", "--budget", "5", "--out", "r.parquet"
    assert cli("replay", "mm", *impls, *flags).status == 1
    reader = open_page(report("page.html", "--logs", log, "--results", "r.parquet"))
    assert "It was wrong on 1 of 2 shapes." in reader.card("k.py:tail").inner_text()
    results = [r for r in read_results(Path("r.parquet")).results if r.position != 1]
    baselines, own = by_position(results).values()
    overall = total(own, baselines).overall
    shown = reader.card("k.py:twice").locator("strong").inner_text()
    assert float(shown.rstrip("×")) == pytest.approx(overall, abs=0.0051)
    again = cli(*reader.copy_first_command("result")[1:], "--in-process", "--check-only", "--json")
    assert [row["status"] for row in again.rows] == ["ok", "wrong", "ok"]


def test_hovering_names_the_shapes_there_and_clicking_lists_them(reader):
    reader.choose(family="gemm", dtype="bf16", suite="llm")
    expect(reader.hover("gemm", 4096 * 1400, 4096)).to_contain_text("M=4096 N=1400 K=4096")
    reader.visit()
    label = reader.hover("gemm", 4096 * 1024, 4096)
    expect(label).to_contain_text(re.compile("M=4096 N=1024 K=4096.*M=1024 N=4096 K=4096"))
    reader.click("gemm", 4096 * 1024, 4096)
    assert reader.column("id")[:2] == list(map(short, CROWDED[:2]))
    expect(reader.page.locator("#shapes h2")).to_be_in_viewport()
    reader.press("Remove: chosen in a chart", "#shape-table")
    assert len(reader.rows()) == 15


def test_attention_shows_head_sizes_and_decode_apart(reader):
    assert re.findall(r"\d+", reader.text("#prefill .legend")) == ["64", "128"]
    assert sorted(reader.traces("prefill")[-1]["x"]) == [128, 256, 512]
    reader.click("decode", 4096, 8 * 32)
    assert reader.column("id") == [short(DECODE)]


def test_a_models_time_is_split_by_family(reader, folder):
    reader.choose(model="chat")
    stats = select(folder / "my logs", Selection(models="chat")).call_stats()
    gemm = sum(each.time_share for each in stats if each.family == "gemm")
    shares = {trace["name"]: trace["x"][0] for trace in reader.traces("models")}
    assert shares == pytest.approx({"gemm": gemm, "sdpa": 1 - gemm}, rel=1e-4)
    reader.click("models", 0.99, 0)
    assert ["attention" in op for op in reader.column("op")] == [True] * 3


def test_patterns_rank_by_their_saving_and_join_no_total(reader, folder):
    selected = select(folder / "my logs", Selection(ops="fused"))
    found = {s.stats.signature.id: s for s in savings(selected, list(selected.call_stats()))}
    norm, glu = found[NORM.id], found[GLU.id]
    assert norm.eager_us < glu.eager_us
    assert reader.column("pattern", "pattern") == ["rms_norm", "glu"]
    shown = [text.replace(" ", "") for text in reader.column("total saving", "pattern")]
    assert shown == [f"~{duration(saving.total_us)}" for saving in (norm, glu)]
    reader.click("savings", glu.total_us / 2, 1)
    assert reader.column("id", "pattern") == [short(GLU)]
    reader.visit(model="t5_large")
    assert reader.text("#summary").startswith("298 calls of 41 shapes")


def test_runs_begin_with_failures_and_gaps(reader):
    assert reader.page.locator("#runs h3").first.inner_text() == "Failures and gaps"
    failed, trace, skipped = reader.rows("gap")
    assert (failed["model"], failed["reason"]) == ("rnn", "ValueError: boom")
    assert trace["model"] == "serving" and "GPU time is in no row" in trace["reason"]
    assert (skipped["status"], skipped["reason"]) == ("skipped", "has no train mode")
    assert "6 of 7 runs were simulated" in reader.text("#run-warnings")
    [fallback] = reader.rows("fallback")
    assert (fallback["asked for"], fallback["ran in"]) == ("bf16", "amp")
    assert "expected scalar type Float" in fallback["why"]
    reader.choose(model="t5")
    assert reader.column("mode", "run") == ["eval", "train"]
    assert reader.text("#caveats dl") == "weights Random weights stood in for a checkpoint. (1 run)"
    expect(reader.page.locator("#gaps")).to_be_hidden()


def test_a_traces_times_are_shown_as_measured(reader):
    reader.choose(model="serving")
    assert reader.column("per call") == ["130 ms"]
    assert reader.text("#basis") == "Times are GPU time that a trace measured."
    reader.press(reader.column("id")[0], "#shape-table")
    assert "nvjet_hsh" in reader.text("#shape-table .details")
    reader.choose(model="cnn")
    assert re.fullmatch(r"~[\d.]+ µs", reader.column("per call")[0])
    assert "estimated GPU-busy time on h100" in reader.text("#basis")


def test_hostile_names_stay_text(reader):
    reader.choose(model=HOSTILE)
    assert reader.column("models") == reader.column("model", "run") == [HOSTILE]
    assert f"{HOSTILE} This release does not know" in reader.text("#caveats dl")
    expect(reader.page.locator("#models .ytick")).to_contain_text("<img src=x")
    expect(reader.hover("models", 0.5, 0)).to_contain_text("<b>&amp;%{x}")
    reader.visit(**{"family": HOSTILE, "shapes.op": HOSTILE, "results.impl": "x", "runs.sort": "?"})
    assert reader.page.locator("img").count() == 0


def test_it_works_by_keyboard(reader):
    page, keys = reader.page, reader.page.keyboard
    page.focus("#filters [name=model]")
    keys.type("t5")
    assert "model=t5" in page.url
    page.focus("#shape-table input[type=search]")
    for key in "Tab", "Enter", "Enter":
        keys.press(key)
    assert page.locator("#shape-table th[aria-sort=descending] :focus").inner_text() == "id"
    page.locator("#shape-table th button").last.focus()
    for key in "Tab", "Enter":
        keys.press(key)
    assert "shapelog replay" in reader.text("#shape-table .details")
    page.focus("#gemm .plot")
    for key in "ArrowRight", "ArrowRight":
        keys.press(key)
    assert "M=8 N=8 K=8" in reader.text("#gemm .readout")
    keys.press("Enter")
    assert reader.column("id") == [short(SMALL)]
    expect(page.locator("#shapes h2")).to_be_focused()


def test_on_a_phone_nothing_overflows_and_a_swipe_on_a_chart_scrolls(folder, open_page):
    reader = open_page(folder / "page.html", **PHONE)
    page = reader.page
    reader.press(short(SHARED), "#result-table")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate(
        "[...document.querySelectorAll('.scroll')].every(e => e.scrollWidth < 390)"
    )
    x, y = reader.position("gemm", 4096, 256)
    before = page.evaluate("scrollY")
    touch = reader.context.new_cdp_session(page)
    for kind, dy in ("touchStart", 0), *(("touchMove", dy) for dy in range(20, 220, 20)):
        point = {"x": x, "y": y - dy}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})
    assert page.evaluate("scrollY") > before + 100
    page.touchscreen.tap(*reader.position("decode", 4096, 8 * 32))
    expect(page.locator("#shape-table tbody tr")).to_have_count(1)


def test_a_page_that_left_shapes_out_keeps_its_totals(folder, open_page):
    with mock.patch.object(calls, "MOST_SIGNATURES", 3):
        reader = open_page(
            report("page.html", "--logs", folder / "my logs", "--models", "t5_large")
        )
    assert reader.text("#summary").startswith("298 calls of more than 3 shapes")
    assert len(reader.rows()) == 3 and "lists 3 of 41" in reader.text("main > .warning")
    assert reader.page.locator("#results").count() == 0


def test_older_files_and_an_empty_selection_open(open_page):
    log, results = FIXTURES / "log-format-1.parquet", FIXTURES / "results-format-1.parquet"
    reader = open_page(report("old.html", "--logs", log, "--results", results))
    assert set(reader.column("implementation", "result")) == {"aten (2)"}
    assert "roughly estimated CPU time" in reader.text("#basis")
    reader = open_page(report("empty.html", "--logs", log, "--batch-size", "77"))
    assert reader.text("#summary") == "No logged call matches the filters."
