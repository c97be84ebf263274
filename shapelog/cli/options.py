"""The flags that several commands share."""

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shapelog.cli.output import note
from shapelog.cli.rewriting import Flags, flag, rewritten
from shapelog.cli.startup import use_system_allocator
from shapelog.core.cards import CARDS

if TYPE_CHECKING:
    from shapelog.query.select import Selected

OPS_HELP = "Name ops (mm, aten.mm.default), families (gemm, conv, sdpa), globs, ids or all."
CARD_CHOICES = f"{', '.join(CARDS)}, or a TOML file of datasheet rates"
_ROWS = 25

Json = Annotated[bool, Option("--json", help="Print one JSON array in place of the table.")]
Ops = Annotated[str, Argument(metavar="OPS", help=OPS_HELP, show_default=False)]
ReadLogs = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="Read this log file or folder, or `reference` for the bundled logs. The default is "
        "logs/local if it holds logs, and otherwise the bundled logs.",
    ),
]
WriteLogs = Annotated[Path, Option(metavar="DIR", help="Add the logs to this folder.")]
SuiteName = Annotated[
    str,
    Option(metavar="NAME", help="Use the models of this suite: auto, torchbench, builtin or llm."),
]
Checkout = Annotated[
    Path | None,
    Option(
        metavar="DIR", help="Use this checkout of pytorch/benchmark in place of $TORCHBENCH_DIR."
    ),
]
Shard = Annotated[
    str | None, Option(metavar="I/N", help="Split the work into N parts, and do only part I.")
]
Imports = Annotated[
    list[str] | None,
    Option(
        "--import", metavar="MODULE", help="First import this module or FILE.py of ops or rules."
    ),
]
CostRules = Annotated[
    list[str] | None,
    Option("--import", metavar="MODULE", help="Apply the cost rules of this module or FILE.py."),
]
Cover = Annotated[
    float | None,
    Option(
        metavar="FRACTION",
        help="Keep the fewest signatures that make up this share of the time.",
    ),
]
OnCard = Annotated[
    str | None,
    Option(
        metavar="CARD",
        help=f"Estimate times on this card: {CARD_CHOICES}. The default is each run's own.",
    ),
]
Rows = Annotated[
    int | None,
    Option(
        min=1, metavar="N", help=f"Show only N rows. The default is {_ROWS}, or all with --json."
    ),
]
Threads = Annotated[int, Option(min=1, metavar="N", help="Run CPU kernels on this many threads.")]
RealDevice = Annotated[str, Option(metavar="DEVICE", help="Run on this device: auto, cuda or cpu.")]

_FILTERS = {
    "models": ("NAMES", "Keep only the calls of these models, given as names or globs."),
    "mode": ("MODES", "Keep only runs in these modes, such as train, eval, prefill or decode."),
    "phase": ("PHASES", "Keep only calls in these phases: forward, backward or optimizer."),
    "batch_size": ("N,...", "Keep only runs with these batch sizes."),
    "seq_len": ("N,...", "Keep only runs with these sequence lengths."),
    "tp": ("N,...", "Keep only runs with these tensor-parallel sizes; 1 means unsplit."),
    "input_dtype": ("DTYPES", "Keep only calls with an input of these dtypes, such as bf16."),
    "module": ("GLOB", "Keep only the calls made inside these modules, such as 'layers.*.mlp'."),
    "where": ("TESTS", "Keep only calls whose sizes pass these tests, such as 'm>=64,n%8!=0'."),
    "suite": ("NAMES", "Keep only the runs of these suites."),
    "gpu": ("GLOB", "Keep only runs on this GPU, such as '*H100*'; `none` means the CPU."),
    "run": ("GLOB", "Keep only the runs whose names match this glob."),
}


def reads_logs(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command `--logs` and the filters. It receives `read(ops)` in their place."""

    def convert(flags: Flags) -> Flags:
        return {"read": functools.partial(read_logs, flags.pop("logs"), _pop_filters(flags))}

    return rewritten(command, [flag("logs", ReadLogs), *_FILTER_FLAGS], convert, without="read")


def takes_filters(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command the filters. It receives them as one dictionary, `filters`."""
    return rewritten(command, _FILTER_FLAGS, lambda f: {"filters": _pop_filters(f)}, "filters")


def _pop_filters(flags: Flags) -> dict[str, str | None]:
    use_system_allocator()
    return {name: flags.pop(name) for name in _FILTERS}


_FILTER_FLAGS = [
    flag(name, Annotated[str | None, Option(metavar=metavar, help=text)])
    for name, (metavar, text) in _FILTERS.items()
]
Reader = Callable[..., "Selected"]


def rows_shown(top: int | None, everything: bool, count: int, noun: str) -> int:
    shown = top or (count if everything else _ROWS)
    if shown < count:
        note(f"showing {shown:,} of {count:,} {noun}; --top shows more")
    return shown


def locate_logs(logs: str | None) -> Path:
    from shapelog.store.places import locate, reference_folder

    path = locate(logs)
    if logs is None:
        name = "the bundled reference logs" if path == reference_folder() else path
        note(f"reading {name}")
    return path


def import_cost_rules(names: list[str] | None) -> list[Path]:
    """Import the user's modules into this process. Gives their files, which are inputs too."""
    if not names:
        return []
    from shapelog.process.workers.imports import import_all, source_files, user_folders

    with contextlib.redirect_stdout(sys.stderr):  # what they print is no part of our results
        import_all(user_folders(), names)
    return [file for name in names for file in source_files(name)]


def read_logs(logs: str | None, filters: dict[str, str | None], ops: str, **how: Any) -> "Selected":
    """`how` holds any further arguments of `select`."""
    from shapelog._util.text import printable
    from shapelog.query.select import Selection, select

    selected = select(locate_logs(logs), Selection(ops=ops, **filters), **how)
    for text in selected.notes:
        note(printable(text))
    if not selected.rows.num_rows:
        note("no call matches these ops and filters; `shapelog show` lists what the logs hold")
    return selected
