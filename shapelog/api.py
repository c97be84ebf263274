"""Stored logs as Python objects: counters of signatures, or a DataFrame."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from shapelog.core.signature import Signature
from shapelog.core.signature.logs import Logs
from shapelog.interop.source import is_pickle_file
from shapelog.query.select import Selection, select
from shapelog.store.places import locate

if TYPE_CHECKING:
    import pandas as pd


def open_logs(path: str | Path | None = None) -> dict[str, Counter[Signature]]:
    """Reads logs as counts of calls, summed over phases and runs.

    Args:
        path: A log file or folder, a pickle of the original ShapeLog, or `"reference"`. Without
            it, `logs/local` is read if it holds logs, and otherwise the reference logs.

    Returns:
        For each overload, such as `"aten.mm.default"`, the calls of each of its signatures.
        `construct_input` turns a signature into tensors. Regions, such as
        `"fused.rms_norm"`, can be looked up by name, but iterating leaves them out.

    Raises:
        ShapeLogError: If the path holds no logs, or a file cannot be read.
    """
    source = locate(path)
    if is_pickle_file(source):
        from shapelog.interop.importing import read_foreign  # imports torch

        _, entries = read_foreign(source)
        calls = [(entry.signature, entry.count) for entry in entries]
    else:
        selected = select(source, Selection(ops="all,fused,region"))
        calls = [(stats.signature, stats.count) for stats in selected.call_stats()]
    logs = Logs()
    for signature, count in calls:
        logs.add(signature, count)
    return logs


def load(path: str | Path | None = None, op: str | None = None) -> "pd.DataFrame":
    """Reads logs as a DataFrame, without importing torch.

    Args:
        path: A log file or folder, or `"reference"`. Without it, `logs/local` is read if it holds
            logs, and otherwise the reference logs.
        op: Keep only these ops, families or ids, such as `"aten.mm"` or `"gemm,sdpa"`, and add
            those of their named sizes that a log has no column for, such as `kernel`.

    Returns:
        One row for each signature, phase and run, with the columns of the current log format.
        Lists are tuples, so that `groupby` takes them.

    Raises:
        ShapeLogError: If the path holds no logs, a file cannot be read, or `op` names no op.
    """
    import pandas as pd

    selected = select(locate(path), Selection(ops=op or "all"), without=())
    rows = selected.rows
    lists = [column.name for column in rows.schema if pa.types.is_list(column.type)]
    nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    frame = rows.drop_columns(lists).to_pandas(types_mapper=nullable.get)
    for name in lists:
        # A batch at a time: many lists alive at once would set off Python's garbage collector.
        batches = (batch[name].to_pylist() for batch in rows.to_batches(100))
        frame[name] = pd.Series([_tuples(x) for batch in batches for x in batch], dtype=object)
    frame = frame[rows.column_names].astype({"count": "int64"})
    if op is None:
        return frame
    sizes = pd.DataFrame(selected.sizes(), dtype=object)
    sizes = sizes.drop(columns=rows.column_names, errors="ignore")
    return pd.concat([frame, sizes.infer_objects().convert_dtypes()], axis=1)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
