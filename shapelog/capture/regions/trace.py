"""One call of a module, as the steps of a region."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog._util.trees import leaves, map_leaves
from shapelog.capture.autograd import NodeName, latest_node
from shapelog.capture.recorder.describe import describe, describe_outputs, tensor_spec
from shapelog.capture.recorder.summary import Peek, summarise
from shapelog.core.ops import launches_kernel, traits
from shapelog.core.ops.regions import PACK, PICK, READ
from shapelog.core.signature import Opaque, Signature, Symbol, TensorSpec, Value
from shapelog.core.signature.region import Region, Step, variable

# Another device's kernels may lay their results out otherwise, which `reshape` allows for.
_RESHAPES = ("aten.view.default", "aten._unsafe_view.default")


@dataclass(slots=True)
class _Variable:
    name: str
    is_tracked: bool  # whether autograd would follow it when the steps are replayed
    from_floats: bool  # whether its values depend on any that a log does not keep
    uses: int = 0


class ModuleTrace:
    """It holds no tensor, so the program frees its memory as it always does."""

    def __init__(
        self,
        op: str,
        module: torch.nn.Module,
        args: tuple,
        kwargs: dict[str, Any],
        peek: Peek | None,
        summaries: dict[tuple, Any],
    ) -> None:
        """`summaries` keeps those of the inputs' values from one call to the next."""
        self._op, self._peek, self._summaries = op, peek, summaries
        self._first_node = latest_node(later=1)
        self._has_gradients = torch.is_grad_enabled()
        self._known: WeakKeyDictionary[Any, dict[tuple, _Variable]] = WeakKeyDictionary()
        self._owners: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # of each input's storage
        self._positions: dict[str, int] = {}  # of each input tensor among them all
        self._tensor_count = 0
        self._variables: list[_Variable] = []
        self._inputs: dict[str, Value] = {}
        self._steps: list[Step] = []
        self._effects: set[str] = set()  # the steps that matter even if nothing uses their results
        self._written: dict[str, None] = {}
        self.members: list[Signature] = []
        state = *module.named_parameters(), *module.named_buffers()
        weights = {name.replace(".", "_"): t for name, t in state if _is_plain(t)}
        positional = dict(
            zip(_positional_names(type(module).forward, len(args)), args, strict=True)
        )
        for name, value in (positional | kwargs | weights).items():
            self._inputs[name] = self._input(name, name, value)
        self._keywords, self._weights = [*kwargs, *weights], tuple(weights)

    def _input(self, owner: str, name: str, value: Any) -> Value:
        """An object that a log cannot hold, such as a cache, becomes None."""
        if isinstance(value, list | tuple):
            picks = (self._step(PICK, (variable(name), place)) for place in range(len(value)))
            return tuple(map(functools.partial(self._input, owner), picks, value))
        if not isinstance(value, Tensor):
            return None if isinstance(described := describe(value), Opaque) else described
        if not _is_plain(value):
            return None
        spec = tensor_spec(value)
        self._tensor_count += 1
        is_tracked = self._has_gradients and value.requires_grad and name == owner
        first = self._define(value, name, is_tracked, spec.is_floating)
        if first.name != name:
            return replace(spec, same_as=self._positions[first.name])
        self._positions[name] = self._tensor_count - 1
        self._owners.setdefault(value.untyped_storage(), owner)
        if (key := (self._op, name, spec)) not in self._summaries:
            self._summaries[key] = self._peek and summarise(value, self._peek)
        return replace(spec, summary=self._summaries[key])

    def _define(self, tensor: Tensor, name: str, is_tracked: bool, from_floats: bool) -> _Variable:
        """A tensor is known by its memory. The first name for it stays."""
        self._variables.append(_Variable(name, is_tracked, from_floats))
        layouts = self._known.setdefault(tensor.untyped_storage(), {})
        return layouts.setdefault(_layout(tensor), self._variables[-1])

    def _step(self, function: str, args: tuple, kwargs: tuple = ()) -> str:
        self._steps.append(Step(f"node{len(self._steps)}", function, args, kwargs))
        return self._steps[-1].result

    def _use(self, used: list[_Variable], tensor: Tensor) -> Value:
        if not _is_plain(tensor):
            return Opaque(type(tensor).__name__)
        found = self._known.get(tensor.untyped_storage(), {}).get(_layout(tensor))
        if found is None:  # the module keeps it, or got it inside an object
            name = f"state_{sum(key.startswith('state_') for key in self._inputs)}"
            self._inputs[name] = self._input(name, name, tensor)
            self._keywords.append(name)
            return self._use(used, tensor)
        if found.is_tracked and not tensor.requires_grad and torch.is_grad_enabled():
            name = self._step("aten.detach.default", (variable(found.name),))
            found = _Variable(name, False, found.from_floats)
        used.append(found)
        return variable(found.name)

    def note(
        self, call: Signature, args: tuple, kwargs: dict[str, Any], result: Any, written: Any
    ) -> None:
        """Takes each call that the module makes, with the tensors that it wrote to."""
        used: list[_Variable] = []
        on_tensor = functools.partial(self._use, used)
        operands = tuple(describe(value, on_tensor) for value in args)
        options = tuple((name, describe(value, on_tensor)) for name, value in kwargs.items())
        outputs = [tensor for tensor in leaves(Tensor, result) if _is_plain(tensor)]
        if call.op in traits.COLLECTIVES and _can_be_left_out(call):
            for tensor in outputs:
                self._known[tensor.untyped_storage()] = {_layout(tensor): used[0]}
            return
        name = self._step("reshape" if call.op in _RESHAPES else call.op, operands, options)
        is_tracked = any(each.is_tracked for each in used)
        from_floats = any(each.from_floats for each in used)
        for each in used if call.op != "aten.detach.default" else ():
            each.uses += 1
        self._define_all(result, name, is_tracked, from_floats)
        for tensor in filter(_is_plain, written):
            self._effects.add(name)
            if owner := self._owners.get(tensor.untyped_storage()):
                self._written[owner] = None
            for each in self._known.get(tensor.untyped_storage(), {}).values():
                each.is_tracked |= is_tracked and each.name not in self._inputs
                each.from_floats |= from_floats
        if from_floats and _is_read_by_host(call, result):
            self._effects.add(self._step(READ, ()))
        if launches_kernel(call.op):
            self.members.append(call)

    def _define_all(self, result: Any, name: str, is_tracked: bool, from_floats: bool) -> None:
        if isinstance(result, list | tuple):
            for place, item in enumerate(result):
                pick = self._step(PICK, (variable(name), place))
                self._define_all(item, pick, is_tracked, from_floats)
        elif isinstance(result, Tensor) and _is_plain(result):
            is_inexact = result.is_floating_point() or result.is_complex()
            self._define(result, name, is_tracked and is_inexact, from_floats)

    def signature(self, result: Any) -> Signature | None:
        """Without its members. None if the module launched nothing, or returned no tensor."""
        result = _plain_results(result)
        if not self.members or not leaves(Tensor, result):
            return None
        returned = describe(result, functools.partial(self._use, []))
        if isinstance(returned, tuple):
            self._step(PACK, returned)
        elif returned != variable(self._steps[-1].result):
            self._step(PICK, (variable(self._step(PACK, (returned,))), 0))
        floats = [tensor for tensor in leaves(Tensor, result) if tensor.is_floating_point()]
        tracked = [each.name for each in self._variables if each.is_tracked and each.uses]
        requires_grad = [name for name in tracked if name in self._inputs]
        region = Region(
            self._needed_steps(),
            tuple(self._keywords),
            tuple(requires_grad) if floats and floats[0].requires_grad else (),
            weights=self._weights,
            written=tuple(self._written),
        )
        inputs = tuple(self._inputs.items())
        return Signature(self._op, inputs, describe_outputs(result), region=region)

    def _needed_steps(self) -> tuple[Step, ...]:
        """Numbered afresh, since autograd adds steps that nothing uses."""
        needed, kept = {*self._effects, self._steps[-1].result}, []
        for step in reversed(self._steps):
            if step.result in needed:
                needed.update(symbol.name for symbol in leaves(Symbol, (step.args, step.kwargs)))
                kept.append(step)
        kept.reverse()
        names = {variable(step.result): variable(f"node{n}") for n, step in enumerate(kept)}
        rename = functools.partial(map_leaves, Symbol, lambda symbol: names.get(symbol, symbol))
        return tuple(
            Step(f"node{n}", step.function, rename(step.args), rename(step.kwargs))
            for n, step in enumerate(kept)
        )

    def nodes(self) -> list[NodeName]:
        """Those that autograd has made since the module was called."""
        task, first = self._first_node
        return [(task, number) for number in range(first, latest_node()[1] + 1)]

    def accumulations(self) -> int:
        """How many additions its backward pass needs, for the tensors that it uses twice."""
        return sum(max(each.uses - 1, 0) for each in self._variables if each.is_tracked)


@functools.cache
def _positional_names(forward: Any, count: int) -> list[str]:
    _, *parameters = inspect.signature(forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names[:count], *(f"arg{place}" for place in range(len(names), count))]


def _plain_results(result: Any) -> Any:
    """Tensors, in tuples. A dictionary gives its values, and any other object None."""
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return tuple(map(_plain_results, result))
    return result if isinstance(result, Tensor) and _is_plain(result) else None


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    is_wrapper = internals.handles_dispatch(type(tensor)) or not internals.has_storage(tensor)
    return is_dense and not is_wrapper


def _layout(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _can_be_left_out(collective: Signature) -> bool:
    """Whether its result can stand for its input, as that of an all-reduce can."""
    first: TensorSpec | None = next(iter(collective.input_tensors), None)
    return bool(first) and all(first and t.shape == first.shape for t in collective.output_tensors)


def _is_read_by_host(call: Signature, result: Any) -> bool:
    is_download = call.device != "cpu" and isinstance(result, Tensor) and result.is_cpu
    return is_download or isinstance(result, bool | int | float)
