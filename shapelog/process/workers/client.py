"""The near side: starting a server, and calling functions in its workers."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Self

from shapelog._util import spelling
from shapelog.process.workers.failures import Ending, Progress, Raised, WorkerFailure
from shapelog.process.workers.scratch import scratch_folder
from shapelog.process.workers.serve import STACK_SIGNAL

_PACKAGE = str(Path(__file__).parents[2] / "__init__.py")
_SERVE = "from shapelog.process.workers.serve import serve; serve({}, {!a}, {})"
_LONGEST_WAIT = 2e6  # seconds; `poll` takes no more
_OUTPUT_KEPT = 16_000  # bytes, from the end
_STACK_SECONDS = 2  # for a hung worker to write its stack


def load_package_source() -> str:
    """Code that loads this very package by its path.

    So another interpreter needs only torch, and sees nothing else that is installed beside us.
    """
    return f"""
import importlib.util, sys
if "shapelog" not in sys.modules:
    spec = importlib.util.spec_from_file_location("shapelog", {_PACKAGE!a})
    sys.modules["shapelog"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["shapelog"])
"""


def _tail(file: IO[bytes], start: int = 0) -> str:
    file.seek(max(start, file.seek(0, os.SEEK_END) - _OUTPUT_KEPT))
    return file.read().decode(errors="replace")


class Server:
    """A process that runs `setup` once, then forks workers. Functions are `module:name`.

    `setup` must start no threads and must not initialise CUDA, as neither survives a fork.
    """

    def __init__(
        self,
        setup: str,
        *args: Any,
        python: str = sys.executable,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._setup = setup, args
        self._python = python
        self._environment = {**os.environ, **(environment or {})}
        self._lock = threading.RLock()
        self._process: subprocess.Popen | None = None
        self._closed = False
        self.setup_result = self._start()

    def _start(self) -> Any:
        self._folders = contextlib.ExitStack()
        self.scratch = self._folders.enter_context(scratch_folder())
        self._channel, far = socket.socketpair()
        self._control = Connection(os.dup(self._channel.fileno()))
        serve = _SERVE.format(far.fileno(), str(self.scratch), spelling.as_flags)
        output = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            with far:
                self._process = subprocess.Popen(
                    [self._python, "-P", "-c", load_package_source() + serve],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=self._environment,
                    pass_fds=[far.fileno()],
                    start_new_session=True,
                )
            try:
                self._control.send(self._setup)
                reply = self._control.recv()
            except (EOFError, OSError):
                printed = _tail(output)
                last_line = printed.strip().rpartition("\n")[2]
                reason = f"{self._python} ended: {last_line}"
                raise WorkerFailure(Ending.CRASH, reason, output=printed) from None
            if isinstance(reply, Raised):
                raise reply.as_error(_tail(output))
            return reply
        except BaseException:
            self._stop(patience=0)
            raise
        finally:
            output.close()

    def _stop(self, patience: float) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        if self._process is not None:
            try:
                self._process.wait(patience)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
        with self._lock:
            self._channel.close()
            self._control.close()
        self._folders.close()

    def fork(self, fds: list[int], folder: Path | None, environment: Mapping[str, str]) -> tuple:
        """Gives the new worker's pid, and the scratch folder that is its own."""
        with self._lock:
            for last_try in (False, True):
                if self._closed:
                    raise WorkerFailure(Ending.STOPPED, "the workers were stopped")
                try:
                    scratch = Path(tempfile.mkdtemp(dir=self.scratch))
                    options = {"folder": str(folder or scratch), "environment": dict(environment)}
                    self._control.send(("fork", options))
                    socket.send_fds(self._channel, [b"."], fds)
                    return self._control.recv(), scratch
                except (EOFError, OSError):
                    if last_try or self._closed:
                        break
                    self._stop(patience=0)  # someone killed it
                    self._start()
        raise WorkerFailure(Ending.CRASH, "no worker could be started")

    def reap(self, pid: int) -> tuple[int, int | None]:
        with self._lock:
            try:
                self._control.send(("reap", pid))
                return self._control.recv()
            except (EOFError, OSError):
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                return -signal.SIGKILL, None

    def close(self) -> None:
        """Kills every worker. Safe while other threads wait for them."""
        if not self._closed:
            self._closed = True
            self._stop(patience=10)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()


class Worker:
    """One process, which keeps its state between calls, and starts afresh after a failure.

    It works in a scratch folder unless given `folder`, and its output is captured unless it is
    `attached` to our own streams.
    """

    def __init__(
        self,
        server: Server,
        *,
        folder: Path | None = None,
        environment: Mapping[str, str] | None = None,
        attached: bool = False,
    ) -> None:
        self._server = server
        self._options = folder, environment or {}
        self._attached = attached
        self.pid: int | None = None
        self.output = ""  # the end of what it printed, once it has stopped
        self.peak_bytes: int | None = None  # likewise
        self._task_start = 0  # where the latest task's output starts in the log
        self._task_output = self._stack = ""

    def _start(self) -> None:
        near, far = socket.socketpair()
        self._tasks = Connection(near.detach())
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._stack_file = tempfile.TemporaryFile()  # noqa: SIM115
        with far, Path(os.devnull).open("rb") as nothing:
            captured = [nothing.fileno(), self._log.fileno(), self._log.fileno()]
            streams = [0, 1, 2] if self._attached else captured
            fds = [far.fileno(), self._stack_file.fileno(), *streams]
            self.pid, self._scratch = self._server.fork(fds, *self._options)

    def call(
        self,
        function: str,
        *args: Any,
        timeout: float | None = None,
        on_progress: Callable[[Any], float] | None = None,
    ) -> Any:
        """`timeout` bounds each silence. `on_progress` hears the task's reports, and renews it."""
        if self.pid is None:
            self._start()
        self._task_start = os.fstat(self._log.fileno()).st_size
        with contextlib.suppress(OSError):  # `_reply` says how it died
            self._tasks.send((function, args))
        while isinstance(reply := self._reply(timeout), Progress):
            if reply.value is not None and on_progress is not None:
                timeout = on_progress(reply.value)
                self._task_start = os.fstat(self._log.fileno()).st_size
            with contextlib.suppress(OSError):
                self._tasks.send_bytes(b"")
        return reply

    def _reply(self, timeout: float | None) -> Any:
        try:
            if not self._tasks.poll(timeout and min(timeout, _LONGEST_WAIT)):
                self._stop_with_stack()
                reason = f"no result after {timeout:g} s; see {spelling.setting('timeout')}"
                raise self._failure(Ending.TIMEOUT, reason)
            reply = self._tasks.recv()
        except (EOFError, OSError):
            code = self.stop()
            if code < 0:
                name = {int(known): known.name for known in signal.Signals}.get(
                    -code, f"signal {-code}"
                )
                raise self._failure(Ending.CRASH, f"killed by {name}") from None
            raise self._failure(Ending.EXIT, f"the process exited with status {code}") from None
        if isinstance(reply, Raised):
            self.stop()  # an error on a GPU can spoil every later call
            raise reply.as_error(self._task_output)
        return reply

    def _stop_with_stack(self) -> None:
        if self.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, STACK_SIGNAL)
            self._tasks.poll(_STACK_SECONDS)  # which returns as the worker dies
        self.stop()

    def _failure(self, ending: Ending, reason: str) -> WorkerFailure:
        return WorkerFailure(ending, reason, self._stack, self._task_output)

    def stop(self) -> int:
        if self.pid is None:
            return 0
        pid, self.pid = self.pid, None
        code, self.peak_bytes = self._server.reap(pid)
        self.output = _tail(self._log)
        self._task_output = _tail(self._log, self._task_start)
        # After the stack, Python lists every extension module that is loaded.
        self._stack = _tail(self._stack_file).partition("\nExtension modules:")[0]
        self._stack_file.close()
        self._tasks.close()
        self._log.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        return code

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.stop()
