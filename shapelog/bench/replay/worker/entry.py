"""The functions through which a `RemoteBench` reaches the `LocalBench` in its worker."""

from collections.abc import Sequence
from typing import Any

from shapelog.bench.replay.bench import Started
from shapelog.bench.replay.impls import Impl
from shapelog.bench.replay.outcomes import Refused
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.worker.bench import LocalBench
from shapelog.rebuild.inputs import rules_for

_bench: LocalBench

# This compiles the rules' op patterns before the server forks, and not again in each new worker.
rules_for("aten.mm.default")


def start(impls: Sequence[Impl], settings: Settings, python: str | None) -> Started:
    global _bench
    _bench = LocalBench(impls, settings)
    return _bench.start(python)


def call(method: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    try:
        return getattr(_bench, method)(*args, **kwargs)
    except Refused as refusal:
        return refusal  # raising it would end the worker
