"""The CPU time and memory of commands on the reference logs, on 613,000 rows and on a 1 GB trace.

    python -m scripts.bench.scale [NAME...] [--inputs FOLDER]

Exits with 1 if a figure misses its target.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from scripts.bench.large_inputs import ROWS_PER_COPY, write_log, write_trace
from scripts.bench.targets import Figure, measure, parse_names, usage_of
from scripts.common import SHAPELOG
from shapelog.interop import EXPORTERS

ROUNDS = 9
COPIES = 10
TRACE_BYTES = 10**9
_ONE_RUN = "--models llama3_8b --mode train --tp 1 --seq-len 4096"


def on_the_bundle(words: str) -> Iterator[Figure]:
    arguments = [*words.split(), "--logs", "reference"]
    listing = [sys.executable, "-X", "importtime", "-m", "shapelog", *arguments]
    imports = subprocess.run(listing, capture_output=True, text=True, check=True).stderr
    modules = [line.rpartition("|")[2].strip() for line in imports.splitlines()]
    yield Figure(f"{words}, imports of torch", modules.count("torch"), most=0)
    baseline = sys.executable, "-c", "import pandas"
    pairs = [(usage_of(*SHAPELOG, *arguments), usage_of(*baseline)) for _ in range(ROUNDS)]
    yield Figure(f"{words}, seconds", statistics.median(ours.seconds for ours, _ in pairs))
    ratio = statistics.median(ours.seconds / theirs.seconds for ours, theirs in pairs)
    yield Figure(f"{words} / import pandas", ratio, most=2.5)


class Inputs:
    """Each is made when it is first needed, unless the folder already has it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def log(self, copies: int, changed: bool = False) -> Path:
        name = f"{copies}-copies{'-changed' if changed else ''}.parquet"
        return self._made(name, functools.partial(write_log, copies=copies, changed=changed))

    def trace(self) -> Path:
        return self._made("trace.json", functools.partial(write_trace, size=TRACE_BYTES))

    def _made(self, name: str, write: Callable[[Path], None]) -> Path:
        path = self.folder / name
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            write(draft := self.folder / "draft")
            draft.rename(path)
        return path


def at_ten_times(what: str, arguments: Callable[[int], list]) -> Iterator[Figure]:
    """`arguments` gives the command's for a log of so many copies."""
    small, large = (usage_of(*SHAPELOG, *arguments(copies)) for copies in (1, COPIES))
    what = f"{what} at {COPIES * ROWS_PER_COPY:,} rows"
    yield Figure(f"{what}, seconds", large.seconds)
    yield Figure(f"{what}, GiB", large.gib, most=1.5)
    yield Figure(f"{what} / at a tenth", large.seconds / small.seconds, most=12)


def show(inputs: Inputs, words: str) -> Iterator[Figure]:
    return at_ten_times(words, lambda copies: [*words.split(), "--logs", inputs.log(copies)])


def diff(inputs: Inputs) -> Iterator[Figure]:
    return at_ten_times("diff", lambda n: ["diff", inputs.log(n), inputs.log(n, changed=True)])


def export(inputs: Inputs, name: str) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        # With this suffix, kernelbench writes one problem, and not half a million files.
        words = "export", "all", "--format", name, "--out", Path(folder, "out.py")
        yield from at_ten_times(f"export as {name}", lambda n: [*words, "--logs", inputs.log(n)])


def trace(inputs: Inputs) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        used = usage_of(*SHAPELOG, "import", inputs.trace(), "--logs", folder)
    yield Figure("import of a 1 GB trace, seconds", used.seconds)
    yield Figure("import of a 1 GB trace, GiB", used.gib, most=1.5)
    parsing = usage_of(
        sys.executable, "-c", f"import json; json.load(open({str(inputs.trace())!r}))"
    )
    yield Figure("import of a 1 GB trace / json.load", used.seconds / parsing.seconds, most=3)


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(Path(scratch))
        measurements = {
            "top5": functools.partial(on_the_bundle, "show all --top 5"),
            "estimate": functools.partial(on_the_bundle, "estimate"),
            "explain": functools.partial(on_the_bundle, f"explain {_ONE_RUN}"),
            "show": functools.partial(show, inputs, "show all --top 5"),
            "show-json": functools.partial(show, inputs, "show all --json"),
            "diff": functools.partial(diff, inputs),
            **{f"export-{name}": functools.partial(export, inputs, name) for name in EXPORTERS},
            "trace": functools.partial(trace, inputs),
        }
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument(
            "--inputs", type=Path, default=scratch, help="keep the large inputs here, to reuse them"
        )
        arguments = parse_names(parser, measurements)
        inputs.folder = arguments.inputs
        return measure(measurements, arguments.names)


if __name__ == "__main__":
    sys.exit(main())
