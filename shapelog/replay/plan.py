"""Which signatures to replay, in which order, and what each will cost."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shapelog.errors import ShapeLogError
from shapelog.names import split_list
from shapelog.ops import count_flops, named_sizes, op_matcher
from shapelog.signature import Signature
from shapelog.store.select import Tally, is_id
from shapelog.text import percent, plural
from shapelog.workers.shards import take_shard

# Seconds per call, FLOP/s and bytes/s of a typical device. They only rank calls.
_NOMINAL = {"cuda": (5e-6, 200e12, 1.5e12), "cpu": (2e-6, 50e9, 10e9)}
_TELLING_FLOPS = 10**7  # a smaller call's time says little about the device's rate


def importance(tally: Tally) -> float:
    """Its estimated seconds in the models, on the kind of device that recorded it."""
    overhead, flop_rate, byte_rate = _NOMINAL.get(tally.signature.device, _NOMINAL["cpu"])
    moved = tally.bytes
    if moved is None:  # a lookup reads about as much as it writes
        moved = 2 * sum(t.numel * t.itemsize for t in tally.signature.output_tensors)
    return tally.count * (overhead + max((tally.flops or 0) / flop_rate, moved / byte_rate))


@dataclass(frozen=True)
class Choice:
    tallies: list[Tally]  # the most important first
    notes: list[str]


def choose(
    tallies: Sequence[Tally],
    ops: str,
    top: int | None = None,
    cover: float | None = None,
    shard: str | None = None,
) -> Choice:
    if cover is not None and not 0 < cover <= 1:
        raise ShapeLogError(f"--cover is {cover:g}; give a share above 0 and up to 1, such as 0.95")
    ranked = sorted(without_views(tallies, ops), key=importance, reverse=True)
    notes = []
    if views := len(tallies) - len(ranked):
        notes.append(f"left out {plural(views, 'view')}, as they run no kernel; add `view` to OPS")
    running = list(itertools.accumulate(map(importance, ranked)))
    needed = len(ranked)
    if cover is not None and ranked:
        needed = 1 + next(i for i, part in enumerate(running) if part >= cover * running[-1])
    chosen = ranked[:needed][:top]
    if chosen and (len(chosen) < len(ranked) or cover is not None):
        calls = percent(sum(t.count for t in chosen), sum(t.count for t in ranked))
        time = percent(running[len(chosen) - 1], running[-1])
        notes.append(
            f"{len(chosen):,} of {plural(len(ranked), 'signature')} cover "
            f"{time} of estimated time and {calls} of calls"
        )
    return Choice(take_shard(chosen, shard), notes)


def without_views(tallies: Sequence[Tally], ops: str) -> list[Tally]:
    """Views stay only where OPS asks for them by name or id, or selects nothing else."""
    terms = [term for term in split_list(ops) if term != "all" and "*" not in term]
    named = op_matcher(",".join(terms)) if terms else lambda _: False
    kept = [
        tally
        for tally in tallies
        if tally.family != "view"
        or named(tally.signature.op)
        or tally.signature.id.startswith(tuple(filter(is_id, terms)))
    ]
    return kept or list(tallies)


class Pace:
    """Estimates how long a call takes here: from a small product at first, then from its like."""

    def __init__(self, device: str, probe: Callable[[str, bool, bool], float]) -> None:
        self._probe = probe  # FLOP/s, from a dtype and whether each operand is transposed
        self._byte_rate = 2e11 if device == "cuda" else 2e9
        self._rates: dict[tuple, float] = {}

    def _kind(self, signature: Signature) -> tuple:
        sizes = named_sizes(signature)
        form = (
            signature.input_tensors[0].dtype,
            sizes.get("trans_a", False),
            sizes.get("trans_b", True),
        )
        return signature.op, sizes.get("groups", 1) != 1, *form

    def call_seconds(self, signature: Signature) -> float:
        seconds = signature.footprint / self._byte_rate
        if (flops := count_flops(signature) or 0) >= _TELLING_FLOPS:
            kind = self._kind(signature)
            seconds = max(seconds, flops / (self._rates.get(kind) or self._probe(*kind[2:])))
        return seconds

    def learn(self, signature: Signature, seconds: float) -> None:
        if (flops := count_flops(signature) or 0) >= _TELLING_FLOPS:
            self._rates[self._kind(signature)] = flops / seconds
