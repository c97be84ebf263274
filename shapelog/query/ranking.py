"""Which signatures matter most, by their time in the models: measured, or else estimated."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog._util.errors import ShapeLogError
from shapelog._util.globs import split_list
from shapelog._util.shards import take_shard
from shapelog._util.spelling import setting
from shapelog._util.text import percent, plural
from shapelog.core.caveats import Caveat
from shapelog.core.ops import op_matcher
from shapelog.costmodel.calls import Array
from shapelog.query.calls import CallStats, CallTable, greatest_first
from shapelog.query.select import is_id
from shapelog.store.columns import lists_hold

# A signature, with the share of the whole that it and those before it make up.
Ranked = tuple[CallStats, float | None]


@dataclass(frozen=True)
class Ranking:
    """Signatures in the order of some total."""

    calls: CallTable  # the greatest first
    running: Array  # the weight of each, together with those before it
    total: float  # which also counts any that were cut off the end

    @classmethod
    def of(cls, calls: CallTable, weights: Array) -> "Ranking":
        order = greatest_first(weights)
        running = np.cumsum(weights[order], dtype=float)
        return cls(calls.take(order), running, float(running[-1]) if len(calls) else 0)

    def first(self, count: int | None) -> "Ranking":
        return Ranking(self.calls[:count], self.running[:count], self.total)

    def __len__(self) -> int:
        return len(self.calls)

    def __iter__(self) -> Iterator[Ranked]:
        for stats, part in zip(self.calls, self.running.tolist(), strict=True):
            yield stats, part / self.total if self.total else None


def ranked(calls: CallTable, by: str) -> Ranking:
    """By their total `time`, `calls`, `flops` or `bytes`."""
    if by == "time":
        return Ranking.of(calls, calls.time_shares)
    return Ranking.of(calls, calls.counts if by == "calls" else calls.counts * calls.cost(by))


@dataclass(frozen=True)
class Choice:
    """The signatures to work on, and notes on what was left out."""

    calls: list[CallStats]  # the most important first
    notes: list[str]


def choose(
    calls: CallTable,
    ops: str,
    top: int | None = None,
    cover: float | None = None,
    shard: str | None = None,
) -> Choice:
    """The most important signatures, and of those one shard."""
    chosen, notes = most_important(calls, ops, top, cover)
    return Choice(take_shard(chosen.calls, shard), notes)


def most_important(
    calls: CallTable, ops: str, top: int | None, cover: float | None
) -> tuple[Ranking, list[str]]:
    """At most `top` of the fewest that `cover` a share of the time, and notes for the user."""
    if cover is not None and not 0 < cover <= 1:
        raise ShapeLogError(
            f"{setting('cover')} is {cover:g}; give a share above 0 and up to 1, such as 0.95"
        )
    candidates = _worth_tuning(calls, ops)
    shares = candidates.time_shares
    # If none launches a kernel, their time is the host's, so it goes by calls.
    ranking = Ranking.of(candidates, shares if shares.any() else candidates.counts)
    notes = []
    for family, cause in (("view", "run no kernel"), ("collective", "need other GPUs")):
        is_one = pc.equal(calls.rows["family"], family)
        if count := calls.any_row(is_one).sum() - candidates.any_row(is_one).sum():
            notes.append(f"left out {plural(count, family)}, as they {cause}; name `{family}` too")
    chosen = ranking
    if cover is not None:
        if candidates.any_row(lists_hold(calls.rows["caveats"], [Caveat.INCOMPLETE])).any():
            notes.append("some of a trace's GPU time is in no row of the log, and so in no share")
        if cover < 1:
            chosen = ranking.first(1 + int(np.searchsorted(ranking.running, cover * ranking.total)))
    chosen = chosen.first(top)
    if len(chosen) < len(ranking) and (
        unpriced := candidates.any_row(calls.times.is_unpriced).sum()
    ):
        notes.append(f"ranked {plural(unpriced, 'unpriced signature')} by memory traffic alone")
    if chosen and (len(chosen) < len(ranking) or cover is not None):
        share_of_calls = percent(chosen.calls.counts.sum(), candidates.counts.sum())
        share_of_time = percent(chosen.running[-1], ranking.total)
        notes.append(
            f"{len(chosen):,} of {plural(len(ranking), 'signature')} cover "
            f"{share_of_time} of {_kind_of_time(candidates)} time and {share_of_calls} of calls"
        )
    return chosen, notes


def _kind_of_time(calls: CallTable) -> str:
    """What their shares rest on, as an adjective."""
    is_measured = calls.times.is_measured[calls.main_rows[calls.time_shares != 0]]
    if not is_measured.any():
        return "estimated"
    return "measured" if is_measured.all() else "measured or estimated"


def _worth_tuning(calls: CallTable, ops: str) -> CallTable:
    """Views and collectives stay only where OPS asks for them, or selects nothing else."""
    rows = calls.rows
    terms = [term for term in split_list(ops) if term != "all" and "*" not in term]
    stays = pc.invert(pc.is_in(rows["family"], pa.array(["view", "collective"])))
    if terms:
        named = filter(op_matcher(",".join(terms)), pc.unique(rows["op"]).to_pylist())
        stays = pc.or_(stays, pc.is_in(rows["op"], pa.array(named, pa.string())))
    for start in filter(is_id, terms):
        stays = pc.or_(stays, pc.starts_with(rows["id"], start))
    return calls.take(calls.any_row(stays)) or calls
