"""What simulated tensors hold. Nothing is computed until somebody reads it.

Each storage points to the `Step` that last wrote it, and each step to the steps that it read.
Steps never change their inputs, so a value can be worked out at any later time. A step that
would cost too much forgets its inputs, and its values are guessed.
"""

import threading
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from shapelog._util.trees import leaves, map_leaves
from shapelog.capture.simulator.guess import guess_into
from shapelog.capture.simulator.layout import CPU, Layout, zeroed

_CONTENTS = "_shapelog_contents"  # an attribute of each simulated storage
_EVALUATING = threading.RLock()  # two threads may read values that share a step
_SNAPSHOT_BYTES = 1 << 20  # real data up to this size is copied, in case its owner reuses it
_MAX_EFFORT = 1 << 28  # past this, working from guesses is not worth the time: guess the result
_MAX_DEPTH = 200  # steps in one chain, which bounds the memory that a long run holds


@dataclass(frozen=True, slots=True)
class View:
    """A tensor as it was at one moment."""

    layout: Layout
    step: "Write | None"  # None when the values are not needed
    slot: int = 0

    @property
    def exact(self) -> bool:
        return self.step is None or self.step.exact

    def storage(self) -> torch.UntypedStorage:
        if self.step is None:
            return zeroed(self.layout.nbytes)
        return self.step.evaluate()[self.slot]

    def read(self) -> torch.Tensor:
        return self.layout.over(self.storage())


class Write:
    """One call. Its results are a storage for each argument it writes, then for each new tensor.

    It is `exact` if its values are those that a real run would have, whatever the weights.
    """

    __slots__ = ("arguments", "computable", "depth", "exact", "fresh", "op", "results", "written")
    effort: ClassVar[int] = 0  # elements of inexact results that this process has made

    def __init__(
        self,
        op: Any = None,
        arguments: dict[str, Any] | None = None,
        written: tuple[str, ...] = (),
        fresh: tuple[Layout, ...] = (),
        *,
        computable: bool = False,
        exact: bool = False,
    ) -> None:
        self.op, self.arguments, self.written, self.fresh = op, arguments or {}, written, fresh
        self.computable = computable
        self.results: list[torch.UntypedStorage] | None = None
        inputs = self._inputs()
        self.exact: bool = exact and all(step.exact for step in inputs)
        self.depth: int = 1 + max((step.depth for step in inputs), default=0)
        if self.depth <= _MAX_DEPTH:
            return
        if self._can_be_guessed():
            self._forget_inputs()
        else:
            self.evaluate()

    @classmethod
    def holding(cls, storage: torch.UntypedStorage, exact: bool) -> "Write":
        step = cls(exact=exact)
        step.results = [storage]
        return step

    def _inputs(self) -> list["Write"]:
        return [view.step for view in leaves(View, self.arguments) if view.step is not None]

    def _can_be_guessed(self) -> bool:
        """Integers and single numbers steer a program, so they are worth computing."""
        layouts = [*self.fresh, *(view.layout for view in self._targets())]
        return not self.exact and all(x.dtype.is_floating_point and x.numel > 1 for x in layouts)

    def _forget_inputs(self) -> None:
        self.arguments = map_leaves(View, lambda view: View(view.layout, None), self.arguments)
        self.computable, self.depth = False, 1

    def _targets(self) -> list[View]:
        return leaves(View, [self.arguments.get(name) for name in self.written])

    def evaluate(self) -> list[torch.UntypedStorage]:
        with _EVALUATING:
            return self._evaluate()

    def _evaluate(self) -> list[torch.UntypedStorage]:
        pending = [self]
        while self.results is None:  # not recursive: the model's own stack may be deep already
            step = pending[-1]
            if Write.effort > _MAX_EFFORT and step.results is None and step._can_be_guessed():
                step._forget_inputs()
            waiting = [source for source in step._inputs() if source.results is None]
            if waiting:
                pending += waiting
            elif pending.pop().results is None:
                step._run()
        return self.results

    def _run(self) -> None:
        old = self._targets()
        # Copies, and one for each storage, because two targets may be views of the same one.
        copies = {(view.step or id(view), view.slot): view.storage().clone() for view in old}
        storages = [copies[view.step or id(view), view.slot] for view in old]
        targets = {id(v): v.layout.over(storage) for v, storage in zip(old, storages, strict=True)}
        fresh = [layout.over(zeroed(layout.nbytes)) for layout in self.fresh]
        computed = self.computable and self._compute(targets, fresh)
        if not computed and self.op is not None:
            layouts = map_leaves(View, lambda view: view.layout, self.arguments)
            # The other targets stay as they were.
            blank = [targets[id(view)] for view in old if view.step is None]
            guess_into([*blank, *fresh], self.op, layouts)
        self.exact = self.exact and computed and all(step.exact for step in self._inputs())
        Write.effort += 0 if self.exact else sum(t.numel() for t in (*fresh, *targets.values()))
        self.results = [*storages, *(tensor.untyped_storage() for tensor in fresh)]
        self.arguments, self.depth = {}, 0

    def _compute(self, targets: dict[int, torch.Tensor], fresh: list[torch.Tensor]) -> bool:
        def read(view: View) -> torch.Tensor:
            return targets[id(view)] if id(view) in targets else view.read()

        try:
            arguments = on_cpu(map_leaves(View, read, self.arguments))
            if self.op is torch.ops.aten.histc.default:  # only CUDA has it for integers
                arguments["self"] = arguments["self"].double()
            result = self.op(**arguments)
            written = {id(target) for target in targets.values()}
            made = [tensor for tensor in leaves(torch.Tensor, result) if id(tensor) not in written]
            for target, tensor in zip(fresh, made, strict=True):
                if target.shape == tensor.shape:  # a CPU kernel's statistics may be shaped its way
                    target.copy_(tensor)
        except (RuntimeError, IndexError, ValueError):  # no CPU kernel, or it refuses guessed input
            return False
        return True


def on_cpu(arguments: dict[str, Any]) -> dict[str, Any]:
    """A call's other arguments, changed to suit the CPU."""
    swaps = {"device": CPU, "pin_memory": None}
    if (generator := arguments.get("generator")) is not None and generator.device != CPU:
        swaps["generator"] = None
    return {name: swaps.get(name, value) for name, value in arguments.items()}


@dataclass(slots=True)
class Contents:
    """What a storage holds. Graphs keep these, as holding a storage changes what autograd does."""

    source: tuple[Write, int] | None = None  # the step that last wrote it, and which result it is


def contents_of(tensor: torch.Tensor) -> Contents:
    return vars(tensor.untyped_storage()).setdefault(_CONTENTS, Contents())


def set_contents(tensor: torch.Tensor, contents: Contents) -> None:
    setattr(tensor.untyped_storage(), _CONTENTS, contents)


def source_of(tensor: torch.Tensor) -> tuple[Write, int] | None:
    contents = getattr(tensor.untyped_storage(), _CONTENTS, None)
    return None if contents is None else contents.source


def set_source(tensor: torch.Tensor, step: Write, slot: int = 0) -> None:
    contents_of(tensor).source = step, slot


def is_exact(tensor: torch.Tensor) -> bool:
    source = source_of(tensor)
    return source[0].exact if source else tensor.is_cpu or tensor.numel() == 0


def view_of(tensor: torch.Tensor) -> View:
    layout = Layout.of(tensor)
    if source := source_of(tensor):
        return View(layout, *source)
    storage = tensor.untyped_storage()
    if tensor.is_cpu:
        snapshot = storage.clone() if storage.nbytes() <= _SNAPSHOT_BYTES else storage
        return View(layout, Write.holding(snapshot, exact=True))
    return View(layout, make_unknown(tensor))


def make_unknown(tensor: torch.Tensor) -> Write:
    """Its whole storage reads as zeros from now on, which count as made up."""
    step = Write(fresh=(Layout((tensor.untyped_storage().nbytes(),), (1,), torch.uint8),))
    set_source(tensor, step)
    return step


def settle(tensor: torch.Tensor) -> None:
    """Put a CPU tensor's values into its own memory, for code that reads that directly."""
    if source := source_of(tensor):
        step, slot = source
        own, values = tensor.untyped_storage(), step.evaluate()[slot]
        shared = Layout((min(own.nbytes(), values.nbytes()),), (1,), torch.uint8)
        shared.over(own).copy_(shared.over(values))
        if step.exact:
            contents_of(tensor).source = None
