"""Made-up logs and traces, for measuring shapelog at sizes that nothing bundled has."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog.core.signature import Signature, TensorSpec
from shapelog.store.derive import with_column
from shapelog.store.migrate import write_rows
from shapelog.store.places import reference_folder
from shapelog.store.read import read_rows

ROWS_PER_COPY = 61_300


def write_log(path: Path, copies: int, changed: bool = False) -> None:
    """Copies of an even sample of the reference logs, each with models and signatures of its own.

    In a `changed` log, half of the signatures have another layout than in an unchanged one.
    """
    rows = read_rows(reference_folder())
    rows = rows.take(np.linspace(0, rows.num_rows - 1, ROWS_PER_COPY).astype(int))
    calls = list(zip(rows["op"].to_pylist(), rows["args"].to_pylist(), strict=True))
    signatures = {call: Signature.parse(*call) for call in dict.fromkeys(calls)}
    parts = []
    for copy in range(copies):
        cells = {}
        for call, signature in signatures.items():
            is_moved = changed and signature.id < "8"
            shifted = _shifted(signature, copy + copies * is_moved)
            cells[call] = shifted.id, shifted.to_json()
        ids, args = zip(*map(cells.get, calls), strict=True)
        part = with_column(with_column(rows, "id", list(ids)), "args", list(args))
        for name in ("model", "run"):
            part = with_column(part, name, pc.binary_join_element_wise(part[name], str(copy), "-"))
        parts.append(part)
    write_rows(path, pa.concat_tables(parts), {})


def _shifted(signature: Signature, offset: int) -> Signature:
    """A tensor's offset changes the id, but none of the columns that follow from the arguments."""
    inputs = tuple(
        (name, replace(value, offset=offset) if isinstance(value, TensorSpec) else value)
        for name, value in signature.inputs
    )
    return replace(signature, inputs=inputs)


def write_trace(path: Path, size: int) -> None:
    """A profile of linear layers on a GPU, of at least `size` bytes.

    It has no Python frames, which fill much of a real trace and which an import passes over.
    """
    with path.open("w") as file:
        written = file.write('{"traceEvents": [\n')
        layer = 0
        while written < size:
            written += file.write("".join(f"{json.dumps(event)},\n" for event in _layer(layer)))
            layer += 1
        file.write('{"ph": "i", "name": "Record Window End"}]}\n')


def _layer(number: int) -> Iterator[dict]:
    start, link, rows = 1_700_000_000_000 + 100.125 * number, 4 * number + 1, 1 + number % 1000
    x, weight, bias = ([rows, 768], [768, 1]), ([3072, 768], [768, 1]), ([3072], [1])
    transposed = [768, 3072], [1, 768]

    def event(category: str, name: str, delay: int, length: float, args: dict) -> dict:
        place = {"pid": 0, "tid": 7} if category == "kernel" else {"pid": 41523, "tid": 41523}
        times = {"ts": start + delay, "dur": length}
        return {"ph": "X", "cat": category, "name": name, **place, **times, "args": args}

    def op(name: str, place: int, length: float, tensors: list, numbers: int = 0) -> dict:
        args = {
            "External id": link + place,
            "Record function id": 0,
            "Concrete Inputs": [""] * len(tensors) + ["1"] * numbers,
            "Input type": ["c10::BFloat16"] * len(tensors) + ["Scalar"] * numbers,
            "Input Strides": [strides for _, strides in tensors] + [[]] * numbers,
            "Input Dims": [shape for shape, _ in tensors] + [[]] * numbers,
            "Ev Idx": link + place,
        }
        return event("cpu_op", f"aten::{name}", 10 * place, length, args)

    yield op("linear", 0, 80.5, [x, weight, bias])
    yield op("t", 1, 4.25, [weight])
    yield op("addmm", 2, 50.5, [bias, x, transposed], numbers=2)
    links = {"External id": link + 2, "correlation": link}
    yield event("cuda_runtime", "cudaLaunchKernel", 30, 5.5, links | {"cbid": 211})
    launch = {"device": 0, "stream": 7, "grid": [132, 1, 1], "block": [384, 1, 1]}
    yield event("kernel", "nvjet_tst_128x256_64x4_2x1_v_bz_bias_TNT", 40, 12.75, links | launch)
