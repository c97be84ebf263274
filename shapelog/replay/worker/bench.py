"""A worker's state: one signature's tensors, and each implementation bound to them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shapelog import torch_private
from shapelog.errors import ShapeLogError, first_line
from shapelog.rebuild.call import Call, rebuild
from shapelog.rebuild.devices import is_device_limit, lacks_kernel
from shapelog.rebuild.resolve import CannotRebuild, resolve_dtype, resolve_op
from shapelog.replay.impls import Impl
from shapelog.replay.settings import Refusal, Settings
from shapelog.replay.worker import agreement, environment, instructions, kernels
from shapelog.replay.worker.copies import exact_copy, poison_free_memory, restorer, with_tensors
from shapelog.replay.worker.timers import CpuTimer, CudaTimer, Restore, flush_buffer
from shapelog.signature import Signature
from shapelog.trees import leaves, map_leaves

_PROBE_SIZES = {"cpu": 192, "cuda": 2048}


@dataclass
class _Case:
    signature: Signature
    device: str
    timed: Call
    checked: Call  # the same, but attention has no dropout
    restore: Restore
    timers: dict[int, CpuTimer] = field(default_factory=dict)
    first_seconds: dict[int, float] = field(default_factory=dict)
    outputs: dict[int, agreement.Outputs] = field(default_factory=dict)


class Bench:
    def __init__(self, impls: Sequence[Impl], settings: Settings) -> None:
        self.impls, self.settings = impls, settings
        self.flush = flush_buffer() if settings.device == "cuda" and settings.cold_cache else None
        self.case: _Case

    def _synchronize(self) -> None:
        if self.settings.device == "cuda":
            torch.cuda.synchronize()

    def probe(self, dtype: str, *transposed: bool) -> float:
        """The FLOP/s of a small matrix product."""
        size, seconds = _PROBE_SIZES[self.settings.device], []
        kind = resolve_dtype(dtype if dtype in ("bf16", "f16", "f64") else "f32")
        a, b = (torch.ones(size, size, dtype=kind, device=self.settings.device) for _ in range(2))
        for _ in range(3):
            start = time.perf_counter()
            torch.mm(a.T if transposed[0] else a, b.T if transposed[1] else b)
            self._synchronize()
            seconds.append(time.perf_counter() - start)
        return 2 * size**3 / min(seconds)

    def load(self, signature: Signature, inputs: Path | None) -> bool:
        """With `inputs`, the tensors are another interpreter's, whose random numbers may differ."""
        vars(self).pop("case", None)  # before the next one's memory is taken
        if any(impl.kind == "compile" for impl in self.impls):
            torch.compiler.reset()
        device = "cpu" if signature.host_side else self.settings.device
        op = resolve_op(signature.op)
        ours = all(impl.kind != "user" for impl in self.impls)
        if ours and lacks_kernel(op, device) and not kernels.needs_translation(op, device):
            raise CannotRebuild(f"needs {signature.device}")
        calls = [rebuild(signature, self.settings.device, self.settings.seed)]
        if signature.arguments.get("dropout_p") and len(self.impls) > 1:
            steady = tuple((k, 0.0 if k == "dropout_p" else v) for k, v in signature.inputs)
            calls.append(rebuild(replace(signature, inputs=steady), device, self.settings.seed))
        if inputs is not None:
            theirs = torch.load(inputs, weights_only=True)
            calls = [_taking(call, tensors) for call, tensors in zip(calls, theirs, strict=False)]
        self.case = _Case(signature, device, calls[0], calls[-1], restorer(calls[0]))
        return True

    def save_inputs(self, path: Path) -> None:
        if self.case.restore:
            self.case.restore()
        torch.save(
            [leaves(Tensor, c.arguments) for c in (self.case.timed, self.case.checked)], path
        )

    def first_call(self, index: int, checking: bool) -> float:
        """Gives its seconds. With `checking`, it runs on a copy and its outputs are kept."""
        case, impl = self.case, self.impls[index]
        call = with_tensors(case.checked, exact_copy) if checking else case.timed
        try:
            kernel = kernels.bind(impl, call, case.device)
            poison_free_memory(leaves(Tensor, case.outputs.get(0, {})))
            torch.manual_seed(self.settings.seed)
            start = time.perf_counter()
            with kernel.context():
                result = kernel.run()
            self._synchronize()
        except RuntimeError as error:
            changed = case.device != case.signature.device or self.settings.dtype
            if impl.kind != "user" and changed and is_device_limit(error):
                raise CannotRebuild(f"not on {case.device}: {first_line(error, 120)}") from error
            if impl.kind == "compile" and torch_private.is_graph_break(error):
                raise CannotRebuild(f"it does not compile: {first_line(error, 120)}") from error
            raise
        case.first_seconds[index] = time.perf_counter() - start
        if result is NotImplemented:
            raise CannotRebuild("it returned NotImplemented")
        if checking:
            case.outputs[index] = agreement.outputs_of(case.signature, call, result)
            kernel = kernels.bind(impl, case.timed, case.device)
        on_gpu = case.device == "cuda"
        timer = (
            CudaTimer(kernel, case.restore, self.flush)
            if on_gpu
            else CpuTimer(kernel, case.restore)
        )
        case.timers[index] = timer
        return case.first_seconds[index]

    def save_outputs(self, index: int, path: Path) -> None:
        torch.save(self.case.outputs[index], path)

    def judge(self, index: int, path: Path | None) -> str | None:
        """How an implementation's outputs differ from the baseline's, if they do."""
        case = self.case
        found = torch.load(path, weights_only=True) if path else case.outputs[index]
        sides = case.signature, case.checked, case.outputs[0], found
        difference = agreement.difference(*sides)
        if difference and "relative error" in difference and self.impls[0].kind != "user":
            # torch's own kernel may be the less accurate of the two.
            return agreement.difference(*sides, self._exact_outputs())
        return difference

    def baseline_repeats(self) -> bool:
        """Whether it agrees with itself. Racing writes to one place do not."""
        first = self.case.outputs[0]
        self.first_call(0, checking=True)
        return not agreement.difference(
            self.case.signature, self.case.checked, first, self.case.outputs[0]
        )

    def _exact_outputs(self) -> agreement.Outputs | None:
        def widen(tensor: Tensor) -> Tensor:
            wider = torch.float32 if tensor.itemsize < 4 else torch.float64
            return tensor.to(wider, copy=True) if tensor.is_floating_point() else exact_copy(tensor)

        call = with_tensors(self.case.checked, widen)
        is_attention = "query" in call.arguments
        impl = Impl("exact", "sdpa", "math") if is_attention else Impl("exact", "aten")
        try:
            kernel = kernels.bind(impl, call, self.case.device)
            with kernel.context():
                return agreement.outputs_of(self.case.signature, call, kernel.run())
        except (RuntimeError, CannotRebuild):  # it has no wider form
            return None

    def sample(self, index: int) -> float:
        self.case.outputs.clear()
        return self.case.timers[index].sample()

    def sample_alone(self, index: int, seconds: float) -> list[float]:
        compiles = self.impls[index].kind != "aten"
        first = 0.0 if compiles else self.case.first_seconds[index]
        return self.case.timers[index].sample_alone(seconds, first)

    def describe(self, index: int) -> dict[str, Any]:
        timer = self.case.timers[index]
        return {**timer.describe(), "reason": timer.kernel.label}

    def count_instructions(self, index: int) -> dict[str, float]:
        seconds = self.sample(index) / 1e6
        return instructions.count(self.case.signature, self.impls[index], self.settings, seconds)


def _taking(call: Call, tensors: list[Tensor]) -> Call:
    supply = iter(tensors)
    return Call(call.op, map_leaves(Tensor, lambda _: next(supply), call.arguments))


_bench: Bench


def set_up(impls: Sequence[Impl], settings: Settings, python: str | None) -> dict[str, Any]:
    global _bench
    for impl in impls if python is None else ():  # first, as importing one may change torch's flags
        if impl.kind == "user":
            kernels.user_function(impl.target)
        elif impl.kind == "compile":
            torch.compiler.reset()  # imports it, outside the budget
    environment.apply(settings)
    _bench = Bench(impls, settings)
    return environment.describe(settings)


def call(method: str, *args: Any) -> Any:
    try:
        return getattr(_bench, method)(*args)
    except CannotRebuild as refusal:
        return Refusal(str(refusal))
    except torch.OutOfMemoryError:
        return Refusal(f"it does not fit in the {_bench.settings.device} device's memory")
    except ShapeLogError as error:
        raise RuntimeError(str(error)) from error  # which fails this row, not the whole replay
