"""Logs of calls on a GPU, written without running anything."""

from pathlib import Path

from shapelog.core.cards import CARDS
from shapelog.core.run import Entry, Run
from shapelog.core.signature import Signature, TensorSpec
from shapelog.core.signature.values import contiguous_strides
from shapelog.store.status import RunStatus, save_status
from shapelog.store.write import write_log


def tensor(*shape, dtype="bf16", strides=None, device="cuda"):
    return TensorSpec(shape, dtype, strides or contiguous_strides(shape), device)


def call(op, output, **inputs):
    return Signature(
        op if op.count(".") == 2 else f"aten.{op}.default", (*inputs.items(),), (output,)
    )


def mm(m, n, k, dtype="bf16", transposed=False):
    right = tensor(k, n, dtype=dtype, strides=(1, k) if transposed else None)
    return call("mm", tensor(m, n, dtype=dtype), self=tensor(m, k, dtype=dtype), mat2=right)


def relu(*shape, **layout):
    return call("relu", tensor(*shape, **layout), self=tensor(*shape, **layout))


def attention(q_len, kv_len, backend="flash", **options):
    query, key = tensor(8, 32, q_len, 128), tensor(8, 8, kv_len, 128)
    op = f"_scaled_dot_product_{backend}_attention"
    return call(op, query, query=query, key=key, value=key, **options)


def write(folder, counts, model="net", card="h100", peak=None, measured=None, **facts):
    """`counts` and `measured` are by signature. Gives the folder."""
    gpu = CARDS[card].name if card in CARDS else card
    facts = {"mode": "eval", "device": "cuda"} | facts
    run = Run(
        suite="user", model=model, gpu=gpu, execution="simulated", gpu_peak_bytes=peak, **facts
    )
    entries = [
        Entry(signature, "forward", count, measured_us=(measured or {}).get(signature))
        for signature, count in counts.items()
    ]
    Path(folder).mkdir(exist_ok=True)
    write_log(Path(folder, f"{run.file_stem}.parquet"), run, entries)
    named = {"model": model, "mode": run.mode, "suite": "user", "execution": "simulated"}
    save_status(
        Path(folder), run, RunStatus(status="ok", run=run.name, gpu_peak_bytes=peak, **named)
    )
    return folder
