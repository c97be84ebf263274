"""What a suite of models offers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

MODES = ("train", "eval", "prefill", "decode")


class Skip(Exception):
    """A run that cannot happen here. The message says why, and what would let it."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """One model in one mode. Sizes that are None take the model's own."""

    model: str
    mode: str
    batch_size: int | None = None
    seq_len: int | None = None
    tp: int | None = None  # the number of tensor-parallel ranks
    dtype: str = "fp32"  # for a suite that builds its weights in it, as `--dtype` names it
    summed_loss: bool = False  # train on the output's sum, as some published GPU logs did
    compile: bool = False
    unquantized: bool = False  # whether to leave a `quantization_config` aside
    download: bool = False
    trust_remote_code: bool = False

    @property
    def variant(self) -> str | None:
        """What sets its run's name apart from the plain one's."""
        return "-".join(["compiled"] * self.compile + ["unquantized"] * self.unquantized) or None


@dataclass(kw_only=True)
class ModelStep:
    """A built model with its inputs."""

    step: Callable[[], Any]
    roots: Any  # the object that holds its modules and inputs, for casting them
    prepare: Callable[[], Any] = lambda: None  # runs before each step, unrecorded
    is_warm: bool = False  # whether its first step already makes the calls of any later one
    batch_size: int | None
    seq_len: int | None = None
    precision: str | None = None  # of its weights, if they are quantized
    caveats: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)  # sentences for its status
    versions: dict[str, str] = field(default_factory=dict)


class Suite(Protocol):
    """A collection of models that `harvest` can build."""

    name: str

    def models(self) -> list[str]:
        """What `all` means."""

    def other_models(self) -> list[str]:
        """Those that run only when named."""

    def takes_seq_len(self, model: str) -> bool:
        """Whether it is a transformers text model, to which `--tp` and fp8 apply too."""

    def libraries(self, models: Sequence[str]) -> list[str]:
        """Modules worth importing once for all these models."""

    def check(self, request: Request) -> None:
        """In a worker: raise `ShapeLogError` for a wrong name, or a `tp` that cannot work."""

    def bf16_obstacle(self, request: Request) -> str | None:
        """In a worker: why casting this model to bf16 cannot work, if that is known."""

    def build(self, request: Request, device: str) -> ModelStep:
        """In a worker, whose folder is scratch: the model in its own precision, or `Skip`."""

    def adjustable_batch_size(self, request: Request) -> int | None:
        """In a worker, after `build` was tried: the default batch size, unless it is fixed."""
