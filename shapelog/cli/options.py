"""The flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shapelog.cli.output import note

if TYPE_CHECKING:
    from shapelog.store.select import Selected

OPS_HELP = "Ops (mm, aten.mm.default), families (gemm, conv, sdpa), globs, ids or all."

Json = Annotated[bool, Option("--json", help="Print one JSON array in place of the table.")]
Ops = Annotated[str, Argument(metavar="OPS", help=OPS_HELP, show_default=False)]
ReadLogs = Annotated[
    str | None,
    Option(metavar="PATH", help="A file or folder. Default: logs/local, else `reference`."),
]
WriteLogs = Annotated[Path, Option(metavar="DIR", help="The folder to add the logs to.")]
SuiteName = Annotated[str, Option(metavar="NAME", help="auto, torchbench or builtin.")]
Checkout = Annotated[
    Path | None,
    Option(metavar="DIR", help="A checkout of pytorch/benchmark. Default: $TORCHBENCH_DIR."),
]
Shard = Annotated[str | None, Option(metavar="I/N", help="Do only part I of N.")]
Imports = Annotated[
    list[str] | None,
    Option("--import", metavar="MODULE", help="A module or FILE.py that defines ops or rules."),
]
Cover = Annotated[
    float | None,
    Option(metavar="FRACTION", help="The fewest signatures with this share of estimated time."),
]
_ROWS = 25
Rows = Annotated[
    int | None, Option(min=1, metavar="N", help=f"Rows. Default: {_ROWS}, or all with --json.")
]
Threads = Annotated[int, Option(min=1, metavar="N", help="For CPU kernels.")]
RealDevice = Annotated[str, Option(metavar="D", help="auto, cuda or cpu.")]

_FILTERS = {
    "models": ("NAMES", "Only these models; globs work."),
    "mode": ("MODES", "Only train, eval or decode."),
    "phase": ("PHASES", "Only forward, backward or optimizer."),
    "input_dtype": ("DTYPES", "Only calls with an input of this dtype, such as bf16."),
    "where": ("TESTS", "Only these sizes, such as 'm>=1024,k=768'."),
    "suite": ("NAME", "Only this suite's runs."),
    "gpu": ("GLOB", "Only this card's runs, such as '*H100*'; none means the CPU."),
    "run": ("GLOB", "Only runs of this name."),
}


def reads_logs(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command `--logs` and the filters. It receives `read(ops)` in their place."""
    added = {"logs": ReadLogs} | {
        name: Annotated[str | None, Option(metavar=metavar, help=text)]
        for name, (metavar, text) in _FILTERS.items()
    }

    @functools.wraps(command)
    def with_reader(logs: str | None, **flags: Any) -> Any:
        filters = {name: flags.pop(name) for name in _FILTERS}
        return command(read=functools.partial(_read, logs, filters), **flags)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "read"]
    keyword = inspect.Parameter.KEYWORD_ONLY
    extra = [inspect.Parameter(n, keyword, default=None, annotation=a) for n, a in added.items()]
    with_reader.__signature__ = inspect.Signature([*own, *extra])  # type: ignore[attr-defined]
    with_reader.__annotations__ = {p.name: p.annotation for p in (*own, *extra)}
    return with_reader


Reader = Callable[[str], "Selected"]


def rows_shown(top: int | None, everything: bool, count: int, noun: str) -> int:
    shown = top or (count if everything else _ROWS)
    if shown < count:
        note(f"showing {shown:,} of {count:,} {noun}; --top shows more")
    return shown


def locate_logs(logs: str | None) -> Path:
    from shapelog.store.places import locate, reference_folder

    path = locate(logs)
    if logs is None:
        note(f"reading {'the bundled reference logs' if path == reference_folder() else path}")
    return path


def _read(logs: str | None, filters: dict[str, str | None], ops: str) -> "Selected":
    from shapelog.store.select import Selection, select
    from shapelog.text import printable

    selected = select(locate_logs(logs), Selection(ops=ops, **filters))
    for text in selected.notes:
        note(printable(text))
    if not selected.rows.num_rows:
        note("no call matches these ops and filters; `shapelog show` lists what the logs hold")
    return selected
