"""Public measurements of real GPUs as rows of a log, split into a fitted and a held-out part.

The folder holds `tables/`, `timm/` and `traces/`, whose sources docs/validation.md names.
"""

import hashlib
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from scripts.common import SHAPELOG
from scripts.fit import kernelbench_steps, timm_steps
from scripts.fit.kernelbench_steps import Problem
from shapelog.core.cards import CARDS, Card
from shapelog.core.run import Entry, Run
from shapelog.core.signature import Signature, TensorSpec
from shapelog.core.signature.values import contiguous_strides
from shapelog.costmodel.hardware import Constants, flops_per_us
from shapelog.costmodel.times import Workload
from shapelog.store.derive import parse_call
from shapelog.store.read import read_rows
from shapelog.store.schema import to_table

TABLE_CARDS = ("a100", "h100", "h200", "b200", "l40s")
GEFORCE_CARDS = ("rtx4090", "rtx5090")
# It is in no fit, so it shows how well a datasheet alone does.
RTX_3090 = Card(
    "NVIDIA GeForce RTX 3090",
    sm=86,
    processors=82,
    gib=24,
    gb_per_second=936,
    l2_mib=6,
    tflops={"f32": 35.6, "tf32": 35.6, "bf16": 71},
)


@dataclass
class Measured:
    """Some measured times, each the sum of one or more rows of a log."""

    card: Card
    rows: pa.Table
    owners: np.ndarray  # for each row, the place in `us` of the time that it is a part of
    us: np.ndarray
    names: list[str] | None = None

    @cached_property
    def workload(self) -> Workload:
        return Workload(self.rows, partial(parse_call, Path()))

    @cached_property
    def counts(self) -> np.ndarray:
        return self.rows["count"].to_numpy()

    def estimate_us(self, constants: Constants | None = None) -> np.ndarray:
        return self._summed(self.workload.time_us(self.card, constants))

    def roofline_us(self) -> np.ndarray:
        """The slower of the executed FLOPs and the least bytes, at the datasheet's rates."""
        flops = self.rows["flops"].fill_null(0).to_numpy().astype(float)
        times = np.zeros(len(flops))
        for taken, work in self.workload.parts.values():
            executed = flops[taken]
            if hasattr(work, "mean_keys"):
                executed = executed * work.mean_keys / self.rows["kv_len"].to_numpy()[taken]
            if hasattr(work, "ranks"):
                times[taken] = work.bytes / self.card.link_gb_per_second / 1e3
                continue
            compute = executed / flops_per_us(self.card, work.dtype)
            times[taken] = np.maximum(compute, work.bytes / self.card.bytes_per_second * 1e6)
        return self._summed(times)

    def _summed(self, times: np.ndarray) -> np.ndarray:
        return np.bincount(self.owners, times * self.counts, len(self.us))


def sample(table: pd.DataFrame, keys: list[str], held_out: bool, most: int) -> pd.DataFrame:
    """A third of the values of `keys` are held out, on every card alike."""
    shapes = table[keys].drop_duplicates()
    digests = [hashlib.sha256(str(row).encode()).digest() for row in shapes.to_numpy().tolist()]
    is_held_out = np.array([int.from_bytes(digest) % 3 == 0 for digest in digests])
    part = table.merge(shapes[is_held_out == held_out])
    return part.sample(min(most, len(part)), random_state=0)


def tensor(*shape: int, dtype: str = "bf16", strides: tuple[int, ...] | None = None) -> TensorSpec:
    return TensorSpec(shape, dtype, strides or contiguous_strides(shape), "cuda")


def measured_calls(card: Card, signatures: list[Signature], us: pd.Series) -> Measured:
    """Each time is that of equally many of the calls, in their order."""
    run = Run(suite="tables", model="tables", device="cuda", execution="imported")
    rows = to_table(run, [Entry(signature, "forward", 1) for signature in signatures])
    owners = np.repeat(np.arange(len(us)), len(signatures) // max(len(us), 1))
    return Measured(card, rows, owners, us.to_numpy())


def gemms(folder: Path, card: str, dtype: str, held_out: bool, most: int) -> Measured:
    """Whole shapes of the weight are held out."""
    wanted = [("card", "=", card), ("dtype", "=", dtype)]
    table = pd.read_parquet(folder / "tables/gemm.parquet", filters=wanted)
    table = sample(table, ["n", "k"], held_out, most)
    op, operands = "aten.mm.default", "bf16"
    if dtype == "fp8":
        op, operands = "aten._scaled_mm.default", "f8e4m3fn"
    signatures = []
    for m, n, k in table[["m", "n", "k"]].to_numpy().tolist():
        left, right = tensor(m, k, dtype=operands), tensor(k, n, dtype=operands, strides=(1, k))
        signatures.append(Signature(op, (("self", left), ("mat2", right)), (tensor(m, n),)))
    return measured_calls(CARDS[card], signatures, table["us"])


def attention(folder: Path, card: str, kinds: list[str], held_out: bool, most: int) -> Measured:
    """Whole configurations of the heads are held out."""
    wanted = [("card", "=", card), ("kind", "in", kinds)]
    table = pd.read_parquet(folder / "tables/attention.parquet", filters=wanted)
    table = sample(table, ["heads", "kv_heads", "head_dim"], held_out, most)
    signatures = []
    for row in table.itertuples():
        query = tensor(row.batch, row.heads, row.q_len, row.head_dim)
        key = tensor(row.batch, row.kv_heads, row.kv_len, row.head_dim)
        inputs = {"query": query, "key": key, "value": key, "window_size": row.window}
        inputs["custom_mask_type"] = 2 * (row.kind != "encoder")  # causal, from the bottom right
        op = "aten._scaled_dot_product_fused_attention_overrideable.default"  # none of torch's
        signatures.append(Signature(op, tuple(inputs.items()), (query,)))
    return measured_calls(CARDS[card], signatures, table["us"])


def log_timm_steps(folder: Path, cache: Path, *modes: str) -> None:
    """In another process, since the simulated GPU must be loaded before torch."""
    steps = [step for step in timm_steps.published_steps(folder) if step.mode in modes]
    if any(timm_steps.is_pending(step, cache) for step in steps):
        print(f"logging timm's models into {cache}, which takes some minutes", file=sys.stderr)
        subprocess.run(
            [sys.executable, "-m", timm_steps.__name__, folder, cache, *modes], check=True
        )


def timm(folder: Path, cache: Path, card: str, mode: str, held_out: bool | None) -> Measured:
    """`held_out=None` gives both parts."""
    steps = [
        step
        for step in timm_steps.published_steps(folder)
        if (step.card, step.mode) == (card, mode) and held_out in (None, step.held_out)
        if step.log(cache).exists()
    ]
    logs = [read_rows(step.log(cache)) for step in steps]
    owners = np.repeat(np.arange(len(steps)), list(map(len, logs)))
    us, names = np.array([step.us for step in steps]), [step.model for step in steps]
    return Measured(CARDS.get(card, RTX_3090), pa.concat_tables(logs), owners, us, names)


def kernelbench(folder: Path, cache: Path, wanted: Callable[[Problem], bool]) -> Measured | None:
    """None if `kernelbench_steps` has logged none of them."""
    problems = [
        p for p in kernelbench_steps.published(folder) if wanted(p) and p.log(cache).exists()
    ]
    if not problems:
        return None
    logs = [read_rows(problem.log(cache)) for problem in problems]
    owners = np.repeat(np.arange(len(logs)), list(map(len, logs)))
    us, names = np.array([p.us for p in problems]), [problem.path for problem in problems]
    return Measured(CARDS["h100"], pa.concat_tables(logs), owners, us, names)


def traces(folder: Path, cache: Path) -> dict[str, Measured]:
    """By name. Each measured time is that of all the calls of one row."""
    found = {}
    for path in sorted(folder.glob("traces/*.json.gz")):
        name = path.name.removesuffix(".json.gz")
        logs = cache / name
        if not any(logs.glob("*.parquet")):
            subprocess.run([*SHAPELOG, "import", path, "--logs", logs], check=True, stdout=2)
        rows = read_rows(logs)
        us = rows["measured_us"].fill_null(0).to_numpy() * rows["count"].to_numpy()
        found[name] = Measured(CARDS[name.partition("-")[0]], rows, np.arange(len(us)), us)
    return found
