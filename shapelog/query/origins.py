"""Rows by the modules and source lines that made their calls."""

import fnmatch
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util.errors import unknown
from shapelog._util.globs import split_list
from shapelog._util.text import plural
from shapelog.core.run import folded
from shapelog.store.columns import is_in
from shapelog.store.derive import with_column
from shapelog.store.schema import SCHEMA


def origins_of(rows: pa.Table) -> pa.Table:
    """The fields of an `Origin`, and `row`, for each of them.

    A row that has none, as in an older log, has all its calls in the module of its first.
    """
    lists = rows["origins"].combine_chunks()
    listed = pa.Table.from_struct_array(pc.list_flatten(lists))
    listed = listed.append_column("row", pc.list_parent_indices(lists))
    numbered = rows.select(["module", "count", "count_per_step"])
    numbered = numbered.append_column("row", pa.array(np.arange(len(rows))))
    others = numbered.filter(pc.equal(pc.list_value_length(lists).fill_null(0), 0))
    return pa.concat_tables([listed, others], promote_options="permissive")


def in_modules(rows: pa.Table, globs: str) -> tuple[pa.Table, list[str]]:
    """The rows with only the calls that these modules and those inside them made, and notes.

    A glob may leave out the start of a path, so `mlp` matches `Llama.model.layers.0.mlp`.
    """
    origins = origins_of(rows)
    known = origins["module"].unique().drop_null().to_pylist()
    wanted = []
    for glob in split_list(globs) or [globs]:
        pattern = re.compile(rf"(.*\.)?{fnmatch.translate(glob)[:-2]}(\..*)?")
        if not (found := list(filter(pattern.fullmatch, known))) and len(rows):
            paths = sorted({folded(path).partition(".")[2] or path for path in known})
            raise unknown("module", glob, paths, "among the selected calls")
        wanted += found
    notes = []
    if lacking := len(rows.select(["run"]).filter(rows["origins"].is_null())["run"].unique()):
        notes.append(
            f"warning: in {plural(lacking, 'run')}, a row names only the module of its first "
            "forward call; harvest or record again to count by module"
        )
    origins = origins.filter(is_in(origins["module"], wanted)).sort_by("row")
    sums = [("count", "sum"), ("count_per_step", "sum"), ("module", "first"), ("row", "count")]
    totals = origins.group_by("row", use_threads=False).aggregate(sums).sort_by("row")
    rows = rows.take(totals["row"])
    ends = np.concatenate([[0], np.cumsum(totals["row_count"])]).astype(np.int32)
    kept = origins.drop_columns("row").to_struct_array().combine_chunks()
    columns = {
        "count": totals["count_sum"],
        "count_per_step": totals["count_per_step_sum"],
        "module": totals["module_first"],
        "origins": pa.ListArray.from_arrays(ends, kept).cast(SCHEMA.field("origins").type),
    }
    for name, column in columns.items():
        rows = with_column(rows, name, column)
    return rows, notes
