"""Isolated worker processes, for anything that may hang, exit or crash.

A `Server` pays for the imports once, and forks each `Worker` from that clean state.
"""

from shapelog.process.workers.client import Server, Worker
from shapelog.process.workers.failures import Ending, WorkerFailure

__all__ = ["Ending", "Server", "Worker", "WorkerFailure"]
