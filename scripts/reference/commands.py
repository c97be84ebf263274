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


def _table(parameters: list) -> str:
    def row(parameter) -> str:
        names = ", ".join([*parameter.opts, *parameter.secondary_opts])
        if parameter.param_type_name == "argument":
            names = parameter.metavar or parameter.name.upper()
        elif not parameter.is_flag:
            choices = "\\|".join(map(str, getattr(parameter.type, "choices", ())))
            names += f" {parameter.metavar or choices or parameter.type.name.upper()}"
        default = parameter.default
        shown = "" if default is None or isinstance(default, bool) else f"`{default}`"
        return f"| `{names}` | {parameter.help} | {shown} |\n"

    return "| flag | meaning | default |\n| --- | --- | --- |\n" + "".join(map(row, parameters))


def page() -> str:
    commands = typer.main.get_command(app).commands
    filters = {p.help: p for p in commands["show"].params if p.help.startswith("Keep only")}
    sections = [_INTRODUCTION]
    for name, command in commands.items():
        has_filters = filters.keys() <= {parameter.help for parameter in command.params}
        own = [p for p in command.params if not (has_filters and p.help in filters)]
        summary = " ".join(command.help.split()) + " It takes the filters too." * has_filters
        sections.append(f"## `shapelog {name}`\n\n{summary}\n\n{_table(own)}")
    return "\n".join([*sections, f"## Filters\n\n{_table(list(filters.values()))}"])


if __name__ == "__main__":
    PAGE.write_text(page())
