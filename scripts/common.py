"""What the checks and benchmarks share."""

import json
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from shapelog.core.signature import Signature
from shapelog.query.select import Selection, select

SHAPELOG = [sys.executable, "-m", "shapelog"]


def shapelog(*arguments: object) -> list[dict[str, Any]]:
    """A command's JSON rows."""
    done = subprocess.run(
        [*SHAPELOG, *map(str, arguments), "--json"], capture_output=True, text=True
    )
    if not done.stdout:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def calls_by_model(
    logs: Path, key: Callable[[Signature], Hashable] = lambda signature: signature, **filters: str
) -> dict[str, Counter]:
    found: dict[str, Counter] = defaultdict(Counter)
    for tally in select(logs, Selection(**filters)).call_stats():
        for model, count in tally.calls_by_model.items():
            found[model][key(tally.signature)] += count
    return found


def print_differences(sides: dict[str, Counter], most: int = 6) -> None:
    """The calls that each of two sides has beyond the other's."""
    for (name, own), other in zip(sides.items(), reversed(sides.values()), strict=True):
        for call, count in (own - other).most_common(most):
            print(f"    only {name}, {count} × {call!r}"[:240])
