"""Passing Ctrl-C and SIGTERM on to a script, while this process lives on to store its calls."""

import contextlib
import os
import signal
import threading
from typing import Any, Self

from shapelog.process.workers import Worker

_GRACE_SECONDS = 5  # for a script's own handler of SIGTERM


class SignalRelay:
    """The script gets the first signal itself, and a second one kills it."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._killer = threading.Timer(_GRACE_SECONDS, self._send, [signal.SIGKILL])
        self._handlers: dict[int, Any] = {}
        self.received: signal.Signals | None = None

    def _send(self, number: int) -> None:
        if (pid := self._worker.pid) is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, number)

    def _relay(self, number: int, _: Any) -> None:
        if self.received is not None:
            self._send(signal.SIGKILL)
            return
        self.received = signal.Signals(number)
        self._send(number)
        if number != signal.SIGINT:  # nobody is there to press a key again
            self._killer.start()

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():  # which alone has signals
            return self
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under `nohup`
                self._handlers[number] = signal.signal(number, self._relay)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._killer.cancel()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
