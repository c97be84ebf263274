"""How a benchmark picks its measurements, takes them, and holds them against their targets."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

# A process starts with its parent's peak of memory as its own, so a small one stands between.
_METER = """
import json, resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([usage.ru_utime + usage.ru_stime, usage.ru_maxrss]))
sys.exit(status)
"""
_BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Usage(NamedTuple):
    seconds: float  # of CPU time
    gib: float  # at the peak


class Figure(NamedTuple):
    what: str
    value: float
    most: float | None = None  # its target, if it has one

    @property
    def is_missed(self) -> bool:
        return self.most is not None and not self.value <= self.most

    def __str__(self) -> str:
        text = f"{self.what}: {self.value:,.2f}"
        if self.most is None:
            return text
        return f"{text} (at most {self.most:g}: {'MISSED' if self.is_missed else 'met'})"


def usage_of(*command: object) -> Usage:
    words = [sys.executable, "-c", _METER, *map(str, command)]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words[3:])} failed:\n{done.stderr}")
    seconds, peak = json.loads(done.stdout)
    return Usage(seconds, peak * _BYTES_PER_RSS_UNIT / 2**30)


def parse_names(parser: argparse.ArgumentParser, known: Iterable[str]) -> argparse.Namespace:
    """Its `names` are the measurements to take, which by default are all."""
    known = list(known)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known), default=known)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"there is no measurement {unknown[0]!r}; choose from {', '.join(known)}")
    return arguments


def measure(measurements: Mapping[str, Callable[[], Iterable[Figure]]], names: list[str]) -> int:
    """Prints each figure, and gives the exit status, which is 1 if any missed its target."""
    missed = False
    for name in names:
        for figure in measurements[name]():
            print(figure, flush=True)
            missed |= figure.is_missed
    return int(missed)
