"""The far side: the server process, and the workers that it forks.

The server and each worker lead sessions of their own. When the client goes
away, however it does, the server kills every session and removes their scratch folders.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import pickle
import pkgutil
import shutil
import signal
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from shapelog._util import spelling
from shapelog.process.workers.failures import Progress, Raised

_PR_SET_PDEATHSIG = 1
# Makes a worker write its stack and die. Training scripts have their own uses for the usual ones.
STACK_SIGNAL = signal.SIGVTALRM


_tasks: Connection | None = None  # in a worker


def report(progress: Any = None) -> None:
    """From a task, to the `on_progress` of its caller. None only shows that the task is alive."""
    if _tasks is not None:
        _flush()
        _tasks.send(Progress(progress))
        _tasks.recv_bytes()  # so that the caller does not work while the task times something


def serve(control_fd: int, scratch: str, speaks_in_flags: bool) -> NoReturn:
    spelling.as_flags = speaks_in_flags
    channel = socket.socket(fileno=os.dup(control_fd))  # the same socket, to pass descriptors
    control = Connection(control_fd)
    workers: set[int] = set()
    try:
        _answer(control)
        gc.freeze()  # or each worker's first collection would copy the whole heap
        while True:
            request, argument = control.recv()
            if request == "fork":
                _, fds, _, _ = socket.recv_fds(channel, 1, 5)
                workers.add(pid := _fork(fds, argument, inherited=(control, channel)))
                control.send(pid)
            else:
                # A pid that we do not know belonged to a server that was killed before us.
                control.send(_reap(argument) if argument in workers else (-signal.SIGKILL, None))
                workers.discard(argument)
    except (EOFError, OSError):
        pass
    finally:
        for pid in workers:
            _reap(pid)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _reap(pid: int) -> tuple[int, int]:
    """End a worker and all that it started. Gives its exit code and its peak memory in bytes."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    _kill_session(pid)
    _, status, usage = os.wait4(pid, 0)
    unit = 1 if sys.platform == "darwin" else 1024
    return os.waitstatus_to_exitcode(status), usage.ru_maxrss * unit


def _kill_session(leader: int) -> None:
    """ninja gives each compiler a process group of its own, but they stay in the session."""
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(int(entry.name)) == leader:
                os.kill(int(entry.name), signal.SIGKILL)


def _fork(fds: list[int], options: dict[str, Any], inherited: tuple) -> int:
    _flush()
    if pid := os.fork():
        for fd in fds:
            os.close(fd)
        return pid
    try:
        for handle in inherited:
            handle.close()
        _work(fds, **options)
    finally:
        os._exit(0)


def _work(fds: list[int], folder: str, environment: dict[str, str]) -> None:
    global _tasks
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tasks_fd, stack_fd, *streams = fds
    os.set_inheritable(stack_fd, False)
    faulthandler.enable(stack_fd)
    faulthandler.register(STACK_SIGNAL, stack_fd, chain=True)
    for target, fd in enumerate(streams):
        os.dup2(fd, target)
        os.close(fd)
    os.set_inheritable(tasks_fd, False)
    tasks = _tasks = Connection(tasks_fd)
    # If a data loader's process kept this open, the client would not see us crash.
    os.register_at_fork(after_in_child=tasks.close)
    os.chdir(folder)
    os.environ.update(environment)
    while True:
        _answer(tasks)


def _answer(connection: Connection) -> None:
    """Run one task, and send back its result or what it raised."""
    request = connection.recv_bytes()
    try:
        function, args = pickle.loads(request)
        reply = pickle.dumps(pkgutil.resolve_name(function)(*args))
    except BaseException as error:  # a model may call exit()
        raised = Raised.of(error)
        _flush()
        with contextlib.suppress(OSError):  # the task may have closed the stream
            os.write(2, raised.traceback.encode(errors="backslashreplace"))
        reply = pickle.dumps(raised)
    _flush()
    connection.send_bytes(reply)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
