"""Sharing the signatures that are to be verified between workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shapelog.core.ops import count_flops
from shapelog.core.signature import Signature
from shapelog.process.workers import Server, Worker, WorkerFailure
from shapelog.process.workers.imports import user_imports
from shapelog.process.workers.pool import default_jobs, share_out

STATUSES = ("ran", "shape-only", "skipped", "failed")


@dataclass(frozen=True)
class Verification:
    """How one signature fared. Its fields are the keys of `--json`."""

    id: str
    op: str
    status: str
    reason: str | None
    signature: str


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """Beyond these, a call is checked by its shapes alone."""

    max_bytes: float
    max_flops: float
    timeout: float

    @classmethod
    def for_device(
        cls, device: str, max_bytes: float | None, max_flops: float | None, timeout: float
    ) -> "Bounds":
        """The defaults keep a call to about a second."""
        if max_bytes is None:
            max_bytes = 4 << 30 if device == "cuda" else 512 << 20
        if max_flops is None:
            max_flops = 1e14 if device == "cuda" else 1e9
        return cls(max_bytes=max_bytes, max_flops=max_flops, timeout=timeout)


def verify(
    signatures: Sequence[Signature],
    device: str,
    bounds: Bounds,
    imports: Sequence[str] = (),
    jobs: int | None = None,
) -> Iterator[Verification]:
    """Runs each signature in a worker, and yields the outcomes as they come."""
    workers = jobs or (default_jobs() if device == "cpu" else 1)
    threads = {"OMP_NUM_THREADS": "1"} if workers > 1 else {}
    server = Server(
        "shapelog.process.workers.imports:preload",
        "shapelog.rebuild.verify.worker",
        environment=threads,
    )

    def check(signature: Signature, worker: Worker) -> tuple[str, str | None]:
        flops = count_flops(signature) or 0
        costly = f"takes {flops:,} FLOPs, over --max-flops" if flops > bounds.max_flops else None
        task = "shapelog.rebuild.verify.worker:check", signature, device, bounds.max_bytes, costly
        try:
            if worker.pid is None and imports:
                worker.call(*user_imports(imports))
            return worker.call(*task, timeout=bounds.timeout)
        except WorkerFailure as failure:
            return "failed", str(failure)

    for signature, (status, reason) in share_out(server, [{}] * workers, check, signatures):
        yield Verification(signature.id, signature.op, status, reason, str(signature))
