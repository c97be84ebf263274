"""The command line. Commands import the library when they run, so that `--help` is quick."""

import os
import sys
from collections.abc import Callable

import typer

from shapelog._util.errors import ShapeLogError, first_line, unknown
from shapelog._util.spelling import spelling_flags
from shapelog._util.version import __version__
from shapelog.cli import estimate, examples, formats, harvest, profile, replay, report, show, verify
from shapelog.cli.output import ClosedPipe, note, showing_notes
from shapelog.cli.repeats import with_repeatable_flags

app = typer.Typer(
    help="Benchmark PyTorch operators on the inputs that real models use.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable] = {
    "models": harvest.models,
    "harvest": harvest.harvest,
    "status": harvest.status,
    "record": harvest.record,
    "show": show.show,
    "estimate": estimate.estimate,
    "explain": estimate.explain,
    "diff": estimate.diff,
    "replay": replay.replay,
    "verify": verify.verify,
    "compare": replay.compare,
    "import": formats.import_,
    "export": formats.export,
    "profile": profile.profile,
    "report": report.report,
    "examples": examples.examples,
}
for _name, _command in _COMMANDS.items():
    # After the script's name, every word is the script's own.
    _settings = {"allow_interspersed_args": _name != "record"}
    app.command(_name, context_settings=_settings)(with_repeatable_flags(_command))


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", help="Print shapelog's version."),
) -> None:
    if context.invoked_subcommand is None:
        print(f"shapelog {__version__}" if version else context.get_help())


def run(arguments: list[str]) -> int:
    """Run one command line, and give its exit status."""
    try:
        if arguments and not arguments[0].startswith("-") and arguments[0] not in _COMMANDS:
            raise unknown("command", arguments[0], _COMMANDS)
        with spelling_flags(), showing_notes():
            status = app(arguments, prog_name="shapelog", standalone_mode=False, obj=arguments)
        sys.stdout.flush()
        return status or 0
    except ShapeLogError as error:
        note(f"error: {error}")
        return 2
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except (ClosedPipe, BrokenPipeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes again
        return 141
    except OSError as error:  # such as a full disk under a redirected stream or the scratch folder
        note(f"error: {first_line(error)}; check free space and permissions")
        return 2
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer's usage errors have no stable base class
            raise
        note(f"error: {' '.join(error.format_message().split())} See --help.")
        return 2


def main() -> None:
    """The `shapelog` program."""
    sys.exit(run(sys.argv[1:]))
