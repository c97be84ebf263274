"""Counting a call's instructions with callgrind, which runs it in a new interpreter."""

import itertools
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from shapelog.bench.replay.impls import Impl
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.worker import environment
from shapelog.bench.replay.worker.registry import implement
from shapelog.core.signature import Signature
from shapelog.process.workers.client import load_package_source
from shapelog.process.workers.imports import import_all
from shapelog.rebuild.call import rebuild

_WARM_UP = 10  # calls that torch makes before it counts
_contexts = ExitStack()  # left open until the counted process ends


def count(
    signature: Signature, impls: Sequence[Impl], index: int, settings: Settings, seconds: float
) -> dict[str, float]:
    """Each function's own instructions in one call, which takes `seconds` without callgrind."""
    from torch.utils.benchmark import Timer

    calls = min(max(int(0.005 / seconds), 1), 100)
    folders = [entry for entry in sys.path if entry]
    task = pickle.dumps((signature, impls, index, settings, calls, folders))
    setup = f"{load_package_source()}from {__name__} import prepare\nruns = prepare({task!r})"
    # torch starts whichever `python` comes first.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    timer = Timer("next(runs)()", setup, num_threads=settings.threads)
    # torch tries the setup in this process first, and so opens the contexts here too.
    with _contexts, environment.variables_set({"PATH": path}):
        counted = timer.collect_callgrind(
            calls, repeats=None, collect_baseline=False, retain_out_file=False
        )
    totals: Counter[str] = Counter()
    for instructions, function in counted.as_standardized().stats().denoise():
        totals[function] += instructions
    return {function: total / calls for function, total in totals.most_common()}


def prepare(task: bytes) -> Iterator[Callable[[], Any]]:
    signature, impls, index, settings, calls, folders = pickle.loads(task)
    import_all(folders, settings.imports)
    environment.apply(settings)
    made = [rebuild(signature, "cpu", settings.seed)]
    if made[0].written():  # restoring would be counted, so each call gets inputs of its own
        made += [rebuild(signature, "cpu", settings.seed) for _ in range(calls + _WARM_UP)]
    implementation = implement(impls[index], impls)
    kernels = [implementation.bind(call, "cpu") for call in made]
    _contexts.enter_context(kernels[0].context())
    return itertools.cycle([kernel.run for kernel in kernels])
