"""Sharing a list of work between several workers."""

import os
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from shapelog.process.workers.client import Server, Worker

Item = TypeVar("Item")
Result = TypeVar("Result")


def default_jobs() -> int:
    """The cores that we may use, up to a number whose workers fit in a usual machine's memory."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min(len(affinity(0)) if affinity else os.cpu_count() or 1, 16)


def share_out(
    server: Server,
    environments: Sequence[Mapping[str, str]],
    task: Callable[[Item, Worker], Result],
    items: Sequence[Item],
) -> Iterator[tuple[Item, Result]]:
    """Results as they finish, from one worker per environment. The server is closed at the end."""
    workers = [Worker(server, environment=environment) for environment in environments]
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(item: Item) -> tuple[Item, Result]:
        worker = idle.get()
        try:
            return item, task(item, worker)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    try:
        for future in as_completed(threads.submit(run, item) for item in items):
            yield future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        server.close()  # ends whatever the threads are waiting for
        threads.shutdown()
        for worker in workers:
            worker.stop()
