"""A folder that holds one run in several files."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import products

from shapelog import load
from shapelog.store.read import copy_notes

LOGS = Path("logs/local")
TEXT = """Operator: aten.relu.default
cnt: 5, ((T([4], f16),), {})
cnt: 2, ((T([8], f16),), {})
"""


def calls():
    return load(LOGS)["count"].sum()


def import_text(cli, text=TEXT):
    Path("net.txt").write_text(text)
    cli("import", "net.txt")
    return next(LOGS.glob("net-*.parquet"))


def filtered(source, target):
    pd.read_parquet(source).query("count > 2").to_parquet(target)


@pytest.mark.parametrize("copy", [shutil.copy, filtered])
def test_a_copy_counts_once_whichever_way_its_run_was_named(cli, copy):
    imported = import_text(cli)
    recorded = products(LOGS / "mine.parquet", (2, 3, 4, 10), (3, 3, 3, 1))
    copy(imported, LOGS / "a.parquet")
    copy(recorded, LOGS / "mine (1).parquet")
    assert calls() == 7 + 11
    first, second = copy_notes(LOGS)
    assert f"only {imported.name} is counted" in first and "only mine.parquet is" in second
    assert "hold the same run" in cli("show").err


def test_an_outdated_copy_does_not_count(cli):
    shutil.copy(import_text(cli), LOGS / "backup.parquet")
    import_text(cli, TEXT.replace("[4]", "[16]").replace("cnt: 5", "cnt: 100"))
    assert calls() == 102


def test_a_file_that_holds_other_runs_too_keeps_those(cli):
    other = pd.read_parquet(products("other.parquet", (2, 3, 4, 10)))
    pd.concat([pd.read_parquet(import_text(cli)), other]).to_parquet(LOGS / "both.parquet")
    assert calls() == 7 + 10


def test_the_parts_of_a_run_that_was_split_all_count(cli):
    whole = import_text(cli)
    for count, part in pd.read_parquet(whole).groupby("count"):
        part.to_parquet(LOGS / f"part{count}.parquet")
    whole.unlink()
    assert calls() == 7
    assert "both are counted" in copy_notes(LOGS)[0]
