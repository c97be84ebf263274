"""The dispatch mode that gives every call its results' layout and launches no kernel."""

import copy
import ctypes
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shapelog._torch import higher_order, internals
from shapelog._torch.error_wordings import lacks_meta_kernel
from shapelog._util.trees import leaves, map_leaves
from shapelog.capture.infer.values import deciding_tensors, masks_in
from shapelog.capture.recorder.keys import argument_keys
from shapelog.capture.simulator import contents, host_code, special
from shapelog.capture.simulator.contents import View, Write, is_exact, set_source, view_of
from shapelog.capture.simulator.layout import CPU, Layout, is_dense
from shapelog.capture.simulator.plan import MAX_COMPUTED, Plan, Returned, make_plan, place_results
from shapelog.capture.triton_launches import Launch
from shapelog.core.ops import family_of

aten = torch.ops.aten
_MAX_PLANS = 100_000
_LARGEST_KEPT = 1 << 20  # elements; larger values that only the recorder reads are not kept
_SIMULATED_LAYOUTS = (torch.strided, torch.sparse_coo)


class Simulator(internals.Mode):
    """Sits beneath the recorder. Small CPU work runs for real; all else is only laid out."""

    skips_kernels = True

    def __init__(self, caveat: Callable[[str], None]) -> None:
        super().__init__()
        self._caveat = caveat
        self._plans: dict[tuple, Plan] = {}
        self.fuses_attention = False  # whether flex attention takes the memory of compiled code

    def peek(self, tensor: Tensor, plausible: bool = False) -> Tensor | None:
        """A tensor's values on the CPU, if they are those of a real run or may be `plausible`."""
        if tensor.is_meta or not (plausible or is_exact(tensor)):
            return None
        view = view_of(tensor)
        if tensor.numel() > _LARGEST_KEPT:  # every layer may have a mask of its own
            view = replace(view, step=copy.copy(view.step))
        values = view.read()
        if plausible:
            self._note_read(tensor)
        return values if plausible or view.exact else None  # computing may have needed a guess

    def settle(self, tensor: Tensor) -> None:
        """Make a CPU tensor's memory ready to be read by the program."""
        contents.settle(tensor)
        self._note_read(tensor)

    def triton_launch(self, launch: Launch, proceed: Callable[[], Any]) -> None:
        """Skips it. A kernel can reach all of a storage, so all of that becomes unknown."""
        for tensor in filter(is_dense, launch.written):
            contents.make_unknown(tensor)

    def _note_read(self, *tensors: Tensor) -> None:
        if not all(is_exact(tensor) for tensor in tensors if is_dense(tensor)):
            self._caveat("values")

    def __torch_dispatch__(
        self, op: Any, types: tuple, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if internals.in_fake_mode():
            return op(*args, **kwargs)
        if isinstance(op, internals.HigherOrderOperator):
            return self._run_higher_order(op, args, kwargs)
        if any(map(internals.handles_dispatch, types)):
            return NotImplemented
        if kernel := internals.composite_kernel(op, args):
            return self.run_inside(op, kernel, args, kwargs)
        if op is aten.lift_fresh.default and args[0].is_cuda:
            _adopt_upload(args[0])
        if special.launches_no_kernel(op):
            return op(*args, **kwargs)

        names = (parameter.name for parameter in internals.parameters(op))
        arguments = dict(zip(names, args, strict=False), **kwargs)
        tensors = leaves(Tensor, arguments)
        device = _result_device(op, arguments, tensors)
        if device.type == "meta":
            return op(*args, **kwargs)
        if op in special.CAVEATS:
            self._caveat(special.CAVEATS[op])
        if (made := special.make_directly(op, arguments)) is not None:
            return made
        if received := special.received_floats(op, args):
            for tensor in received:
                contents.make_unknown(tensor)
            with host_code.planning():  # or the fake group would copy a part for each rank
                return internals.run_kernel(op, "CUDA", *args, **kwargs)
        if op.namespace in special.COLLECTIVES:
            result = self.run_inside(op, special.collective_kernel(op, device), args, kwargs)
            for target, source in special.exchanged(op, arguments):
                self.__torch_dispatch__(aten.copy_.default, (), (target, source))
            return result
        if special.needs_values(op, arguments, tensors):
            return self._compute_now(op, arguments, device)
        try:
            plan = self._plan(op, args, kwargs, arguments, device)
        except host_code.WouldRaise as refusal:
            raise refusal.error from None
        except Exception as error:  # meta kernels are Python, and raise all kinds
            if not lacks_meta_kernel(error):
                raise
            return self._compute_now(op, arguments, device)
        if plan.eager and all(map(is_exact, tensors)):
            for tensor in tensors:
                contents.settle(tensor)
            return op(*args, **kwargs)
        return self._lay_out(op, arguments, tensors, plan)

    def _run_higher_order(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.fuses_attention and higher_order.is_flex_attention(op):
            with self:
                return higher_order.flex_attention_results(op, args, kwargs)
        with higher_order.allowing_modes(op):
            return self.run_inside(op, higher_order.eager_kernel(op), args, kwargs)

    def _plan(
        self, op: Any, args: tuple, kwargs: dict, arguments: dict, device: torch.device
    ) -> Plan:
        if op is aten.index.Tensor and (masks := masks_in(arguments["indices"])):
            # Only the masks decide the shape, and they may be far smaller than what they index.
            indices = special.masks_to_indices(arguments["indices"], lambda m: view_of(m).read())
            self._note_read(*masks)
            plan = make_plan(op, {**arguments, "indices": indices}, device)
            return replace(plan, by_host_code=False)
        any_floats = family_of(str(op)) in ("pointwise", "foreach")  # no shape depends on them
        key = argument_keys((id(op), *args, *kwargs, *kwargs.values()), any_floats, {})
        if key not in self._plans:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[key] = make_plan(op, arguments, device)
        return self._plans[key]

    def _lay_out(self, op: Any, arguments: dict, tensors: list[Tensor], plan: Plan) -> Any:
        if plan.by_host_code:
            results = place_results(op, host_code.call(op, arguments), CPU, lambda t, _: t)
        else:
            for name, shape in plan.resized.items():
                arguments[name].resize_(shape)
            results = map_leaves(Layout, Layout.allocate, plan.results)
        fresh = leaves(Tensor, results)
        targets = leaves(Tensor, [arguments[name] for name in plan.written])
        computable = plan.computable
        if plan.heavy or len(targets) > 1:
            computable = computable and all(map(is_exact, tensors))  # or it would pull in weights

        def view(tensor: Tensor) -> View:
            if not computable:
                # A counter or a flag, such as a loss scale, keeps its value; see `Step`.
                kept = tensor.numel() == 1 and any(tensor is target for target in targets)
                return view_of(tensor) if kept else View(Layout.of(tensor), None)
            if plan.overwrites and tensor is targets[0] and _is_whole_storage(tensor):
                return View(Layout.of(tensor), None)
            return view_of(tensor)

        views = map_leaves(Tensor, view, arguments)
        exact = computable and not plan.noisy
        layouts = tuple(map(Layout.of, fresh))
        step = Write(op, views, plan.written, layouts, computable=computable, exact=exact)
        outputs = [*targets, *fresh]
        for slot, tensor in enumerate(outputs):
            set_source(tensor, step, slot)
        if outputs and outputs[0].is_cpu and not all(tensor.is_cpu for tensor in tensors):
            self._downloaded(outputs[0])
        return _hand_back(results, arguments)

    def _downloaded(self, tensor: Tensor) -> None:
        """C++ reads lengths and indices straight from memory, where no mode can step in."""
        if not tensor.is_floating_point() and tensor.numel() <= MAX_COMPUTED:
            self.settle(tensor)

    def _compute_now(self, op: Any, arguments: dict, device: torch.device) -> Any:
        """Run the CPU's kernel, for a call whose results cannot be known from layouts alone."""
        tensors = leaves(Tensor, arguments)
        written = [arguments.get(p.name) for p in internals.parameters(op) if p.written]
        targets = leaves(Tensor, written)
        if targets and not all(map(is_dense, tensors)) and all(map(is_dense, targets)):
            for target in targets:  # a sparse update, perhaps of a huge table
                set_source(target, Write(fresh=(Layout.of(target),)))
            return targets[0]
        copies = {id(tensor): _to_cpu(tensor) for tensor in tensors}
        copies |= {id(target): copies[id(target)].clone() for target in targets}
        local = map_leaves(Tensor, lambda tensor: copies[id(tensor)], arguments)
        result = op(**contents.on_cpu(local))
        self._note_read(*deciding_tensors(op, arguments))
        exact = all(is_dense(tensor) and is_exact(tensor) for tensor in tensors)
        for target in filter(is_dense, targets):
            values = _from_cpu(copies[id(target)], CPU, exact)
            self.__torch_dispatch__(aten.copy_.default, (), (target.resize_(values.shape), values))
        results = place_results(op, result, device, lambda t, place: _from_cpu(t, place, exact))
        return _hand_back(results, arguments)


def _result_device(op: Any, arguments: dict[str, Any], tensors: list[Tensor]) -> torch.device:
    if arguments.get("device") is not None:
        return arguments["device"]
    if op is aten.copy_.default:
        return tensors[0].device
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), CPU)


def _hand_back(results: tuple, arguments: dict[str, Any]) -> Any:
    results = tuple(arguments[r.name] if isinstance(r, Returned) else r for r in results)
    return results if len(results) > 1 else next(iter(results), None)


def _is_whole_storage(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes()


def _adopt_upload(tensor: Tensor) -> None:
    """`torch.tensor(data, device="cuda")` copies its data in behind every mode's back."""
    storage = tensor.untyped_storage()
    if storage.nbytes() and contents.source_of(tensor) is None:
        data = bytearray(ctypes.string_at(storage.data_ptr(), storage.nbytes()))
        held = torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()
        set_source(tensor, Write.holding(held, exact=True))


def _to_cpu(tensor: Tensor) -> Tensor:
    if tensor.is_cpu and (tensor.is_quantized or tensor.layout not in _SIMULATED_LAYOUTS):
        return tensor
    if not is_dense(tensor):
        return internals.map_parts(_to_cpu, tensor)
    return view_of(tensor).read()


def _from_cpu(tensor: Tensor, device: torch.device, exact: bool) -> Tensor:
    if device.type == "cpu" and (exact or tensor.is_quantized or not is_dense(tensor)):
        return tensor
    if not is_dense(tensor):
        return internals.map_parts(lambda part: _from_cpu(part, device, exact), tensor)
    values = tensor.clone()
    placed = (
        values.clone()
        if device.type == "cpu"
        else replace(Layout.of(values), device=device).allocate()
    )
    set_source(placed, Write.holding(values.untyped_storage(), exact))
    return placed


internals.hide_from_compiler(Simulator.__torch_dispatch__)
