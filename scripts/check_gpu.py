"""Everything that needs a real GPU, in one command of under eight minutes.

    python scripts/check_gpu.py --out DIR [PART ...]

It runs from a clone, with no install and no network. Each part writes `DIR/PART.json` as it ends,
and `DIR/summary.json` maps each part to `ok`, `failed` or `skipped`. Without a GPU, the parts that
mean something on a CPU run there at a small size, and their files say so.
Exits with 1 if a part failed.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The seconds that each part of `gpu_parts.py` may take on a GPU. Together they are 570.
LIMITS = {
    "timers": 40,
    "replay": 60,
    "hazards": 70,
    "spread": 70,
    "verify": 45,
    "simulator": 70,
    "compiled": 110,
    "tests": 105,
}
CPU_LIMIT = 900


def find_gpu() -> str | None:
    code = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip() or None


def run_part(part: str, gpu: str | None) -> dict:
    """In a process of its own, so that a crash or a hang ends nothing else."""
    limit = LIMITS[part] if gpu else CPU_LIMIT
    paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = {
        **os.environ,
        "PYTHONPATH": paths,
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
    }
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        findings, output = Path(folder, "findings.json"), Path(folder, "output.txt")
        command = [ROOT / "scripts/validate/gpu_parts.py", part, "cuda" if gpu else "cpu", findings]
        with output.open("wb") as sink:
            process = subprocess.Popen(
                [sys.executable, *command],
                cwd=folder,
                env=environment,
                stdout=sink,
                stderr=sink,
                start_new_session=True,
            )
        try:
            reason = f"it exited with status {process.wait(limit)}"
        except subprocess.TimeoutExpired:
            reason = f"it did not end within {limit} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        found = {"status": "failed", "reason": reason}
        if findings.exists():
            found |= json.loads(findings.read_bytes())
        facts = {"device": gpu or "cpu", "seconds": round(time.monotonic() - start, 1)}
        return {**facts, **found, "output": output.read_text(errors="backslashreplace")[-50_000:]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(LIMITS))
    args = parser.parse_args()
    if unknown := set(args.parts) - set(LIMITS):
        parser.error(f"unknown part {unknown.pop()}; choose from {', '.join(LIMITS)}")
    args.out.mkdir(parents=True, exist_ok=True)
    gpu = find_gpu()
    print(f"checking on {gpu}" if gpu else "there is no GPU, so only the CPU's share will run")
    summary = {}
    for part in args.parts or LIMITS:
        found = run_part(part, gpu)
        summary[part] = found["status"]
        (args.out / f"{part}.json").write_text(json.dumps(found, indent=1) + "\n")
        (args.out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
        print(
            f"{part}: {found['status']} in {found['seconds']:.0f} s; {found['reason']}", flush=True
        )
    return int("failed" in summary.values())


if __name__ == "__main__":
    sys.exit(main())
