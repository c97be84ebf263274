"""In a worker: run a script as `python SCRIPT ARGS` would, under the recorder."""

import atexit
import gc
import importlib.util
import runpy
import sys
import threading
import traceback
from contextlib import ExitStack
from pathlib import Path

from shapelog._util.errors import ShapeLogError, first_line
from shapelog._util.spelling import spelling_flags
from shapelog.capture.recorder.threads import following_threads
from shapelog.capture.simulator.group import simulated_group
from shapelog.collect.context import recording_context
from shapelog.collect.job import Failure, Recording
from shapelog.collect.record.checkpoints import without_downloads
from shapelog.collect.record.command import Script
from shapelog.collect.record.journal import JournalWriter
from shapelog.collect.record.recorder import JournalRecorder, RunFacts
from shapelog.collect.record.steps import Steps, counting_replays

_PACKAGE = str(Path(__file__).parents[2])
_writer: JournalWriter


def open_journal(folder: Path) -> None:
    """Before the worker is contained, since afterwards its writes would not reach the files."""
    global _writer
    _writer = JournalWriter(folder)


def run_script(script: Script, recording: Recording) -> Failure | None:
    sys.argv = [script.target, *script.arguments]
    sys.path.insert(
        0, str(Path.cwd() if script.is_module else Path(script.target).resolve().parent)
    )
    if script.is_module:
        _check_module(script.target)
    facts = RunFacts(_writer)
    with ExitStack() as stack:
        peek = stack.enter_context(recording_context(recording, facts.add_caveat))
        if script.world_size and not recording.simulated:
            stack.enter_context(simulated_group(facts.add_caveat))
        if recording.simulated:
            stack.enter_context(without_downloads(facts.add_caveat))
        recorder = JournalRecorder(facts, recording, peek)
        steps = Steps(script.window, recorder, facts, _writer.steps)
        stack.enter_context(steps.watching())
        stack.enter_context(counting_replays(recorder, steps))
        stack.enter_context(following_threads(recorder))
        with recorder, spelling_flags(False):  # the script may use shapelog from Python
            error = _run(script)
        failure = _failure(error)
        steps.script_ended(error if failure else None)
        del error  # its frames hold the script's open files
        atexit._run_exitfuncs()  # a worker never reaches the interpreter's exit
        gc.collect()  # closes, and so flushes, the files that the script left open
    return failure


def _check_module(name: str) -> None:
    package = name.partition(".")[0]
    if not package or (package not in sys.modules and not importlib.util.find_spec(package)):
        raise ShapeLogError(f"there is no module {name}; install it, or record from its folder")


def _run(script: Script) -> BaseException | None:
    try:
        if script.is_module:
            runpy.run_module(script.target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script.target, run_name="__main__")
        _join_threads()
    except BaseException as error:  # the script's own, whatever it is
        return error
    return None


def _join_threads() -> None:
    """As the interpreter does: idle pools are told to stop, and other threads are waited for."""
    for stop_pool in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        stop_pool()
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()


def _failure(error: BaseException | None) -> Failure | None:
    if isinstance(error, SystemExit):
        if error.code in (0, None):
            return None
        return Failure("SystemExit", f"called exit({error.code!r})")
    if error is None:
        return None
    if not isinstance(error, KeyboardInterrupt):
        _print_traceback(error)
    return Failure(type(error).__name__, first_line(error) or type(error).__name__)


def _print_traceback(error: BaseException) -> None:
    """As Python would, so without the frames that run the script or pass its calls on."""
    report = traceback.TracebackException.from_exception(error)
    frames = list(report.stack)
    while frames and frames[0].filename.startswith((_PACKAGE, runpy.__file__, "<frozen runpy")):
        del frames[0]
    report.stack[:] = [
        f for f in frames if not f.filename.startswith(f"{_PACKAGE}/capture/recorder/")
    ]
    report.print()
