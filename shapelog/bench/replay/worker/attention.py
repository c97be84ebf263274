"""Any backend's attention call, as a call of `scaled_dot_product_attention`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from shapelog._torch import internals
from shapelog._torch.error_wordings import is_about_other_backends, lacks_attention_backend
from shapelog._util.errors import first_line
from shapelog.bench.replay.outcomes import Refused
from shapelog.core.ops import bare_name, family_of
from shapelog.rebuild.attention import (
    Band,
    band_of,
    first_given,
    heads_first,
    is_plain,
    learns_mask,
    mask_of,
)
from shapelog.rebuild.bound import Call
from shapelog.rebuild.devices import lacks_kernel
from shapelog.rebuild.passes import Passes
from shapelog.rebuild.resolve import resolve_op

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
_OPERANDS = ("query", "key", "value")
_DEFAULTS = {
    "attn_mask": None,
    "dropout_p": 0.0,
    "is_causal": False,
    "scale": None,
    "enable_gqa": False,
}


class Attention:
    """Making one raises `Refused` if `scaled_dot_product_attention` cannot express the call."""

    def __init__(self, call: Call, in_training: bool = False) -> None:
        """`in_training` says that the inputs of a forward call required gradients."""
        self._call = call
        name, args = str(call.op), call.arguments
        if family_of(name) != "sdpa":
            raise Refused(f"{name} is not attention")
        if not name.startswith("aten.") or any(key not in args for key in _OPERANDS):
            raise Refused(f"{name} has no form as scaled_dot_product_attention")
        self.is_backward = "backward" in name
        if not is_plain(call):
            raise Refused("scaled_dot_product_attention takes no packed input")
        self._heads_first = functools.partial(heads_first, call)
        self._inputs = [args[key].detach() for key in _OPERANDS]
        query, key, _ = map(self._heads_first, self._inputs)
        self._gradient = first_given(call, "grad_out", "grad_out_")
        mask, band = mask_of(call), band_of(call).within(query.size(2), key.size(2))
        causal = band == Band(None, 0)
        if not causal and band != Band(None, None):  # a window, or causal from the last key
            visible = band.visible(range(query.size(2)), key.size(2), query.device)
            if mask is not None and learns_mask(call):
                raise Refused("scaled_dot_product_attention takes no window beside a learned bias")
            mask = visible if mask is None else mask.masked_fill(~visible, -torch.inf)
        self.options = {
            "attn_mask": None if mask is None else mask.detach(),
            "dropout_p": args.get("dropout_p", 0.0),
            "is_causal": causal,
            "scale": args.get("scale"),
            "enable_gqa": query.size(1) != key.size(1),
        }
        self._tracked = []
        if self.is_backward or in_training:
            learned = [self.options["attn_mask"]] if learns_mask(call) else []
            self._tracked = [tensor.requires_grad_() for tensor in (*self._inputs, *learned)]

    def is_default(self, option: str) -> bool:
        value = self.options[option]
        return not isinstance(value, Tensor) and value == _DEFAULTS[option]

    def passes(self, attend: Callable[..., Any] | None = None) -> Passes:
        """`attend` takes query, key and value, and is torch's by default."""
        function = attend or functools.partial(F.scaled_dot_product_attention, **self.options)

        def forward() -> Any:
            output = function(*map(self._heads_first, self._inputs))
            return self._heads_first(output) if isinstance(output, Tensor) else output

        return Passes(forward, self._tracked, self._gradient)

    def translated(self) -> Callable[[], Any]:
        """The work of another device's op. For a backward one, the forward pass is made now."""
        passes = self.passes()
        if not self.is_backward:
            return passes.run
        with torch.enable_grad():
            output = passes.forward()
        return functools.partial(passes.backward, output, self._gradient, retain_graph=True)

    def logged_forward(self, device: str) -> Callable[[], Any]:
        """The forward op that comes before this backward one, on the same inputs."""
        name = bare_name(str(self._call.op)).removesuffix("_backward")
        op = resolve_op(f"aten.{name if 'scaled_dot' in name else name + '_forward'}.default")
        if lacks_kernel(op, device):
            return self.passes().forward
        known = {**self._call.arguments, "compute_log_sumexp": True, "return_debug_mask": False}
        names = [parameter.name for parameter in internals.parameters(op)]
        args, kwargs = internals.split_arguments(op, {n: known[n] for n in names if n in known})
        return functools.partial(op, *args, **kwargs)

    def on_backend(self, backend: str) -> Callable[[], Any]:
        """The context in which torch uses this backend. Raises `Refused` if that cannot serve."""
        context = functools.partial(sdpa_kernel, _BACKENDS[backend])
        with warnings.catch_warnings(record=True, action="always") as caught, context():
            try:
                if backend != "math":
                    with torch.enable_grad():
                        self.passes().forward()
            except RuntimeError as error:
                if not lacks_attention_backend(error):
                    raise
                texts = [str(warning.message).partition(" (Triggered")[0] for warning in caught]
                reasons = [text for text in texts if not is_about_other_backends(text)]
                reason = " ".join(dict.fromkeys(reasons)) or str(error).partition(".")[0]
                place = self._inputs[0].device.type
                raise Refused(f"{backend} on {place}: {first_line(reason)}") from error
        return context
