"""`sh`, `console` and `python` blocks run, in order. `bash` blocks are only parsed."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from helpers import ROOT

import shapelog
from scripts.reference import commands as command_list
from shapelog.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(sh|console|bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


EXAMPLE = re.compile(BLOCK.pattern + r"(?:\n\n```text\n(.*?)^```)?", BLOCK.flags)


def assert_shows(output, pasted):
    """Spaces and line breaks may differ, and a line of `...` stands for any text."""
    parts = (" ".join(part.split()) for part in re.split(r"^\.\.\.$", pasted, flags=re.MULTILINE))
    assert re.fullmatch(".*".join(map(re.escape, parts)), " ".join(output.split())), output


def commands(block):
    """Each command's arguments, and the exit status that the page promises."""
    for line in block.replace("\\\n", " ").splitlines():
        command = line.removeprefix("$ ")
        if command.startswith("shapelog "):
            yield shlex.split(command, comments=True)[1:], int(command.endswith("# exits with 1"))


def pages_with(pattern):
    return [page for page in PAGES if re.search(pattern, page.read_text(), re.MULTILINE)]


SHOWN = [
    line
    for page in PAGES
    for language, block in BLOCK.findall(page.read_text())
    if language == "bash"
    for line in block.replace("\\\n", " ").splitlines()
    if line.startswith("shapelog ") or " scripts" in line
]


@pytest.mark.parametrize("line", SHOWN)
def test_commands_that_are_only_shown_have_real_flags(line):
    _, name, *flags = shlex.split(line, comments=True)
    if line.startswith("shapelog "):
        assert typer.main.get_command(app).commands[name].make_context(name, flags).params
    else:
        script = ROOT / re.search(r"scripts[./\w]+", line)[0].removesuffix(".py").replace(".", "/")
        source = (
            script / "__main__.py" if script.is_dir() else script.with_suffix(".py")
        ).read_text()
        assert all(flag in source for flag in flags if flag.startswith("--"))


@pytest.mark.process
@pytest.mark.parametrize("page", pages_with("^```(sh|console|python)$"), ids=lambda page: page.name)
def test_examples(page, cli):
    assert cli("examples").status == 0
    for language, block, pasted in EXAMPLE.findall(page.read_text()):
        if language == "python" and (file := re.match(r"# (\w+\.py)\n", block)):
            Path(file[1]).write_text(block)
        elif language == "python":
            exec(block, {})
        elif language != "bash":
            for words, status in commands(block):
                found = cli(*words)
                assert found.status == status and (found.out or found.err), (words, found)
            if language == "console":
                pasted = block.replace("\\\n", "").partition("\n")[2]
            if pasted and (words[0] != "replay" or "--check-only" in words):  # or it is timed
                assert_shows(found.out, pasted)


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


def test_the_list_of_commands_is_current():
    assert command_list.PAGE.read_text() == command_list.page()


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^\| \[?`(\w+)`", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(shapelog.__all__)


@pytest.mark.process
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
