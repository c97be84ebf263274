"""A run, and the counts that it yields."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from shapelog.core.ops import count_flops, family_of
from shapelog.core.ops.collective import COLLECTIVE
from shapelog.core.signature import Signature

OPS_MARK = "/ops="
IN_GRAPH = "graph"  # a call that a CUDA graph replays, at no cost to the host
OVERLAPPED = "overlapped"  # a collective that other kernels do not wait for at once
SIMULATED_VARIABLE = "SHAPELOG_SIMULATED"


def is_simulated_process() -> bool:
    """So that a script's own `ShapeLog` is labelled rightly under `shapelog record`."""
    return SIMULATED_VARIABLE in os.environ


class Place(NamedTuple):
    """Where in a program a call comes from. A backward call has the place of its forward call."""

    module: str | None  # the innermost, by its path in the model
    source: str | None  # `FILE:LINE` of the innermost frame outside torch


NOWHERE = Place(None, None)


@dataclass(frozen=True)
class Origin:
    """A `Place`, and how many of an entry's calls it made."""

    module: str | None
    source: str | None
    count: int
    count_per_step: float | None = None  # as in `Entry`

    @property
    def place(self) -> Place:
        return Place(self.module, self.source)


class Compilation(NamedTuple):
    """What `torch.compile` did in a run. On the simulator, its time has no building of kernels."""

    compile_seconds: float
    graph_breaks: int
    recompiles: int


class Holding(NamedTuple):
    """Memory of one kind that one place had made, and that was still held at the peak."""

    kind: str  # weights, gradients, optimizer, activations or other
    module: str | None  # with `*` for each layer's number
    source: str | None
    bytes: int


def folded(module: str) -> str:
    """`layers.3.mlp` gives `layers.*.mlp`."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", module)


@dataclass(frozen=True)
class Entry:
    """One signature in one phase, under one setting of TF32."""

    signature: Signature
    phase: str | None
    count: int
    module: str | None = None
    caveats: tuple[str, ...] = ()  # beyond those of its run
    user_costs: str | None = None  # what a `cost_rule` gave, in the process that has the rule
    measured_us: float | None = None  # from an imported trace: the mean GPU time of one call
    kernels: tuple[str, ...] = ()  # and the kernels that it launched
    tf32: bool | None = None  # whether an fp32 call was allowed TF32; None if unknown or moot
    count_per_step: float | None = None  # where that is not `count` over the run's steps
    launch: str | None = None  # IN_GRAPH or OVERLAPPED, if either holds
    origins: tuple[Origin, ...] = ()  # their counts add up to `count`, if there are any

    @property
    def is_region(self) -> bool:
        """Whether it stands for a small graph of the other calls, as a fused pattern does."""
        return self.signature.region is not None


@dataclass(frozen=True, kw_only=True)
class Run:
    """What ran, where and how. The fields up to `ops` name it."""

    suite: str
    model: str
    mode: str | None = None
    device: str
    gpu: str | None = None
    dtype: str | None = None
    batch_size: int | None = None
    seq_len: int | None = None
    tp: int | None = None  # the tensor-parallel size, if one was asked for
    variant: str | None = None  # such as `compiled`, if one was asked for
    suffix: str | None = None  # where another source's run holds the plain name
    ops: str | None = None
    execution: str
    source: str | None = None  # a digest of the script or file that it came from, with arguments
    # Of an imported file's content. Two are of the same calls if one starts with the other.
    fingerprints: tuple[str, ...] = ()
    precision: str | None = None
    steps: int | None = None  # how many whole steps the counts hold; unknown is taken as one
    gpu_peak_bytes: int | None = None  # the most that torch's allocator had handed out
    gpu_reserved_bytes: int | None = None  # the most that it had taken from the driver
    memory: tuple[Holding, ...] = ()  # what held `gpu_peak_bytes`, as far as that is known
    compilation: Compilation | None = None  # None unless Inductor's kernels ran
    logged_share: float | None = None  # of a trace's GPU time, how much its rows hold
    caveats: tuple[str, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def name(self) -> str:
        sizes = {"b": self.batch_size, "s": self.seq_len, "tp": self.tp}
        parts = [self.suite, self.model, self.mode, self.device, self.gpu, self.dtype]
        parts += [f"{letters}{size}" for letters, size in sizes.items() if size]
        name = "/".join(part for part in (*parts, self.variant, self.suffix) if part)
        return name + OPS_MARK + self.ops if self.ops else name

    @property
    def file_stem(self) -> str:
        """Readable, safe on any file system, and distinct for distinct names."""
        readable = "-".join(filter(None, (self.model[-60:], self.mode)))
        safe = re.sub(r"[^A-Za-z0-9_-]+", "_", readable).lstrip("_-") or "run"
        return f"{safe}-{_name_digest(self.name)}"


def is_own_file(path: Path, run_name: str) -> bool:
    """Whether this is the file that a logs folder gives to a run of this name."""
    return path.stem.endswith(f"-{_name_digest(run_name)}")


def _name_digest(run_name: str) -> str:
    return hashlib.sha256(run_name.encode(errors="replace")).hexdigest()[:10]


_PRECISIONS = {"bf16": "bf16", "f16": "fp16", "f32": "fp32", "f64": "fp64", "f8e4m3fn": "fp8"}


def judge_precision(entries: Iterable[Entry]) -> str | None:
    """The precision that did most of the work, or None if nothing was floating-point.

    Work is FLOPs where any are known, and elements otherwise. It is `amp` when the bf16 products
    are fed by fp32 tensors cast on the way in, as autocast does with weights.
    """
    flops: Counter[str] = Counter()
    elements: Counter[str] = Counter()
    products: set[int] = set()
    narrowed: set[int] = set()
    calls, _ = calls_and_regions(entries)
    for entry in calls:
        signature = entry.signature
        floats = [t for t in signature.input_tensors if t.dtype in _PRECISIONS]
        if not floats or family_of(signature.op) == "view" or entry.phase == "optimizer":
            continue
        elements[floats[0].dtype] += entry.count * floats[0].numel
        if work := count_flops(signature):
            flops[floats[0].dtype] += entry.count * work
            if floats[0].dtype == "bf16" and entry.phase != "backward" and len(floats) > 1:
                products.add(floats[-1 if family_of(signature.op) == "gemm" else 1].numel)
        elif signature.op == "aten._to_copy.default" and entry.phase != "backward":
            casts = signature.output_tensors if floats[0].dtype == "f32" else ()
            narrowed.update(t.numel for t in casts if t.dtype == "bf16")
    if not elements:
        return None
    dtype = (flops or elements).most_common(1)[0][0]
    autocast = dtype == "bf16" and 2 * len(products & narrowed) > len(products)
    return "amp" if autocast else _PRECISIONS[dtype]


def calls_and_regions(entries: Iterable[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Regions are made of the other calls, so no sum may have both."""
    calls: list[Entry] = []
    regions: list[Entry] = []
    for entry in entries:
        (regions if entry.is_region else calls).append(entry)
    return calls, regions


def counted(entry: Entry, place: Place, count: int, per_step: float | None = None) -> Entry:
    """The entry of the calls that one place made."""
    origins = (Origin(*place, count, per_step),)
    return replace(
        entry, count=count, module=place.module, count_per_step=per_step, origins=origins
    )


def joined_origins(entries: Iterable[Entry]) -> list[Entry]:
    """Makes one entry of those that differ only in their origins."""
    alike: dict[tuple, list[Entry]] = {}
    for entry in entries:
        group = entry.signature.op in COLLECTIVE.members and entry.user_costs
        alike.setdefault(
            (entry.signature, entry.phase, entry.tf32, entry.launch, group), []
        ).append(entry)
    joined = []
    for first, *others in alike.values():
        parts = first, *others
        per_step = [part.count_per_step for part in parts if part.count_per_step is not None]
        joined.append(
            replace(
                first,
                count=sum(part.count for part in parts),
                count_per_step=sum(per_step) if per_step else None,
                caveats=tuple(sorted({caveat for part in parts for caveat in part.caveats})),
                origins=tuple(origin for part in parts for origin in part.origins),
            )
        )
    return joined


def without_meta(entries: list[Entry]) -> list[Entry]:
    """Calls on `meta` tensors are no work, unless a program made no others."""
    return [entry for entry in entries if not entry.signature.is_meta] or entries


def source_digest(*facts: object) -> str:
    """For `Run.source`. Paths and arguments can be private, so a log holds only their digest."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def main_device(entries: Iterable[Entry]) -> str:
    """`cuda` if any call used it, else `cpu`."""
    return "cuda" if any(entry.signature.device == "cuda" for entry in entries) else "cpu"
