"""Writes docs/commands.md, the list of every command and flag, from the command line's own help.

python -m scripts.reference.commands
"""

from pathlib import Path

import typer

from shapelog.cli import app

PAGE = Path(__file__).parents[2] / "docs/commands.md"
_INTRODUCTION = """# Commands and flags

This page is generated from the code, by `python -m scripts.reference.commands`. The flags of
[Filters](#filters) are listed once, at the end.
"""


def _table(parameters: list, context: typer.Context) -> str:
    def row(parameter) -> str:
        record = parameter.get_help_record(context) or (parameter.metavar, parameter.help)
        usage, meaning = (text.replace("|", "\\|") for text in record)
        return f"| `{usage}` | {' '.join(meaning.split())} |\n"

    return "| flag | meaning |\n| --- | --- |\n" + "".join(map(row, parameters))


def page() -> str:
    context = typer.Context(typer.main.get_command(app))
    commands = context.command.commands
    filters = {p.help: p for p in commands["show"].params if p.help.startswith("Keep only")}
    sections = [_INTRODUCTION]
    for name, command in commands.items():
        has_filters = filters.keys() <= {parameter.help for parameter in command.params}
        own = [p for p in command.params if not (p.hidden or (has_filters and p.help in filters))]
        summary = " ".join(command.help.split()) + " It takes the filters too." * has_filters
        sections.append(f"## `shapelog {name}`\n\n{summary}\n\n{_table(own, context)}")
    return "\n".join([*sections, f"## Filters\n\n{_table(list(filters.values()), context)}"])


if __name__ == "__main__":
    PAGE.write_text(page())
