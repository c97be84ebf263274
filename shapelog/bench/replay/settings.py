"""How a replay is run. Each field is a flag of `replay` and an argument of `benchmark`."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from shapelog._util.errors import ShapeLogError, unknown
from shapelog._util.spelling import setting
from shapelog.bench.timers import TIMER_CHOICES
from shapelog.core.cards import find_card


@dataclass(frozen=True)
class Flag:
    """How a setting appears on the command line."""

    name: str  # a switch with two forms is written `--on/--off`
    help: str
    metavar: str | None = None
    least: float | None = None
    most: float | None = None


def _flag(default: Any, *description: Any, **bounds: Any) -> Any:
    return dataclasses.field(default=default, metadata={"flag": Flag(*description, **bounds)})


def _switch(name: str, text: str) -> Any:
    return _flag(None, f"--{name}/--no-{name}", f"{text} The default is torch's own setting.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a replay, checked as they are made."""

    device: str = _flag("auto", "--device", "Run the calls on cuda, cpu or auto.", "D")
    dtype: str | None = _flag(None, "--dtype", "Use this dtype in place of the logged one.", "T")
    check_only: bool = _flag(False, "--check-only", "Check the results, and time nothing.")
    check_against: str | None = _flag(
        None, "--check-against", "Check your kernels against this one, in place of aten.", "IMPL"
    )
    overwrites: tuple[str, ...] = _flag(
        (),
        "--overwrites",
        "Let your kernels destroy these inputs; `grad` is the incoming gradient.",
        "NAME,...",
    )
    on: str | None = _flag(
        None,
        "--on",
        "Without a GPU, compile Triton kernels for this card. The default is each log's own.",
        "CARD",
    )
    in_process: bool = _flag(
        False, "--in-process", "Run without workers, for pdb, ncu and compute-sanitizer."
    )
    budget: float | None = _flag(
        None,
        "--budget",
        "Allow this much time for the whole replay. The default is 45, or 100 with --check-only.",
        "SECONDS",
        least=0,
    )
    timeout: float = _flag(
        60.0, "--timeout", "Fail a call that is silent for this long.", "SECONDS", least=0.001
    )
    fail_slower: float | None = _flag(
        None,
        "--fail-slower",
        "Exit with 1 if a row is this much slower, or if nothing was compared.",
        "PERCENT",
        least=0,
    )
    min_coverage: float | None = _flag(
        None,
        "--min-coverage",
        "Exit with 1 unless this share of the estimated time was compared. "
        "--check-only and --fail-slower imply 0.9; 0 turns it off.",
        "FRACTION",
        least=0,
        most=1,
    )
    min_effect: float = _flag(
        3.0, "--min-effect", "Call a smaller difference than this `same`.", "PERCENT", least=0
    )
    timer: str = _flag(
        "auto", "--timer", f"Time a GPU with one of {', '.join(TIMER_CHOICES)}.", "NAME"
    )
    cold: bool = _flag(True, "--cold/--warm", "Choose the state of a GPU's L2 before each call.")
    instructions: bool = _flag(
        False, "--instructions", "Also count CPU instructions with Callgrind (minutes per row)."
    )
    threads: int = _flag(1, "--threads", "Give CPU kernels this many threads.", "N", least=1)
    seed: int = _flag(0, "--seed", "Draw the inputs' values from this seed.", "N", least=0)
    tf32: bool | None = _switch("tf32", "Let fp32 matmuls and convolutions use TF32.")
    reduced_precision: bool | None = _switch(
        "reduced-precision", "Let bf16 and fp16 matmuls add partial sums in their own dtype."
    )
    cudnn_benchmark: bool | None = _switch("cudnn-benchmark", "Let cuDNN try its algorithms.")
    imports: tuple[str, ...] = _flag(
        (), "--import", "Import this module or FILE.py, which defines ops or rules.", "MODULE"
    )

    def __post_init__(self) -> None:
        for name, flag in FLAGS.items():
            value = getattr(self, name)
            if value is None or flag.least is None:
                continue
            if flag.most is not None and not flag.least <= value <= flag.most:
                bounds = f"from {flag.least:g} to {flag.most:g}"
                raise ShapeLogError(f"{setting(name)} is {value:g}; give a number {bounds}")
            if not value >= flag.least:  # NaN too
                raise ShapeLogError(f"{setting(name)} is {value:g}; give at least {flag.least:g}")
        if self.on is not None:
            find_card(self.on)
        if self.timer not in TIMER_CHOICES:
            raise unknown("timer", self.timer, TIMER_CHOICES)

    @property
    def budget_seconds(self) -> float:
        """Checks stop when they are done, but timing takes the time that it is given."""
        if self.budget is None:
            return 100 if self.check_only else 45
        return self.budget

    @property
    def least_effect(self) -> float:
        """The smallest difference that gets a verdict, as a fraction. A finer gate lowers it."""
        if self.fail_slower is None:
            return self.min_effect / 100
        return min(self.min_effect, self.fail_slower) / 100


FLAGS: dict[str, Flag] = {f.name: f.metadata["flag"] for f in dataclasses.fields(Settings)}
