"""The true result of a call, and how far roundings on the way can move it.

Some results are small differences of large numbers, so a right kernel's error there is large beside
the result. No formula covers every op. So the op is run in a wider dtype, and again with each input
moved by about one rounding. How far an element then moves is how far off a right kernel may be.
"""

import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shapelog._torch.internals import PythonOp
from shapelog._torch.tensors import distinct_part
from shapelog._util.trees import map_leaves
from shapelog.bench.correctness import attention, blocks
from shapelog.bench.correctness.memory import (
    exact_copy,
    named_inputs,
    updated_tensors,
    with_tensors,
)
from shapelog.bench.correctness.results import Values, named_outputs, without_unused_rows
from shapelog.core.ops import family_of
from shapelog.core.signature import Signature
from shapelog.rebuild.attention import (
    is_plain,
)
from shapelog.rebuild.bound import Call
from shapelog.rebuild.devices import is_out_of_memory
from shapelog.rebuild.tensors import assign

_SIGNS = 8191  # drawn at a time, and repeated; a prime
_SCALAR_ROUNDING = 2.0**-23  # kernels take Python's floats as fp32
_NOT_MOVED = ("logsumexp", "attn_mask", "attn_bias", "state_steps")

Evaluate = Callable[[Call], Any]


class Reference:
    """A call's results in a wider dtype, and how far roundings move them."""

    def __init__(
        self, signature: Signature, values: Call, baseline: Evaluate, baseline_is_torchs: bool
    ) -> None:
        """A user's baseline may differ from the op, so then nothing wider stands in for it."""
        self._signature, self._values, self._baseline = signature, values, baseline
        self._generator = torch.Generator().manual_seed(0)
        self.is_wide = baseline_is_torchs
        try:
            self.center, self._center_inputs = self._evaluate(0.0)
        except (RuntimeError, ValueError, TypeError) as error:  # as torch's checks raise them
            if not self.is_wide or is_out_of_memory(error):
                raise
            self.is_wide = False  # the op has no kernel for the wider dtype
            self.center, self._center_inputs = self._evaluate(0.0)
        self._squares: Values = {}
        self.probes = 0

    def probe(self, rounding: float, by_change: set[str]) -> None:
        """Run once more with moved inputs. Every other run undoes the moves of the one before."""
        self._generator.manual_seed(self.probes // 2)
        moved, inputs = self._evaluate(-rounding if self.probes % 2 else rounding)
        self.probes += 1
        for name, center in self.center.items():
            if not _is_inexact(center) or getattr(moved.get(name), "shape", None) != center.shape:
                continue
            shift = (
                moved[name] - center
                if center.itemsize > 2
                else moved[name].float() - center.float()
            )
            if name in by_change:
                shift -= inputs[name] - self._center_inputs[name]
            size = shift.abs().nan_to_num_(0.0, 0.0)
            self._squares[name] = (
                size.hypot_(self._squares[name]) if name in self._squares else size
            )

    def spread(self, name: str) -> Tensor | None:
        """The root-mean-square move of each element."""
        return self._squares[name] / self.probes**0.5 if name in self._squares else None

    def _evaluate(self, rounding: float) -> tuple[Values, Values]:
        """The results, and the inputs as they were before the call."""
        call = self._prepared(rounding)
        inputs = named_inputs(call)
        updated = set(map(id, updated_tensors(call)))
        before = {name: tensor.clone() for name, tensor in inputs.items() if id(tensor) in updated}
        if not self.is_wide:
            result = self._baseline(call)
        elif is_plain(call):
            result = attention.written_out(call, lambda tensor: self._move(tensor, rounding))
        elif blocks.is_loss_of_logits(call):
            result = blocks.loss_in_blocks(call, lambda tensor: self._move(tensor, rounding))
        else:
            result = call.run()
        values = named_outputs(self._signature, call, result) | {n: inputs[n] for n in before}
        values = without_unused_rows(call, values)
        return map_leaves(Tensor, lambda tensor: tensor.detach().to_dense(), values), before

    def _prepared(self, rounding: float) -> Call:
        values = self._values
        names = (*_NOT_MOVED, "bias") if family_of(str(values.op)) == "sdpa" else _NOT_MOVED
        fixed = Call(values.op, {name: values.arguments.get(name) for name in names})
        unmoved = set(map(id, named_inputs(fixed).values()))
        floats = [t for t in named_inputs(values).values() if t.is_floating_point() and t.dim()]
        wide = torch.float32 if any(t.itemsize < 4 for t in floats) else torch.float64

        def prepare(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point() or tensor.layout != torch.strided:
                return exact_copy(tensor)
            if tensor.itemsize == 1:
                return exact_copy(tensor)
            size = 0.0 if id(tensor) in unmoved else rounding
            part = distinct_part(tensor)
            if self.is_wide:
                widened = part.to(torch.promote_types(wide, part.dtype), copy=True)
                return self._move(widened, size).expand(tensor.shape)
            copy = exact_copy(tensor)
            assign(copy, self._move(part.clone(), 2 * size))  # or the move would be rounded away
            return copy

        def widened_dtype(dtype: torch.dtype) -> torch.dtype:
            is_float = dtype.is_floating_point and dtype.itemsize > 1
            return torch.promote_types(wide, dtype) if is_float else dtype

        arguments = with_tensors(values, prepare).arguments
        if rounding:
            arguments = map_leaves(float, lambda n: self._moved_scalar(n, rounding), arguments)
        op = values.op
        if self.is_wide:
            op = op.with_dtypes(widened_dtype) if isinstance(op, PythonOp) else op
            arguments = map_leaves(torch.dtype, widened_dtype, arguments)
            if "half_to_float" in arguments:
                arguments["half_to_float"] = False
        return Call(op, arguments)

    def _signs(self, count: int) -> Tensor:
        return torch.randint(2, (count,), generator=self._generator) * 2.0 - 1

    def _move(self, tensor: Tensor, rounding: float) -> Tensor:
        """In place, on a tensor that has no gaps."""
        if not rounding or not tensor.numel():
            return tensor
        flat = tensor.as_strided((tensor.numel(),), (1,))
        signs = self._signs(min(_SIGNS, len(flat))).to(flat.device)
        factors = 1 + rounding * signs.to(torch.promote_types(flat.dtype, torch.float32))
        whole = len(flat) - len(flat) % len(factors)
        flat[:whole].view(-1, len(factors)).mul_(factors)
        flat[whole:].mul_(factors[: len(flat) - whole])
        return tensor

    def _moved_scalar(self, number: float, rounding: float) -> float:
        """Rounding Adam's 0.999 to fp32 changes `1 - beta2` by a hundred roundings."""
        if not abs(number) < 1e38 or struct.unpack("f", struct.pack("f", number))[0] == number:
            return number
        direction = float(self._signs(1)) * (1 if rounding > 0 else -1)
        return number * (1 + direction * _SCALAR_ROUNDING)


def _is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
