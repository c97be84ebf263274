"""A failed task leaves its evidence."""

import signal
import time
from pathlib import Path

import pytest
from helpers import is_running, wait_until

from shapelog._util.errors import ShapeLogError
from shapelog.process.workers import Ending, Server, Worker, WorkerFailure
from shapelog.process.workers.imports import import_user_module, source_files, user_imports
from shapelog.process.workers.serve import report

TASKS = """
import ctypes, os, subprocess, time
from shapelog._util.errors import ShapeLogError

class Timeout(Exception):
    pass

def helper(how):
    print("about to", how)
    if how == "raise":
        raise Timeout("of its own")
    if how == "crash":
        ctypes.string_at(0)
    if how == "hang":
        time.sleep(600)
    if how == "exit":
        os._exit(3)
    if how == "refuse":
        error = ShapeLogError("bad input")
        error.add_note("the details")
        raise error

def send_itself(number):
    os.kill(os.getpid(), number)

def start_in_own_group():
    return subprocess.Popen(["sleep", "60"], process_group=0).pid
"""


@pytest.fixture
def worker():
    Path("tasks.py").write_text(TASKS)
    setup = "shapelog.process.workers.imports:preload"
    with Server(setup, environment={"PYTHONUNBUFFERED": "1"}) as server, Worker(server) as worker:
        worker.call(*user_imports(["tasks.py"]))
        worker.call("tasks:helper", "succeed")
        yield worker


@pytest.mark.process
@pytest.mark.parametrize(
    ("how", "ending", "line"),
    [("raise", None, 11), ("crash", Ending.CRASH, 13), ("hang", Ending.TIMEOUT, 15)],
)
def test_a_failure_holds_the_line_and_only_that_tasks_output(worker, how, ending, line):
    with pytest.raises(WorkerFailure) as caught:
        worker.call("tasks:helper", how, timeout=2 if how == "hang" else 60)
    failure = caught.value
    assert (failure.kind if isinstance(failure.kind, Ending) else None) is ending
    assert f'tasks.py", line {line}' in failure.traceback
    assert failure.output == f"about to {how}\n"
    assert worker.output.startswith("about to succeed\n")


@pytest.mark.process
def test_an_exit_keeps_its_output(worker):
    with pytest.raises(WorkerFailure, match="Exit: the process exited with status 3") as caught:
        worker.call("tasks:helper", "exit")
    assert caught.value.output == "about to exit\n"


@pytest.mark.process
def test_bad_usage_keeps_its_notes(worker):
    with pytest.raises(ShapeLogError, match="bad input") as caught:
        worker.call("tasks:helper", "refuse")
    assert caught.value.__notes__ == ["the details"]


@pytest.mark.process
@pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs /proc")
def test_a_child_in_its_own_process_group_ends_with_the_worker(worker):
    child = worker.call("tasks:start_in_own_group")
    assert is_running(child)
    worker.stop()
    wait_until(lambda: not is_running(child), 10)


def test_a_modules_files_are_found_without_running_them():
    Path("package/inner").mkdir(parents=True)
    files = [Path("package/__init__.py"), Path("package/inner/kernels.py")]
    for file in files:
        file.write_text("raise SystemExit")
    assert source_files("package.inner.kernels") == [file.absolute() for file in files]


def test_a_failed_import_names_its_line():
    Path("faulty.py").write_text("x = 1\n{}['key']\n")
    for _ in range(2):  # the half-made module must not be found the second time
        with pytest.raises(ShapeLogError, match=r"KeyError: 'key', at line 2 of faulty\.py"):
            import_user_module("faulty.py")


@pytest.mark.process
@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="needs real-time signals")
def test_a_signal_without_a_name_fails_only_its_task(worker):
    with pytest.raises(WorkerFailure, match=f"killed by signal {signal.SIGRTMIN + 1}"):
        worker.call("tasks:send_itself", signal.SIGRTMIN + 1)


def beat(times):
    for _ in range(times):
        time.sleep(0.4)
        report()
    return times


@pytest.mark.process
def test_a_task_that_reports_is_not_taken_to_hang():
    with Server("builtins:print") as server, Worker(server) as worker:
        worker.call(*user_imports([]))
        worker.call(f"{__name__}:beat", 0)
        assert worker.call(f"{__name__}:beat", 8, timeout=3) == 8
