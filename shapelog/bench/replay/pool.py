"""Where a replay's benches run: in a worker for each interpreter, or in this process."""

import abc
import bdb
import contextlib
import ctypes
import functools
import math
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from shapelog._util.errors import ShapeLogError
from shapelog.bench.replay.impls import Impl
from shapelog.bench.replay.outcomes import Refused, Started
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.standing import Standing, StartAgain, Turn
from shapelog.process.workers import Ending, Server, Worker, WorkerFailure
from shapelog.process.workers.caches import empty_compile_caches
from shapelog.process.workers.failures import Raised
from shapelog.process.workers.gpus import showing_only
from shapelog.process.workers.imports import absolute, import_all, user_folders, user_imports

if TYPE_CHECKING:
    from shapelog.bench.replay.worker.bench import Bench

WORKER_MODULE = "shapelog.bench.replay.worker.entry"
_START_SECONDS = 1800  # for importing the user's modules and building their extensions


class Pool(abc.ABC):
    """A context manager. Implementations go by their position in `impls`."""

    scratch: Path

    def __init__(self, impls: Sequence[Impl], settings: Settings) -> None:
        self.impls, self.settings = impls, settings
        self.started: dict[str | None, Started] = {}  # by interpreter

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="shapelog-"))
            self.scratch = Path(folder)
            self._start(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.close()

    @abc.abstractmethod
    def _start(self, stack: contextlib.ExitStack) -> None: ...

    @abc.abstractmethod
    def using(self, index: int, timeout: float) -> AbstractContextManager["Bench"]:
        """An implementation's bench. A kernel that fails in the block gives `WorkerFailure`."""

    @contextlib.contextmanager
    def turn(
        self,
        standing: Standing,
        index: int,
        timeout: float | None = None,
        judging: Sequence[int] = (),
        is_budgeted: bool = False,
    ) -> Iterator["Bench"]:
        """One step of a trial. A refusal drops the implementation, and the rest of the block."""
        timeout = timeout or standing.patience
        standing.turn = Turn(index, timeout, time.monotonic(), tuple(judging), is_budgeted)
        self.announce(standing)
        try:
            with self.using(index, timeout) as bench:
                yield bench
        except Refused as refusal:
            standing.blame(refusal)
            if judging:
                raise StartAgain from refusal

    def announce(self, standing: Standing) -> None:  # noqa: B027
        """Called before each turn."""

    def hand_over(self, standing: Standing, *task: Any) -> bool:
        """Has a worker make an attempt at a trial, and updates `standing`. False if none can."""
        return False

    def together(self, first: int, second: int) -> bool:
        """Whether they share a bench, and so their very inputs."""
        return self.impls[first].python == self.impls[second].python

    def probe(self, dtype: str, trans_a: bool, trans_b: bool) -> float:
        """FLOP/s. If there is no telling, every call seems to fit, and the time-outs decide."""
        try:
            with self.using(0, self.settings.timeout) as bench:
                return bench.probe(dtype, trans_a, trans_b)
        except Refused:
            return math.inf
        except WorkerFailure as failure:
            if isinstance(failure.kind, Ending):
                return math.inf
            failure.add_note(failure.traceback)
            raise

    def restart(self, index: int) -> None:  # noqa: B027
        """Give an implementation a new process, where that is possible."""

    def renew(self) -> bool:
        """Restart the processes if that makes their comparison fairer. Says whether it did."""
        return False

    def share_cores(self) -> None:  # noqa: B027
        """Pin the processes that are compared to the same cores."""


def open_pool(impls: Sequence[Impl], settings: Settings) -> Pool:
    return (InProcessPool if settings.in_process else WorkerPool)(impls, settings)


class _RemoteBench:
    """Passes each call of a method to the `Bench` in a worker."""

    def __init__(self, worker: Worker, timeout: float) -> None:
        self._call = functools.partial(worker.call, f"{WORKER_MODULE}:call", timeout=timeout)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if isinstance(answer := self._call(method, args), Refused):
                raise answer
            return answer

        return call


class WorkerPool(Pool):
    """A worker for each interpreter. Only where there are several does the trial stay here."""

    def _start(self, stack: contextlib.ExitStack) -> None:
        self._workers: dict[str | None, Worker] = {}
        self._compiles = any(impl.traits.compiles for impl in self.impls)
        for impl in self.impls:
            if impl.python in self._workers:
                continue
            try:
                server = stack.enter_context(self._server(impl.python))
                caches = empty_compile_caches(server) if self._compiles else None
                worker = Worker(server, folder=Path.cwd(), environment=caches)
                self._workers[impl.python] = stack.enter_context(worker)
                self._running_worker(impl.python)
            except (WorkerFailure, OSError) as failure:
                raise self._cannot_start(impl, failure) from failure

    def _cannot_start(self, impl: Impl, failure: Exception) -> ShapeLogError:
        if impl.python:
            needs = "it needs Python 3.11 or newer with torch"
            return ShapeLogError(f"cannot start {impl.name} ({failure}); {needs}")
        names = ", ".join(each.name for each in self.impls if each.python is None)
        error = ShapeLogError(f"cannot start {names} ({failure}); each needs to import cleanly")
        if isinstance(failure, WorkerFailure):
            error.add_note(failure.output + failure.traceback)
        return error

    def _server(self, python: str | None) -> Server:
        environment = {
            "PYTHONUNBUFFERED": "1",  # or a crash would lose what the kernel had printed
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool would start while we time
            # A model's heap is warm. Ours would go back to the system after each call, and the
            # next call would be timed faulting it in again.
            "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
            "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
        }
        if self.settings.device == "cpu":
            # Triton's own interpreter would take the kernels from ours, which also compiles them.
            environment |= showing_only() | {"TRITON_INTERPRET": "0"}
        setup = "shapelog.process.workers.imports:preload", WORKER_MODULE
        return Server(*setup, python=python or sys.executable, environment=environment)

    def _running_worker(self, python: str | None) -> Worker:
        worker = self._workers[python]
        if worker.pid is None:
            imports = user_imports(self.settings.imports, own_path=python is None)
            worker.call(*imports, timeout=_START_SECONDS)
            task = f"{WORKER_MODULE}:start", self.impls, self.settings, python
            self.started[python] = worker.call(*task, timeout=_START_SECONDS)
        return worker

    @contextlib.contextmanager
    def using(self, index: int, timeout: float) -> Iterator["Bench"]:
        yield cast("Bench", _RemoteBench(self._running_worker(self.impls[index].python), timeout))

    def hand_over(self, standing: Standing, *task: Any) -> bool:
        def hear(latest: Standing) -> float:
            vars(standing).update(vars(latest))
            return latest.turn.timeout if latest.turn else latest.patience

        if len(self._workers) > 1:
            return False
        worker, function = self._running_worker(self.impls[0].python), f"{WORKER_MODULE}:attempt"
        hear(worker.call(function, standing, *task, timeout=standing.patience, on_progress=hear))
        return True

    def restart(self, index: int) -> None:
        self._workers[self.impls[index].python].stop()

    def renew(self) -> bool:
        """Where one process's memory happens to lie can be worth several percent, for its life."""
        cheap_to_start = self.settings.device == "cpu" and not self._compiles
        if len(self._workers) == 1 or not cheap_to_start:
            return False
        for worker in self._workers.values():
            worker.stop()
        return True

    def share_cores(self) -> None:
        """Each process would settle on a core of its own, and one core can be the slower."""
        if len(self._workers) == 1 or not hasattr(os, "sched_setaffinity"):
            return
        allowed = sorted(os.sched_getaffinity(0))
        cores = random.sample(allowed, min(self.settings.threads, len(allowed)))
        for pid in filter(None, (worker.pid for worker in self._workers.values())):
            with contextlib.suppress(OSError):
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    os.sched_setaffinity(int(thread.name), cores)


class InProcessPool(Pool):
    """For debuggers and profilers. There are no time-outs, and a crash ends the replay."""

    def _start(self, stack: contextlib.ExitStack) -> None:
        from shapelog.bench.replay.worker import environment
        from shapelog.bench.replay.worker.bench import Bench

        stack.enter_context(environment.preserved(self.settings))
        with _printing_to_stderr():
            import_all(user_folders(), list(map(absolute, self.settings.imports)))
            self._bench = Bench(self.impls, self.settings)
            stack.enter_context(self._bench.lifetime)
            self.started[None] = self._bench.start(None)

    @contextlib.contextmanager
    def using(self, index: int, timeout: float) -> Iterator["Bench"]:
        try:
            with _printing_to_stderr():
                yield self._bench
        except Refused:
            raise
        except bdb.BdbQuit:
            raise KeyboardInterrupt from None
        except (Exception, SystemExit) as error:  # a kernel's, which fails its row with a traceback
            raise Raised.of(error).as_error() from error


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Standard output is for the results, whether a kernel prints from Python or from C."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)
