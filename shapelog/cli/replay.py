"""The `replay` and `compare` commands."""

import dataclasses
import functools
import shlex
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from shapelog._util.errors import ShapeLogError
from shapelog._util.globs import split_list
from shapelog._util.text import plural, printable
from shapelog.bench.replay.outcomes import Status
from shapelog.bench.replay.settings import FLAGS, Settings
from shapelog.bench.replay.stats import RUN_MARGIN
from shapelog.cli import options
from shapelog.cli.output import emit, note, print_json, with_progress
from shapelog.cli.rewriting import Flags, flag, rewritten

if TYPE_CHECKING:
    from shapelog.bench.replay.plan import Replay
    from shapelog.bench.replay.results import Result

IMPL_HELP = (
    "Run this implementation: aten, compile, sdpa:flash|efficient|cudnn|math, "
    "sdpa:FILE.py:FUNCTION, FILE.py:FUNCTION, MODULE:FUNCTION, FILE.cpp:FUNCTION, "
    "FILE.cu:FUNCTION or python:PATH. Repeat it to compare; the first is the baseline."
)
_LISTS = [field.name for field in dataclasses.fields(Settings) if field.type == tuple[str, ...]]
_LONGEST_ADVISED_SECONDS = 1800
Markdown = Annotated[bool, Option("--markdown", help="Print the tables as Markdown.")]


def _option(name: str) -> Any:
    """The annotation that makes a field of `Settings` a flag."""
    [kind] = (field.type for field in dataclasses.fields(Settings) if field.name == name)
    own = FLAGS[name]
    option = Option(own.name, metavar=own.metavar, help=own.help, min=own.least, max=own.most)
    return Annotated[list[str] if name in _LISTS else kind, option]


def _takes_settings(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command a flag for each setting. It receives `settings` in their place."""

    def convert(flags: Flags) -> Flags:
        given = {name: flags.pop(name) for name in FLAGS}
        given |= {name: tuple(given[name] or ()) for name in _LISTS}
        given["overwrites"] = tuple(split_list(",".join(given["overwrites"])))
        return {"settings": Settings(**given)}

    added = [flag(name, _option(name), getattr(Settings, name)) for name in FLAGS]
    return rewritten(command, added, convert, without="settings")


@options.reads_logs
@_takes_settings
def replay(
    context: Context,
    read: options.Reader,
    settings: Settings,
    ops: options.Ops,
    impl: Annotated[list[str] | None, Option(metavar="IMPL", help=IMPL_HELP)] = None,
    top: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Replay only the N signatures with the most time."),
    ] = None,
    cover: options.Cover = None,
    shard: options.Shard = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.parquet", help="Save the results as they arrive.")
    ] = None,
    markdown: Markdown = False,
    json: options.Json = False,
) -> int:
    """Time logged calls, or check and compare implementations on them."""
    from shapelog.bench.replay.files import ResultsFile
    from shapelog.bench.replay.gates import tripped_gates
    from shapelog.bench.replay.impls import parse_impl
    from shapelog.bench.replay.plan import Replay
    from shapelog.query.ranking import choose
    from shapelog.report import glance
    from shapelog.report.rerun import rerun_command
    from shapelog.report.results import failure_evidence, records, replay_table
    from shapelog.report.summary import replay_summary

    impls = [parse_impl(text) for text in impl or ["aten"]]
    selected = read(ops)
    choice = choose(selected.call_stats(), ops, top, cover, shard)
    job = Replay(choice.calls, impls, settings)
    for text in (*choice.notes, *_warnings(job)):
        note(printable(text))
    is_bare = settings == Settings() and not any((impl, top, cover, shard, out, markdown, json))
    if is_bare and job.settings.device == "cpu" and len(job.calls) > glance.MOST_ROWS:
        return _glance(job, shlex.join(["shapelog", *context.obj]))
    file = None if out is None else ResultsFile(out, job, selected.path)
    results, interrupted = _collect(job, file.saving() if file else job.results())
    results = job.in_order(results)
    if json:
        print_json(records(results))
    elif results:
        command_for = functools.partial(rerun_command, replay=job, logs=selected.path)
        emit(replay_table(results, markdown, settings.check_only))
        emit(failure_evidence(results, markdown))
        emit(replay_summary(results, command_for, markdown, settings.check_only))
    _explain(job, results)
    if file and file.is_written:
        note(f"the results are in {out}")
    if file and file.earlier:
        note(f"those that it held before are in {file.earlier}")
    status = _exit_status(
        results, [*tripped_gates(job, results), *(file.complaints() if file else ())]
    )
    return 130 if interrupted else status


def _glance(job: "Replay", command: str) -> int:
    """One screen, in a few seconds."""
    from shapelog.report import glance
    from shapelog.report.results import failure_evidence

    job.settings = dataclasses.replace(job.settings, budget=glance.BUDGET_SECONDS)
    with closing(job.results()) as batches:
        rows = list(glance.first_rows(batches))
    results = [result for _, result in rows]
    emit(glance.glance_lines(rows, job.calls, command))
    emit(failure_evidence(results))
    note(f"timed on {job.environment['device_name']}; --top N or --budget SECONDS times more")
    return _exit_status(results, ())


def _warnings(job: "Replay") -> list[str]:
    """Of what may take minutes."""
    if not job.calls:
        return []
    warnings = [
        f"building {impl.name}, which takes minutes unless it is cached"
        for impl in job.impls
        if impl.traits.builds
    ]
    if job.settings.instructions:
        runs = plural(len(job.calls) * len(job.impls), "run")
        warnings.append(f"warning: --instructions makes {runs} under valgrind, of minutes each")
    return warnings


def _collect(
    job: "Replay", batches: Generator[list["Result"], None, None]
) -> tuple[list["Result"], bool]:
    """A result for all that was selected, and whether Ctrl-C cut the replay short."""
    from shapelog.bench.replay.files import unreached_results, with_unreached

    results: list[Result] = []
    # A debugger's prompt and a bar would write over each other.
    wants_bar = job.calls and not job.settings.in_process
    try:
        with closing(batches):
            for batch in with_progress(batches, len(job.calls), "call") if wants_bar else batches:
                results += batch
    except KeyboardInterrupt:
        return with_unreached(results, unreached_results(job)), True
    except ShapeLogError as error:
        for details in getattr(error, "__notes__", ()):  # such as a compiler's messages
            for line in details.splitlines():
                note(printable(line.expandtabs()))
        raise
    return results, False


def _explain(job: "Replay", results: Sequence["Result"]) -> None:
    from shapelog.report.results import replay_notes

    for text in replay_notes(results):
        note(printable(text))
    on_cpu = job.settings.device == "cpu"
    if left_out := {result.key for result in results if result.over_budget}:
        needed = float(f"{1.5 * max(job.seconds_needed, job.settings.budget_seconds, 1):.2g}")
        remedy = f"--budget {needed:.0f} includes them"
        if needed > _LONGEST_ADVISED_SECONDS:
            remedy = "choose fewer with --top or --where, or raise --budget"
        if on_cpu and not job.settings.dtype:
            remedy += "; --dtype fp32 is quicker on most CPUs"
        note(f"left out {plural(len(left_out), 'signature')} for time; {remedy}")
    if timers := sorted({result.timer for result in results if result.timer}):
        device, threads = job.environment["device_name"], plural(job.settings.threads, "thread")
        note(f"timed on {device}, {threads} ({'; '.join(timers)})")
        if on_cpu:
            note("these are CPU times, and do not predict a GPU's")


def _exit_status(results: Sequence["Result"], tripped: Sequence[str]) -> int:
    for text in tripped:
        note(printable(text))
    troubled = any(result.status in (Status.FAILED, Status.WRONG) for result in results)
    return 1 if tripped or troubled else 0


def compare(
    old: Annotated[Path, Argument(metavar="OLD.parquet", help="These results are the baseline.")],
    new: Annotated[
        Path, Argument(metavar="NEW.parquet", help="These results are compared with it.")
    ],
    fail_slower: Annotated[
        float | None,
        Option(
            min=0,
            metavar="PERCENT",
            help=f"Exit with 1 if a row is this much slower, plus {RUN_MARGIN:.0%} for the spread "
            "between runs.",
        ),
    ] = None,
    min_coverage: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            metavar="FRACTION",
            help="Exit with 1 unless this share of the old file's time was compared. "
            "--fail-slower implies 0.9, and 0 turns that off.",
        ),
    ] = None,
    min_effect: _option("min_effect") = 25,  # type: ignore[valid-type]
    markdown: Markdown = False,
    json: options.Json = False,
) -> int:
    """Set two saved replays side by side."""
    from shapelog.bench.replay.compare import compare
    from shapelog.bench.replay.files import read_results
    from shapelog.bench.replay.gates import tripped_comparison_gates
    from shapelog.report.comparison import comparison_records, comparison_table

    # It refuses NaN, which passes the flags' own bounds, and which no row would exceed.
    Settings(fail_slower=fail_slower, min_coverage=min_coverage, min_effect=min_effect)
    comparison = compare(read_results(old), read_results(new), min_effect, fail_slower)
    for warning in comparison.warnings():
        note(printable(f"warning: {warning}"))
    if json:
        print_json(comparison_records(comparison))
    else:
        emit(comparison_table(comparison, markdown))
    note("separate runs differ more than they show; `replay` with two --impl tells finer changes")
    tripped = tripped_comparison_gates(comparison, fail_slower, min_coverage)
    return _exit_status(comparison.new.results, tripped)
