"""Whether a run fits in a card's memory. docs/estimate.md says what each allowance rests on."""

from shapelog.core.cards import Card

_LEFT_BY_DRIVER = 0.98  # of a card's nominal memory
_OUTSIDE_ALLOCATOR_BYTES = 2**30  # the CUDA context, and libraries' own buffers and workspaces
# Simulated peaks of Llama-3-8B were 13 to 17% below the memory that real runs had reserved.
RESERVED_PER_ALLOCATED = 1 / 0.85


def usable_bytes(card: Card) -> int:
    """The most that torch's allocator can reserve on it."""
    return int(card.gib * 2**30 * _LEFT_BY_DRIVER) - _OUTSIDE_ALLOCATOR_BYTES


def fits(card: Card, peak_bytes: int | None, reserved_bytes: int | None) -> bool | None:
    """None if neither is known. Unknown reserved memory is taken to be as in measured runs."""
    if reserved_bytes is not None:
        return max(reserved_bytes, peak_bytes or 0) <= usable_bytes(card)
    if peak_bytes is not None:
        return peak_bytes * RESERVED_PER_ALLOCATED <= usable_bytes(card)
    return None
