"""The steps that timm's published benchmarks timed, and logs of them from the simulated GPU.

    python -m scripts.fit.timm_steps GPU_TIMES CACHE MODE...

logs every step that CACHE lacks. The fit and its check run this themselves.
"""

import contextlib
import csv
import hashlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shapelog.collect.target import Target
from shapelog.core.cards import CARDS

# By card and mode: the file, and how many of its models to take.
TABLES = {
    ("rtx4090", "eval"): ("benchmark-infer-amp-nchw-pt291-cu128-4090.csv", 190),
    ("rtx5090", "eval"): ("benchmark-infer-amp-nchw-pt291-cu130-5090.csv", 190),
    ("rtx4090", "compiled"): ("compiled.csv", 60),
    ("rtx5090", "compiled"): ("compiled.csv", 60),
    ("rtx3090", "eval"): ("benchmark-infer-amp-nchw-pt240-cu124-rtx3090.csv", 60),
    ("rtx3090", "train"): ("benchmark-train-amp-nchw-pt112-cu113-rtx3090.csv", 16),
}
_FUSING_METHODS = ("fuse", "reparameterize", "switch_to_deploy")


@dataclass(frozen=True)
class Step:
    card: str
    mode: str
    model: str
    image_size: int
    batch_size: int
    us: float

    @property
    def held_out(self) -> bool:
        """A third of the models, at every size and on every card."""
        return _digest(self.model) % 3 == 0

    def log(self, cache: Path) -> Path:
        """The GeForce cards dispatch the same ops, so they share a log."""
        return cache / f"{self.model}-{self.mode}-{self.image_size}-{self.batch_size}.parquet"

    def excuse(self, cache: Path) -> Path:
        """The file that says why it has no log."""
        return self.log(cache).with_suffix(".txt")


def _digest(model: str) -> int:
    return int(hashlib.sha256(model.encode()).hexdigest(), 16)


def published_steps(folder: Path) -> list[Step]:
    """A sample of each table, drawn by a hash of the models' names."""
    steps = []
    for (card, mode), (name, most) in TABLES.items():
        prefix = "train" if mode == "train" else "infer"
        with (folder / "timm" / name).open(newline="") as file:
            rows = list(csv.DictReader(file))
        models = sorted({row["model"] for row in rows}, key=_digest)[:most]
        for row in (row for row in rows if row["model"] in models):
            if mode == "compiled" and row["card"] == card:
                sizes = int(row["img_size"]), int(row["batch"])
                steps.append(
                    Step(card, mode, row["model"], *sizes, 1e3 * float(row["compiled_ms"]))
                )
            elif mode != "compiled":
                sizes = int(row[f"{prefix}_img_size"]), int(row[f"{prefix}_batch_size"])
                us = 1000 * float(row[f"{prefix}_step_time"])
                steps.append(Step(card, mode, row["model"], *sizes, us))
    return sorted(steps, key=lambda step: _digest(step.model))


def is_pending(step: Step, cache: Path) -> bool:
    return not step.log(cache).exists() and not step.excuse(cache).exists()


def _build(name: str):
    """With no values in its weights, which would take most of the time."""
    import timm
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class SkipInitialisation(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            fills = op._schema.is_mutable and torch.Tag.inplace_view not in op.tags
            if fills and isinstance(args[0], torch.Tensor) and args[0].is_meta:
                return args[0]
            return op(*args, **kwargs or {})

    with torch.device("meta"), SkipInitialisation():
        return timm.create_model(name)


def _record(step: Step, cache: Path) -> None:
    """As timm's `benchmark.py` runs it, but under bf16 autocast, which costs the same as fp16."""
    import torch

    from shapelog.capture.recorder import Recorder
    from shapelog.capture.recorder.provenance import describe_run
    from shapelog.capture.simulator.session import simulation
    from shapelog.store.migrate import write_rows
    from shapelog.store.schema import to_table

    network = _build(step.model)
    if any(hasattr(module, name) for module in network.modules() for name in _FUSING_METHODS):
        raise RuntimeError("it was timed in a fused form")
    training = step.mode == "train"
    network.to_empty(device="cuda").train(training)
    channels = network.default_cfg["input_size"][0]
    images = torch.empty(step.batch_size, channels, step.image_size, step.image_size, device="cuda")
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-4)
    recorder = Recorder(peek=None)
    if step.mode == "compiled":
        torch.compiler.reset()
        network = torch.compile(network)
    with simulation(lambda caveat: None), recorder, torch.set_grad_enabled(training):
        with torch.autocast("cuda", torch.bfloat16):
            logits = network(images)
        if training:
            logits.sum().backward()
            optimizer.step()
    entries = recorder.entries()
    facts = {"model": step.model, "mode": step.mode, "batch_size": step.batch_size}
    run = describe_run(entries, suite="timm", execution="simulated", **facts)
    write_rows(step.log(cache), to_table(run, entries), {"merged": False})


def main(folder: Path, cache: Path, modes: Sequence[str]) -> None:
    from shapelog.capture.simulator import runtime

    os.environ.update(Target("cuda", True, CARDS["rtx4090"]).environment(), HF_HUB_OFFLINE="1")
    runtime.load(CARDS["rtx4090"])
    cache.mkdir(parents=True, exist_ok=True)
    for step in published_steps(folder):
        if step.mode in modes and is_pending(step, cache):
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    _record(step, cache)
            except Exception as error:  # whatever a model's own code raises; the checks list them
                step.excuse(cache).write_text(f"{type(error).__name__}: {error}".splitlines()[0])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), sys.argv[3:])
