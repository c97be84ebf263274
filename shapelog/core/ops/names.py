"""The OPS language: overloads, ops, families, globs and `all`, separated by commas."""

import functools
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

from shapelog._util.errors import ShapeLogError, unknown
from shapelog._util.globs import split_list
from shapelog.core.ops.families import FAMILIES, family_of, family_record
from shapelog.core.ops.regions import is_region, names_regions


def packet_of(op: str) -> str:
    """`aten.mm.default` gives `aten.mm`."""
    return ".".join(op.split(".")[:2])


def bare_name(op: object) -> str:
    """`aten.add_.Tensor`, as text or as torch's overload, gives `add_`."""
    return str(op).split(".")[1]


def _terms(ops: str) -> list[str]:
    terms = split_list(ops)
    if not terms:
        raise ShapeLogError("no op given; name one such as aten.mm, a family such as gemm, or all")
    return [term.removeprefix("torch.ops.").replace("::", ".") for term in terms]


def _spellings(op: str) -> tuple[str, ...]:
    packet = packet_of(op)
    return op, packet, op.partition(".")[2], packet.partition(".")[2]


def _matches(term: str, op: str) -> bool:
    if is_region(op) and not names_regions(term):
        return False
    if term == "all" or term == family_of(op):
        return True
    return any(fnmatchcase(spelling, term) for spelling in _spellings(op))


def op_matcher(ops: str) -> Callable[[str], bool]:
    """A test of whether OPS names a given overload."""
    terms = _terms(ops)
    return functools.cache(lambda op: any(_matches(term, op) for term in terms))


def select_ops(ops: str, available: Collection[str], hint: str = "") -> list[str]:
    """The overloads in `available` that OPS names. A term that names nothing is an error."""
    selected: set[str] = set()
    for term in _terms(ops):
        found = {op for op in available if _matches(term, op)}
        if not found and term not in (*FAMILIES, "all"):
            packets = sorted({packet_of(op) for op in available})
            if "." not in term:
                packets = [packet.removeprefix("aten.") for packet in packets]
            elif term.count(".") > 1:
                packets = sorted(available)
            raise unknown("op", term, [*packets, *FAMILIES], hint)
        selected |= found
    return sorted(selected)


def related_ops(selected: Iterable[str], available: Iterable[str]) -> dict[str, list[str]]:
    """By family, the ops that do the same kind of work as the selected ones but were left out."""
    chosen = {packet_of(op) for op in selected if not is_region(op)}
    families = {family_of(packet) for packet in chosen if family_record(packet).flops}
    left_out = sorted({packet_of(op) for op in available} - chosen)
    related = {f: [op for op in left_out if family_of(op) == f] for f in sorted(families)}
    return {family: packets for family, packets in related.items() if packets}


def op_text(op: object) -> str:
    """An op or its name, as OPS. A `torch.library.custom_op` prints as `<CustomOpDef(lib::op)>`."""
    return str(op).removeprefix("<CustomOpDef(").removesuffix(")>")
