"""The memory that kernels run on. It takes new values at the same addresses, and shows damage."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from shapelog._torch import internals
from shapelog._util.trees import leaves, map_leaves
from shapelog.core.ops import traits
from shapelog.core.ops.arguments import is_among
from shapelog.rebuild.bound import Call
from shapelog.rebuild.tensors import assign

_GUARD_BYTES = 4096  # on each side; a multiple of every allocator's alignment
POISON = 0xFF  # a NaN in every float dtype
_STALL_CYCLES = 4_000_000  # about 2 ms


def with_tensors(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    """Arguments that are one tensor stay one tensor."""
    changed: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in changed:
            changed[id(tensor)] = change(tensor)
        return changed[id(tensor)]

    return Call(call.op, map_leaves(Tensor, once, call.arguments))


def updated_tensors(call: Call) -> list[Tensor]:
    """Those that an op may write to. Batch norm's schema does not own up to its statistics."""
    args = call.arguments
    if not args.get("training") or "backward" in str(call.op):
        return call.written()
    return call.written() + leaves(Tensor, [args.get("running_mean"), args.get("running_var")])


def flattened(named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each item of a list gets a name of its own, and None is left out."""
    for name, value in named.items():
        if isinstance(value, tuple | list):
            yield from flattened({f"{name}[{index}]": item for index, item in enumerate(value)})
        elif value is not None:
            yield name, value


def input_name(argument: str) -> str:
    return f"input `{argument}`"


def named_inputs(call: Call) -> dict[str, Tensor]:
    """Its tensors, by how a message names them. One that is passed twice has its first name."""
    named = flattened({input_name(name): value for name, value in call.arguments.items()})
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, value in named:
        if isinstance(value, Tensor):
            first_names.setdefault(id(value), (name, value))
    return dict(first_names.values())


def bytes_of(tensor: Tensor) -> Tensor:
    """All of its storage. Writing to this leaves the tensor's version counter alone."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def laid_out_like(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, *layout)  # type: ignore[call-overload]


def exact_copy(tensor: Tensor) -> Tensor:
    """Unlike `clone`, it keeps gaps, overlaps and the offset."""
    if tensor.layout != torch.strided:
        return tensor.clone()
    return laid_out_like(tensor, bytes_of(tensor).clone().untyped_storage())


def same_bits(one: Tensor, other: Tensor) -> bool:
    """For dense tensors of one shape and dtype. Unlike `torch.equal`, a NaN equals itself."""
    sides = [side.contiguous().view(-1) for side in (one, other)]
    sides = [side.as_strided(side.shape, (1,)).view(torch.uint8) for side in sides]
    if all(side.numel() % 8 == 0 and side.storage_offset() % 8 == 0 for side in sides):
        sides = [side.view(torch.int64) for side in sides]  # eight times fewer comparisons
    return torch.equal(*sides)


class Guarded:
    """A copy of a tensor, between two bands of poison that nothing should write to.

    The band after it is part of its storage, so that torch lets a stray view reach it.
    """

    def __init__(self, like: Tensor) -> None:
        size = like.untyped_storage().nbytes()
        block = torch.empty(size + 2 * _GUARD_BYTES, dtype=torch.uint8, device=like.device)
        self._bands = block[:_GUARD_BYTES], block[_GUARD_BYTES + size :]
        self.content = block[_GUARD_BYTES : _GUARD_BYTES + size].copy_(bytes_of(like))
        self.tensor = laid_out_like(like, block.untyped_storage()[_GUARD_BYTES:])
        self.repair()

    def repair(self) -> None:
        for band in self._bands:
            band.fill_(POISON)

    def is_intact(self) -> bool:
        return int(torch.cat(self._bands).min()) == POISON


class _Slot:
    """One dense input, and the values that it should hold before a call."""

    def __init__(self, values: Tensor, may_be_resized: bool) -> None:
        self.values = values
        self._guard = None if may_be_resized else Guarded(values)
        self.tensor = self._guard.tensor if self._guard else exact_copy(values)
        self._storage = self.tensor.untyped_storage()
        self._content = self._guard.content if self._guard else bytes_of(self.tensor)

    def _has_moved(self) -> bool:
        tensor, values = self.tensor, self.values
        layouts = [(t.shape, t.stride(), t.storage_offset(), t.dtype) for t in (tensor, values)]
        same_memory = tensor.untyped_storage().data_ptr() == self._storage.data_ptr()
        return layouts[0] != layouts[1] or not same_memory

    def restore(self) -> None:
        source = bytes_of(self.values)
        if source.numel() != self._content.numel():  # a workspace, whose size follows the values
            self._guard, self._content = None, source.clone()
            self._storage = self._content.untyped_storage()
        self._content.copy_(source)
        if self._has_moved():
            self.tensor.data = laid_out_like(self.values, self._storage)

    def scramble(self) -> None:
        if self.tensor.is_floating_point():
            self._content.fill_(POISON)

    def has_changed(self) -> bool:
        return self._has_moved() or not same_bits(self._content, bytes_of(self.values))

    def has_overrun(self) -> bool:
        if self._guard is None or self._guard.is_intact():
            return False
        self._guard.repair()
        return True

    def has_changed_padding(self) -> bool:
        """Whether the gaps between its elements were written to."""
        if self._has_moved() or self.tensor.nbytes == self._content.numel():
            return False
        expected = exact_copy(self.values)
        assign(expected, self.tensor.detach())
        return not same_bits(self._content, bytes_of(expected))


class _SparseSlot(_Slot):
    def __init__(self, values: Tensor) -> None:
        self.values, self.tensor, self._guard = values, values.clone(), None

    def restore(self) -> None:
        self.tensor.detach().copy_(self.values)
        if self.tensor.layout == torch.sparse_coo:  # whose copy has new parts
            self.tensor.data = self.values.clone()

    def scramble(self) -> None:
        pass

    def has_changed(self) -> bool:
        sides = [side.detach().to_sparse_coo().coalesce() for side in (self.tensor, self.values)]
        same_places = torch.equal(sides[0].indices(), sides[1].indices())
        return not (same_places and same_bits(sides[0].values(), sides[1].values()))

    def has_changed_padding(self) -> bool:
        return False


class Arena:
    """A call whose tensors stay the same objects, at the same addresses, whatever they hold.

    `call` is what kernels are bound to, both to be checked and to be timed. `values` is never
    shown to a kernel.
    """

    def __init__(
        self, values: Call, only_written: bool = False, overwrites: Collection[str] = ()
    ) -> None:
        """With `only_written`, the inputs that are only read are shared with `values`.

        `overwrites` names the inputs that a kernel may destroy, though the op only reads them.
        """
        self.values = values
        resizes = values.op in traits.REBINDS_SELF or values.op in traits.OUT_VARIANTS
        written = set(map(id, values.written() if only_written else updated_tensors(values)))
        self.slots: dict[str, _Slot] = {}
        for name, tensor in named_inputs(values).items():
            if only_written and id(tensor) not in written:
                continue
            if tensor.layout != torch.strided:
                self.slots[name] = _SparseSlot(tensor)
                continue
            may_be_resized = id(tensor) in written and (resizes or not tensor.numel())
            self.slots[name] = _Slot(tensor, may_be_resized and not _fits(values, tensor))
        live = {id(slot.values): slot.tensor for slot in self.slots.values()}
        self.call = with_tensors(values, lambda tensor: live.get(id(tensor), tensor))
        self.written = [name for name, slot in self.slots.items() if id(slot.values) in written]
        given = [value for name, value in values.arguments.items() if is_among(name, overwrites)]
        spare = set(map(id, leaves(Tensor, given))) - written
        self.spare = [name for name, slot in self.slots.items() if id(slot.values) in spare]

    def load(self, values: Call) -> None:
        self.values = values
        for name, tensor in named_inputs(values).items():
            self.slots[name].values = tensor
        self.restore()

    def restore(self) -> None:
        for slot in self.slots.values():
            slot.restore()

    def restore_written(self) -> None:
        """Undo a call of an in-place op, or of a kernel that reuses its inputs' memory."""
        for name in (*self.written, *self.spare):
            self.slots[name].restore()

    def delay_inputs(self) -> None:
        """On a GPU, the values arrive late: a stream that does not wait for ours reads NaNs."""
        on_gpu = [slot for slot in self.slots.values() if slot.tensor.is_cuda]
        if on_gpu:
            for slot in on_gpu:
                slot.scramble()
            torch.cuda.synchronize()
            internals.stall_gpu(_STALL_CYCLES)
            for slot in on_gpu:
                slot.restore()

    def holds(self, tensor: Tensor) -> bool:
        """Whether a dense tensor is a view of one of the inputs."""
        dense = (slot.tensor for slot in self.slots.values() if slot.tensor.layout == torch.strided)
        address = tensor.untyped_storage().data_ptr()
        return any(address == own.untyped_storage().data_ptr() for own in dense)


def _fits(call: Call, out: Tensor) -> bool:
    """Whether an `out=` tensor surely has the result's size already."""
    return call.op not in traits.REBINDS_SELF and out.numel() > 1
