"""The parts of `check_gpu.py`, which runs each as `gpu_parts.py PART DEVICE FILE.json`."""

import importlib.util
import json
import math
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from scripts.common import shapelog
from shapelog.capture.simulator import runtime
from shapelog.core.cards import CARDS, card_named
from shapelog.process.workers.gpus import visible_gpus
from shapelog.query.calls import CallStats
from shapelog.query.select import Selection, select
from shapelog.store.places import locate

ROOT = Path(__file__).resolve().parents[2]
# Ours and Triton's timers differ in how they flush the L2 and hide the launch.
TIMERS_AGREE_WITHIN = {"rel_tol": 0.15, "abs_tol": 3.0}  # microseconds


class Findings:
    """Saved at every change, so that a part that is cut short keeps what it has found."""

    def __init__(self, path: Path) -> None:
        self._path, self._found = path, {}

    def add(self, **found: Any) -> None:
        self._found |= found
        self._path.write_text(json.dumps(self._found))

    def skip(self, reason: str) -> None:
        self.add(status="skipped", reason=reason)

    def judge(self, passed: bool, reason: str) -> None:
        self.add(status="ok" if passed else "failed", reason=reason)

    def judge_rows(self, rows: list[dict], passing: str) -> None:
        counts = Counter(row["status"] for row in rows)
        listed = ", ".join(f"{count} {status}" for status, count in counts.items())
        self.judge(counts[passing] > 0 and not counts["failed"] + counts["wrong"], listed)


def tests(device: str, findings: Findings) -> None:
    if device == "cpu":
        return findings.skip("the CUDA tests need a GPU")
    if not all(map(importlib.util.find_spec, ("pytest", "hypothesis"))):
        return findings.skip("the CUDA tests need pytest and hypothesis")
    flags = "-q", "-p", "no:cacheprovider", "-m", "cuda and not simulated_gpu", "--durations=5"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", ROOT / "tests/bench/test_cuda.py", *flags]
    )
    return findings.judge(done.returncode == 0, f"pytest exited with status {done.returncode}")


def simulator(device: str, findings: Findings) -> None:
    if device == "cuda" and (obstacle := runtime.obstacle()):
        return findings.skip(obstacle)
    if device == "cuda" and card_named(next(iter(visible_gpus().values()))) not in CARDS.values():
        return findings.skip("the simulator does not have this card")
    flags = [
        "--models",
        "resnet50,hf_Bert" if importlib.util.find_spec("torchvision") else "hf_Bert",
    ]
    if device == "cpu":
        small = "--mode eval --dtype fp32 --batch-size 1 --seq-len 16"
        flags = ["--card", "cpu", "--models", "hf_DistilBert", f"--flags={small}"]
    done = subprocess.run([sys.executable, ROOT / "scripts/validate/real_and_simulated.py", *flags])
    return findings.judge(done.returncode == 0, "the output compares real and simulated harvests")


def compiled(device: str, findings: Findings) -> None:
    if device == "cpu" or runtime.obstacle():
        return findings.skip("it needs a GPU, and the simulator beside it")
    flags = "--models", "hf_DistilBert", "--flags=--compile --mode eval"
    done = subprocess.run([sys.executable, ROOT / "scripts/validate/real_and_simulated.py", *flags])
    return findings.judge(done.returncode == 0, "the output compares real and simulated kernels")


def spread_of(calls: list[CallStats], count: int, largest: int) -> str:
    """The ids of `count` GPU calls of up to `largest` bytes, evenly spaced by their size."""
    signatures = [call.signature for call in calls if call.signature.device == "cuda"]
    fitting = sorted((s for s in signatures if s.footprint <= largest), key=lambda s: s.footprint)
    step = max(len(fitting) / count, 1)
    places = range(min(count, len(fitting)))
    return ",".join(fitting[int((place + 0.5) * step)].id for place in places)


def bundled(ops: str, **filters: str) -> list[CallStats]:
    selection = Selection(ops=ops, suite="torchbench", **filters)
    return select(locate("reference"), selection).call_stats()


def verify(device: str, findings: Findings) -> None:
    """Some calls of every op in the bundled logs."""
    by_op: dict[str, list[CallStats]] = {}
    for call in bundled("all"):
        by_op.setdefault(call.signature.op, []).append(call)
    count, largest = (6, 1 << 30) if device == "cuda" else (1, 1 << 20)
    ids = ",".join(filter(None, (spread_of(calls, count, largest) for calls in by_op.values())))
    rows = shapelog("verify", ids, "--logs", "reference", "--device", device)
    findings.add(rows=[row for row in rows if row["status"] != "ran"])
    findings.judge_rows(rows, "ran")


def replayed(ops: str, device: str, *flags: object) -> list[dict]:
    quick = ["--dtype", "fp32", "--budget", 5] if device == "cpu" else []
    return shapelog("replay", ops, "--logs", "reference", "--device", device, *flags, *quick)


def replay(device: str, findings: Findings) -> None:
    count, largest = (20, 1 << 30) if device == "cuda" else (2, 1 << 20)
    products = replayed(spread_of(bundled("aten.mm"), count, largest), device, "--budget", 10)
    findings.add(mm=products)
    backends = ("flash", "efficient", "cudnn", "math") if device == "cuda" else ("math",)
    impls = [word for name in backends for word in ("--impl", f"sdpa:{name}")]
    ids = spread_of(bundled("sdpa"), count // 2, largest)
    attention = replayed(ids, device, "--impl", "aten", *impls, "--budget", 25)
    findings.add(attention=attention)
    findings.judge_rows(products + attention, "ok")


def spread(device: str, findings: Findings) -> None:
    """Times in bf16 of the kinds of op for which no public table exists."""
    count, largest = (24, 2 << 30) if device == "cuda" else (2, 1 << 18)
    kinds = [(family, "forward") for family in ("conv", "softmax", "norm", "copy")]
    kinds += [(family, "backward") for family in ("conv", "softmax", "norm", "pool", "pointwise")]
    ids = [spread_of(bundled(ops, phase=p, input_dtype="bf16"), count, largest) for ops, p in kinds]
    rows = replayed(",".join(filter(None, ids)), device, "--budget", 45)
    findings.add(rows=rows)
    findings.judge_rows(rows, "ok")


def hazards(device: str, findings: Findings) -> None:
    """Calls on which a timer or a check could go wrong only on a real GPU."""
    if device == "cpu":
        return findings.skip("these faults need a GPU")
    twice = "--impl", "aten", "--impl", "aten"
    products = spread_of(bundled("aten.mm"), 4, 1 << 24)
    cases = {
        "graphs and cuBLAS workspaces": [products, *twice, "--timer", "graph"],
        "dropout's seed in a graph": ["c6ca7d28", *twice, "--timer", "graph"],
        "cuDNN's first call": [spread_of(bundled("conv"), 1, 1 << 26), "--budget", 1],
        "a large loss's reference": [
            *("fused.cross_entropy", "--models", "llama3_8b", "--phase", "backward", "--top", 1),
            *("--check-only", "--min-coverage", 0, "--impl", f"{__file__}:cross_entropy"),
        ],
        "an op that the card may lack": ["_scaled_grouped_mm", "--top", 1, *twice],
    }
    rows = []
    for case, (ops, *flags) in cases.items():
        rows += [{"case": case, **row} for row in replayed(ops, device, *flags)]
        findings.add(rows=rows)
    if unjudged := [row["case"] for row in rows if "not judged" in (row["reason"] or "")]:
        return findings.judge(False, f"not judged: {unjudged[0]}")
    return findings.judge_rows(rows, "ok")


def cross_entropy(logits: Any, target: Any) -> Any:
    """Right, but rounded in its own way, so that it is held against the wide reference."""
    import torch

    kept = target != -100
    picked = logits.gather(1, target.clamp(min=0)[:, None]).squeeze(1).float()
    return ((torch.logsumexp(logits.float(), 1) - picked) * kept).sum() / kept.sum()


def timers(device: str, findings: Findings) -> None:
    if device == "cpu":
        return findings.skip("the GPU timers need a GPU")
    if not importlib.util.find_spec("triton"):
        return findings.skip("the timers are compared with Triton's, which is not installed")
    import torch
    from triton.testing import do_bench, do_bench_cudagraph

    from shapelog import ShapeLog, benchmark

    def matrix(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    square, row, tall = matrix(4096, 4096), matrix(16, 4096), matrix(32768, 4096)
    cases = {
        "large GEMM": lambda: square @ square,
        "skinny GEMM": lambda: row @ square,
        "softmax": lambda: tall.softmax(1),
        "tiny pointwise": lambda: -row,
    }
    rows = []
    for case, run in cases.items():
        with ShapeLog("case.parquet"):
            run()
        cold_us, warm_us = (
            1e3 * f(run, return_mode="median") for f in (do_bench, do_bench_cudagraph)
        )
        for timer, cold in (("events", True), ("graph", False), ("profiler", False)):
            settings = {"timer": timer, "cold": cold, "in_process": True, "budget": 2}
            [ours] = benchmark("all", logs="case.parquet", **settings).to_dict("records")
            theirs = cold_us if cold else warm_us
            used = isinstance(ours["timer"], str) and not isinstance(ours["timer_fallback"], str)
            agrees = used and math.isclose(ours["median_us"], theirs, **TIMERS_AGREE_WITHIN)
            times = {"median_us": ours["median_us"], "triton_us": theirs}
            rows.append(
                {"case": case, "timer": timer, **times, "status": "ok" if agrees else "failed"}
            )
            findings.add(rows=rows)
    return findings.judge_rows(rows, "ok")


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (tests, simulator, compiled, verify, replay, spread, timers, hazards)
    }
    name, device_name, file = sys.argv[1:]
    parts[name](device_name, Findings(Path(file)))
