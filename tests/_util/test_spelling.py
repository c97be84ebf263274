"""Python users are told of keywords, and the command line's users of flags."""

import ast
import re

import pytest
from helpers import ROOT, products

import shapelog

# The other parts are reached only through the command line.
BEHIND_THE_API = "analysis bench/correctness costmodel query rebuild/*.py bench/replay/[!s]*.py"


def test_each_surface_spells_a_setting_its_own_way(cli):
    products("log.parquet", (8, 8, 8, 1))
    with pytest.raises(shapelog.ShapeLogError, match="`fail_slower` needs two"):
        shapelog.benchmark("mm", logs="log.parquet", fail_slower=5)
    cli("replay", "mm", "--logs", "log.parquet", "--fail-slower", 5).refused("--fail-slower needs")


@pytest.mark.parametrize("part", BEHIND_THE_API.split())
def test_no_message_behind_the_api_holds_a_flag(part):
    files = list((ROOT / "shapelog").glob(part if part.endswith(".py") else f"{part}/*.py"))
    for tree in (ast.parse(file.read_text()) for file in files):
        docstrings = [node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)]
        texts = [
            n.value for n in ast.walk(tree) if isinstance(n, ast.Constant) and n not in docstrings
        ]
        assert files and not [text for text in texts if re.search(r"--[a-z]", str(text))]
