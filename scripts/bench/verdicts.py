"""How often verdicts and `--fail-slower 5` are mistaken on this CPU.

    python -m scripts.bench.verdicts [--comparisons 100] [--all] [--only TEXT]

By default it sets a kernel against itself and against a 20% slow-down, with `replay` and with
`compare`, which takes about five minutes. `--all` adds a 10% slow-down, a second interpreter,
`Timer` medians, and everything again beside a busy core, which takes about an hour.

A planted slow-down spins for a share of the time that each call took. Each comparison has one
signature and a gate of its own, so that none borrows caution from the others.
"""

import argparse
import contextlib
import functools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils.benchmark import Timer

from shapelog import ShapeLog
from shapelog.bench.replay import plan, stats
from shapelog.bench.replay.compare import compare
from shapelog.bench.replay.files import Saved
from shapelog.bench.replay.gates import tripped_comparison_gates, tripped_gates
from shapelog.bench.replay.impls import parse_impl
from shapelog.bench.replay.settings import Settings
from shapelog.bench.replay.totals import by_signature, regressions
from shapelog.process.workers import Server, Worker
from shapelog.process.workers.imports import user_imports
from shapelog.query.calls import CallStats
from shapelog.query.select import Selection, select

FAIL_SLOWER = 5
COMPARE_MIN_EFFECT = 10  # the default of `shapelog compare`
SIGNATURES_PER_PROCESS = 10  # for `compare`, whose every replay starts Python afresh
SAME, SLOWED_10, SLOWED_20 = (f"{__file__}:{name}" for name in ("matmul", "slowed_10", "slowed_20"))
OTHER_PYTHON = f"python:{sys.executable}"


class Outcome(NamedTuple):
    verdict: str | None
    gate: str | None = None  # "passed", "tripped" on a slow-down, or "undecided", which also fails
    speedup: float | None = None


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def slowed(factor: float, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    start = time.perf_counter()
    result = a @ b
    end = start + factor * (time.perf_counter() - start)
    while time.perf_counter() < end:
        pass
    return result


slowed_10, slowed_20 = functools.partial(slowed, 1.1), functools.partial(slowed, 1.2)


def timer_median(function: str, shapes: list[tuple[int, ...]]) -> float:
    names = {"f": globals()[function], "a": torch.randn(shapes[0]), "b": torch.randn(shapes[1])}
    return Timer("f(a, b)", globals=names).blocked_autorange().median


def products(count: int) -> list[CallStats]:
    sizes = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.parquet")
        with ShapeLog(path, specific_ops="mm") as log:
            while len(log.logs.get("aten.mm.default", ())) < count:
                m, k, n = (8 * sizes.randint(12, 48) for _ in range(3))
                torch.ones(m, k) @ torch.ones(k, n)
        return list(select(path, Selection()).call_stats())


def gate_word(tripped: Sequence[str], is_slower: bool) -> str:
    if not tripped:
        return "passed"
    return "tripped" if is_slower else "undecided"


def replays(calls: Sequence[CallStats], *names: str) -> Iterator[Outcome]:
    """They share their workers, to save starting one for each."""
    impls, settings = list(map(parse_impl, names)), Settings(device="cpu", fail_slower=FAIL_SLOWER)
    open_pool, pools = plan.open_pool, []
    with contextlib.ExitStack() as stack:

        def shared_pool(*arguments: Any) -> contextlib.nullcontext:
            if not pools:
                pools.append(stack.enter_context(open_pool(*arguments)))
            return contextlib.nullcontext(pools[0])

        stack.enter_context(mock.patch.object(plan, "open_pool", shared_pool))
        for call in calls:
            replay = plan.Replay([call], impls, settings)
            [results] = replay.results()
            is_slower = bool(regressions(results, FAIL_SLOWER))
            yield Outcome(results[1].verdict, gate_word(tripped_gates(replay, results), is_slower))


class SeparateReplays:
    """The old side of each comparison is replayed once, and each new side right after it."""

    def __init__(self, calls: Sequence[CallStats]) -> None:
        self._calls = calls

    @functools.cached_property
    def _files(self) -> dict[str, list[Saved]]:
        files: dict[str, list[Saved]] = {"old": [], SAME: [], SLOWED_20: []}
        for start in range(0, len(self._calls), SIGNATURES_PER_PROCESS):
            calls = self._calls[start : start + SIGNATURES_PER_PROCESS]
            for side, saved in files.items():
                impl = parse_impl(SAME if side == "old" else side)
                replay = plan.Replay(calls, [impl], Settings(device="cpu"))
                results = [result for batch in replay.results() for result in batch]
                saved += [Saved(rows, replay.environment) for rows in by_signature(results)]
        return files

    def against(self, name: str) -> Iterator[Outcome]:
        for old, new in zip(self._files["old"], self._files[name], strict=True):
            new = replace(new, results=[replace(result, impl=SAME) for result in new.results])
            comparison = compare(old, new, COMPARE_MIN_EFFECT, FAIL_SLOWER)
            [(_, result)] = comparison.pairs
            is_slower = bool(regressions([result], FAIL_SLOWER + 100 * stats.RUN_MARGIN))
            tripped = tripped_comparison_gates(comparison, FAIL_SLOWER, None)
            yield Outcome(result.verdict, gate_word(tripped, is_slower), result.speedup)


def plain_timer(calls: Sequence[CallStats], *functions: str) -> Iterator[Outcome]:
    """Each median is from a new process, and has the same least effect to clear as ours."""
    with Server(
        "shapelog.process.workers.imports:preload",
        "torch.utils.benchmark",
        "shapelog.bench.replay.trial",
    ) as server:
        for call in calls:
            medians = []
            for function in functions:
                with Worker(server) as worker:
                    worker.call(*user_imports([]))
                    shapes = [tensor.shape for tensor in call.signature.input_tensors]
                    medians.append(
                        worker.call("scripts.bench.verdicts:timer_median", function, shapes)
                    )
            yield Outcome(stats.unpaired(medians[:1], medians[1:], Settings().least_effect).verdict)


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    churn = "block = bytearray(64 << 20)\nwhile True: bytes(block)"
    with subprocess.Popen([sys.executable, "-c", churn]) as process:
        try:
            yield
        finally:
            process.kill()


def cases(calls: Sequence[CallStats], every: bool) -> dict[str, Callable[[], Iterator[Outcome]]]:
    separate = SeparateReplays(calls)
    usual = {
        "itself, replay": lambda: replays(calls, SAME, SAME),
        "20% slower, replay": lambda: replays(calls, SAME, SLOWED_20),
        "itself, compare": lambda: separate.against(SAME),
        "20% slower, compare": lambda: separate.against(SLOWED_20),
    }
    more = {
        "10% slower, replay": lambda: replays(calls, SAME, SLOWED_10),
        "itself, across interpreters": lambda: replays(calls, "aten", OTHER_PYTHON),
        "10% slower, across interpreters": lambda: replays(calls, OTHER_PYTHON, SLOWED_10),
        "itself, Timer": lambda: plain_timer(calls, "matmul", "matmul"),
        "10% slower, Timer": lambda: plain_timer(calls, "matmul", "slowed_10"),
    }
    return usual | more if every else usual


def describe(outcomes: Sequence[Outcome]) -> Iterator[str]:
    verdicts, gates = Counter(o.verdict for o in outcomes), Counter(o.gate for o in outcomes)
    yield "verdicts: " + ", ".join(f"{verdicts[word]} {word}" for word in stats.Verdict)
    if None not in gates:
        counts = (f"{gates[word]} {word}" for word in ("passed", "tripped", "undecided"))
        yield f"--fail-slower {FAIL_SLOWER}: " + ", ".join(counts)
    if changes := sorted(1 / o.speedup - 1 for o in outcomes if o.speedup):
        cuts = (f"{p}%: {changes[(len(changes) - 1) * p // 100]:+.1%}" for p in (5, 25, 50, 75, 95))
        yield "percentiles of the change in time: " + ", ".join(cuts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comparisons", type=int, default=100)
    parser.add_argument("--all", action="store_true", help="also run the slower cases")
    parser.add_argument("--only", default="", help="the cases whose name has this in it")
    args = parser.parse_args()
    calls = products(args.comparisons)
    machines: dict[str, Any] = {"quiet": contextlib.nullcontext}
    if args.all:
        machines["other core busy"] = busy_core
    for machine, context in machines.items():
        for name, measure in cases(calls, args.all).items():
            if args.only not in f"{name}, {machine}":
                continue
            start = time.monotonic()
            with context():
                outcomes = list(measure())
            took = f"{time.monotonic() - start:.0f} s, load average {os.getloadavg()[0]:.1f}"
            print(f"{name}, {machine} ({took})", *describe(outcomes), sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
