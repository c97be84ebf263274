"""What `--device` means on this machine."""

import logging
import os
from dataclasses import dataclass

from shapelog._util.errors import ShapeLogError, unknown
from shapelog.capture.simulator import runtime
from shapelog.core.cards import CARDS, Card, find_card
from shapelog.core.run import SIMULATED_VARIABLE
from shapelog.process.workers import Server, WorkerFailure
from shapelog.process.workers.gpus import showing_only, visible_gpus
from shapelog.process.workers.pool import default_jobs

_log = logging.getLogger(__name__)

DEVICES = ("auto", "cuda", "cpu", "sim", *(f"sim:{card}" for card in CARDS), "sim:cpu")

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def with_native_backend(allocator_settings: str) -> str:
    """The other backend needs the real driver, and to be chosen before torch is imported."""
    return allocator_settings.replace("cudaMallocAsync", "native")


@dataclass(frozen=True)
class Target:
    """The real or simulated device that a program is to run on."""

    device: str  # cuda or cpu
    simulated: bool
    card: Card | None = None  # that is simulated
    reason: str = ""  # why `auto` chose it
    gpus: int = 1  # how many are simulated

    @property
    def execution(self) -> str:
        return "simulated" if self.simulated else "real"

    @property
    def gpu(self) -> str | None:
        if self.card is not None:
            return self.card.name
        return next(iter(visible_gpus().values())) if self.device == "cuda" else None

    def describe(self) -> str:
        if not self.simulated:
            return f"running for real on {self.gpu or 'the CPU'}"
        if self.card is not None:
            return f"{self.reason}running on a simulated {self.gpu}: shapes only, no kernel runs"
        return f"{self.reason}running simulated on the CPU device (sim:cpu); a GPU picks other ops"

    def slots(self, jobs: int | None) -> list[dict[str, str]]:
        """The environment of each worker that may run at once."""
        if self.device == "cuda" and not self.simulated:
            alike = [selector for selector, name in visible_gpus().items() if name == self.gpu]
            return list(map(showing_only, alike))[:jobs]
        return [{}] * (jobs or (default_jobs() if self.simulated else 1))

    def environment(self) -> dict[str, str]:
        if not self.simulated:
            return {} if self.device == "cuda" else showing_only()
        return {
            SIMULATED_VARIABLE: "1",
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(self.gpus))) if self.card else "",
            **{
                name: with_native_backend(os.environ[name])
                for name in ALLOCATOR_VARIABLES
                if name in os.environ
            },
            "TORCH_DISABLE_NATIVE_JIT": "1",  # torch's Triton and CuTe kernels need the driver
            "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # sharing them needs NVML
            "USE_PYTORCH_KERNEL_CACHE": "0",
            "PYTORCH_JIT": "0",  # its fuser would compile and launch kernels of its own
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its pool would build kernels
            "OMP_NUM_THREADS": "1",
            "MALLOC_MMAP_THRESHOLD_": str(1 << 20),  # large CPU tensors get fresh, untouched pages
        }


def resolve_target(device: str) -> Target:
    """From one of `DEVICES`, or `sim:` and a card's file."""
    if device not in DEVICES and not (device.startswith("sim:") and device.endswith(".toml")):
        raise unknown("device", device, DEVICES, "or sim:FILE.toml")
    if device in ("cpu", "sim:cpu"):
        return Target("cpu", simulated=device == "sim:cpu")
    if device in ("auto", "cuda") and visible_gpus():
        return Target("cuda", simulated=False)
    if device == "cuda":
        raise ShapeLogError("--device cuda needs a GPU and torch finds none; use --device sim")
    obstacle = runtime.obstacle()
    if obstacle is None:
        reason = "no GPU found, so " if device == "auto" else ""
        return Target("cuda", True, find_card(device.partition(":")[2] or "a100"), reason)
    return _without_simulated_gpu(obstacle, may_fall_back=device == "auto")


def _without_simulated_gpu(obstacle: str, may_fall_back: bool) -> Target:
    if not may_fall_back:
        raise ShapeLogError(f"cannot simulate a GPU: {obstacle}; use --device sim:cpu")
    return Target("cpu", True, reason=f"no GPU found and {obstacle}, so ")


def start_server(
    target: Target, libraries: list[str], environment: dict[str, str]
) -> tuple[Server, Target]:
    """A server for the target, or for `sim:cpu` if `auto` chose a GPU that then fails to load."""
    if target.device == "cuda" and not target.simulated:
        libraries = []  # importing one may start CUDA, which does not survive a fork
    try:
        setup = "shapelog.collect.bootstrap:set_up", target.card, target.gpus, libraries
        server = Server(*setup, environment=environment | target.environment())
    except WorkerFailure as failure:
        if target.card is None:
            raise ShapeLogError(f"cannot start torch: {failure}; check its install") from failure
        fallback = _without_simulated_gpu(failure.reason, may_fall_back=bool(target.reason))
        return start_server(fallback, libraries, environment)
    _log.info(target.describe())
    return server, target
