"""Writing signatures for another tool.

A format's module has `convert(stats)`, which gives one item or raises `NotExpressible`, and
`write(path, items)`, which takes pairs of a `CallStats` and its item. They can be gone through only
once, and are made as they are needed, since a large log's would not fit in memory together.

A format that holds one call in a file has `file_name(number, stats)` in place of `write`, and its
items are those files' texts.
"""

import importlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from shapelog._util.atomic import atomic
from shapelog._util.errors import ShapeLogError
from shapelog.interop import EXPORTERS
from shapelog.query.calls import CallStats
from shapelog.store.outputs import prepare_output


def export(
    calls: Sequence[CallStats], format_name: str, path: Path, inputs: Sequence[Path] = ()
) -> Counter[str]:
    """Gives how many signatures were left out, by reason. `path` may not be one of `inputs`."""
    module = importlib.import_module(f"shapelog.interop.{EXPORTERS[format_name]}")
    is_folder = hasattr(module, "file_name") and path.suffix != ".py"
    if not is_folder:
        prepare_output(path, inputs)
    left_out: Counter[str] = Counter()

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
        for number, (stats, text) in enumerate(all_items, 1):
            _write_text(path / module.file_name(number, stats), str(text), inputs)
    elif hasattr(module, "file_name"):
        _write_text(path, str(first[1]), inputs)
        if others := len(calls) - left_out.total() - 1:
            left_out["a file holds one call; for more, name a folder with --out"] = others
    else:
        with atomic(path) as draft:
            module.write(draft, all_items)
    return left_out


def _write_text(path: Path, text: str, inputs: Sequence[Path]) -> None:
    prepare_output(path, inputs)
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")
