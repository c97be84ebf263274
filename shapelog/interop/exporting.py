"""Writing signatures for another tool.

A format's module has `convert(stats)`, which gives one item or raises `NotExpressible`, and
`write(path, items)`, which takes pairs of a `CallStats` and its item. They can be gone through only
once, and are made as they are needed, since a large log's would not fit in memory together.

A format that fills a folder has `files(number, stats, item)` in place of `write`, which gives each
file's contents by its path. The folder also gets a manifest. One that can express every call may
have only `write_all(path, calls)`, which takes the whole `CallTable`.
"""

import importlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from shapelog._util.atomic import atomic
from shapelog._util.errors import ShapeLogError
from shapelog.core.ops.brief import brief
from shapelog.interop import EXPORTERS
from shapelog.query.calls import CallStats
from shapelog.store.outputs import prepare_output


def export(
    calls: Sequence[CallStats],
    format_name: str,
    path: Path,
    inputs: Sequence[Path] = (),
    step_us: Callable[[], float] = lambda: 0.0,
) -> Counter[str]:
    """Gives how many signatures were left out, by reason. `path` may not be one of `inputs`.

    `step_us` gives the time of one step of all the runs that the calls come from.
    """
    module = importlib.import_module(f"shapelog.interop.{EXPORTERS[format_name]}")
    is_folder = hasattr(module, "files") and (path.suffix != ".py" or format_name != "kernelbench")
    if not is_folder:
        prepare_output(path, inputs)
    left_out: Counter[str] = Counter()
    if hasattr(module, "write_all") and calls:
        with atomic(path) as draft:
            module.write_all(draft, calls)
        return left_out

    def converted() -> Iterator[tuple[CallStats, object]]:
        for stats in calls:
            try:
                yield stats, module.convert(stats)
            except ShapeLogError as refusal:
                left_out[str(refusal)] += 1

    items = converted()
    if (first := next(items, None)) is None:
        reason = next(iter(left_out), "the selection is empty")
        raise ShapeLogError(f"nothing to export: {reason}; choose other ops or another --format")
    all_items = itertools.chain([first], items)
    if is_folder:
        manifest, whole_us = [], step_us()
        for number, (stats, item) in enumerate(all_items, 1):
            files = module.files(number, stats, item)
            for name, contents in files.items():
                _write(path / name, contents, inputs)
            manifest.append({"file": next(iter(files)), **_facts(stats, whole_us)})
        _write(path / "manifest.json", json.dumps(manifest, indent=2) + "\n", inputs)
    elif hasattr(module, "files"):
        _write(path, str(first[1]), inputs)
        if others := len(calls) - left_out.total() - 1:
            left_out["a file holds one call; for more, name a folder with --out"] = others
    else:
        with atomic(path) as draft:
            module.write(draft, all_items)
    return left_out


def _facts(stats: CallStats, step_us: float) -> dict[str, Any]:
    known = {key: stats.facts()[key] for key in ("id", "op", "count", "models", "simulated")}
    share = stats.step_us / step_us if step_us else None
    estimates = {"estimated_us": stats.estimated_us, "card": stats.card, "share_of_step": share}
    return known | {"shape": brief(stats.signature)} | estimates


def _write(path: Path, contents: str | bytes, inputs: Sequence[Path]) -> None:
    prepare_output(path, inputs)
    with atomic(path) as draft:
        draft.write_bytes(contents.encode() if isinstance(contents, str) else contents)
