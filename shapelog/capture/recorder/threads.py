"""Carrying a dispatch mode into the threads that a program starts. torch keeps modes per thread."""

import threading
from contextlib import AbstractContextManager
from unittest import mock

from shapelog._torch import internals


def following_threads(mode: internals.Mode) -> AbstractContextManager:
    """Modes stack in a new thread in the order in which these contexts were entered."""
    start = threading.Thread.start

    def start_under_mode(thread: threading.Thread) -> None:
        run = thread.run

        def run_under_mode() -> None:
            vars(thread).pop("run", None)  # or the thread and this function would hold each other
            internals.push_mode(mode)
            try:
                run()
            finally:
                internals.pop_mode()

        thread.run = run_under_mode  # type: ignore[method-assign]
        start(thread)

    return mock.patch.object(threading.Thread, "start", start_under_mode)
