"""Choosing one run in the report, and searching it, on some of the bundled logs."""

import pytest
from test_report_page import PHONE, Reader, browser, pytestmark, report  # noqa: F401

import shapelog
from shapelog._util.text import duration

RUN = "llm/llama3_8b/train/cuda/NVIDIA H100 80GB HBM3/bf16/b1/s4096/tp1"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    flags = "--models", "llama3_8b,mixtral_8x7b,gemma3_27b,hf_T5", "--mode", "train"
    return report(tmp_path_factory.mktemp("runs") / "page.html", "--logs", "reference", *flags)


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_a_chosen_run_shows_what_explain_says(browser, page, device):  # noqa: F811
    reader, found = Reader(browser, page, **device), shapelog.explain("reference", run=RUN)
    assert "Choose a run" in reader.text("#run-summary")
    reader.choose(run=RUN)
    assert duration(found.time_us.sum()).replace("ms", " ms") in reader.text("#run-summary")
    in_mlp = found.time_us[found.module.str.contains(".mlp", na=False)].sum()
    reader.press(f"mlp {in_mlp / found.time_us.sum():.1%}", "#flames")
    assert "gate_proj" in reader.text("#flames") and "self_attn" not in reader.text("#flames")
    assert "optimizer 29.92 GiB" in reader.text("#memory .legend")
    assert found.query("section == 'advice'").source.iloc[0] in reader.text("#advice")
    assert reader.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert reader.faults == []


def test_searches_match_whole_names_and_every_model_of_a_row(browser, page):  # noqa: F811
    reader = Reader(browser, page)
    assert {row["heads"] for row in reader.search("heads=4")} == {"4"}
    assert all("mm" in row["op"] for row in reader.search("gemm"))
    shared = reader.search("mixtral rms_norm", "pattern")
    assert any(row["models"].startswith("llama3_8b +") for row in shared)
    assert {row["memory"] for row in reader.search("does not fit", "run")} == {"does not fit"}
    assert {row["model"] for row in reader.search("routing", "run")} == {"mixtral_8x7b"}
    reader.choose(family="sdpa")
    assert "hf_T5" in reader.text("#unfused")
