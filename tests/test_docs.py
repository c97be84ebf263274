"""`sh` and `python` blocks run, in order. `bash` blocks need more than CI has, and are parsed."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from helpers import ROOT

from shapelog.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] == ["shapelog"]]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples(page, cli):
    Path("logs").mkdir()
    Path("logs/reference").symlink_to(ROOT / "logs/reference")
    for language, block in BLOCK.findall(page.read_text()):
        if language == "python" and (file := re.match(r"# (\w+\.py)\n", block)):
            Path(file[1]).write_text(block)
        elif language == "python":
            exec(block, {})
        elif language == "sh":
            for words in commands(block):
                found = cli(*words)
                assert found.status == 0 and (found.out or found.err), (words, found)
        else:
            for name, *flags in commands(block):
                typer.main.get_command(app).commands[name].make_context(name, flags)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            ]


def test_the_notebook():
    import nbformat
    from nbconvert.preprocessors import ExecutePreprocessor

    notebook = nbformat.read(ROOT / "docs/example.ipynb", 4)
    ExecutePreprocessor(timeout=300).preprocess(notebook)
    outputs = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    assert (
        any("image/png" in data for data in outputs) and "torch.Size" in outputs[-1]["text/plain"]
    )
