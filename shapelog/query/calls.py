"""The distinct signatures of some rows, as columns. One is decoded only when it is asked for."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog.core.caveats import Caveat
from shapelog.core.ops.cost import Costs
from shapelog.core.signature import Signature
from shapelog.costmodel.calls import Array
from shapelog.costmodel.shares import RowTimes, counts_per_step
from shapelog.store.columns import take_rows
from shapelog.store.derive import parse_call

_ROWS_AT_ONCE = 2048  # that are held as Python objects


class RunSizes(NamedTuple):
    """What tells one run of a model from another."""

    model: str
    batch_size: int | None
    seq_len: int | None
    tp: int | None
    gpu: str | None


@dataclass
class CallStats:
    """One distinct signature, summed over the selected rows."""

    signature: Signature
    family: str
    flops: int | None
    bytes: int | None
    calls_by_model: Counter[str] = field(default_factory=Counter)
    caveats: set[str] = field(default_factory=set)
    simulated: bool = False  # whether any of its calls come from a simulated run
    user_costs: Mapping[str, Any] = field(default_factory=dict)  # what a `cost_rule` gave
    time_share: float = 0.0  # of the selection's time, with each model counting equally
    main_run: RunSizes | None = None  # the one that gives it most of that share
    card: str | None = None  # that run's, or the one asked for; None for a CPU
    estimated_us: float | None = None  # of one call, on that card
    measured_us: float | None = None  # the mean of one call, if a trace measured it
    is_timed_by_measurement: bool = False  # whether `time_share` rests on that
    count_per_step: float = 0.0  # its calls in one step of each run, which is what times count
    step_us: float = 0.0  # the estimated time of those calls
    in_training: bool = False  # whether it is a forward call of a run that trains

    @property
    def count(self) -> int:
        return self.calls_by_model.total()

    @property
    def models(self) -> list[str]:
        """Those that call it most come first."""
        return [model for model, _ in self.calls_by_model.most_common()]

    @property
    def costs(self) -> Costs:
        return Costs(self.signature, self.user_costs)

    def facts(self) -> dict[str, Any]:
        """What every table of signatures starts from."""
        signature = self.signature
        return {
            "id": signature.id,
            "op": signature.op,
            "signature": str(signature),
            "count": self.count,
            "models": self.models,
            "family": self.family,
            "flops": self.flops,
            "bytes": self.bytes,
            "simulated": self.simulated,
            "caveats": sorted(self.caveats),
            "mask": signature.mask,
        }

    def with_sizes(self, record: dict[str, Any]) -> dict[str, Any]:
        """`record` and the named sizes. A user's size cannot displace a key of the same name."""
        return record | {name: n for name, n in self.costs.sizes.items() if name not in record}


class _StoredCallStats(CallStats):
    """Takes a function in place of its signature, since parsing is slow and few are ever shown."""

    _signature: Signature | Callable[[], Signature]

    @property
    def signature(self) -> Signature:
        if not isinstance(self._signature, Signature):
            self._signature = self._signature()
        return self._signature

    @signature.setter
    def signature(self, source: Signature | Callable[[], Signature]) -> None:
        self._signature = source


_COLUMNS = (
    *("id", "op", "args", "user_costs", "family", "flops", "bytes", "count"),
    *("steps", "count_per_step", "run", "phase"),
    *("caveats", "device", "execution", "measured_us", *RunSizes._fields),
)


@dataclass(frozen=True, eq=False)
class CallTable(Sequence[CallStats]):
    """Signatures in some order. Each pass over it decodes them afresh, and keeps none."""

    path: Path
    rows: pa.Table
    times: RowTimes
    members: Array  # the places of the rows, with those of one signature side by side
    starts: Array  # for each signature, where its rows begin in `members`
    ends: Array
    training_runs: Set[str] = frozenset()

    @classmethod
    def of(cls, path: Path, rows: pa.Table, times: RowTimes) -> "CallTable":
        """The most called first, and those that are called equally often by id."""
        ids, id_codes = _ranks(rows["id"])
        masks, mask_codes = _ranks(masks_of(path, rows))
        keys = id_codes * masks + mask_codes
        members = np.argsort(keys, kind="stable")
        bounds = np.flatnonzero(np.diff(keys[members], prepend=-1, append=ids * masks))
        calls = cls(
            path,
            rows.select([*_COLUMNS, *{"signature"} & {*rows.column_names}]),
            times,
            members,
            bounds[:-1],
            bounds[1:],
        )
        return calls.take(greatest_first(calls.counts))

    def take(self, chosen: Array | slice) -> "CallTable":
        return replace(self, starts=self.starts[chosen], ends=self.ends[chosen])

    @property
    def counts(self) -> Array:
        return self._reduced(np.add, self.rows["count"].to_numpy())

    @property
    def counts_per_step(self) -> Array:
        """The calls of each in one step of every run."""
        return self._reduced(np.add, counts_per_step(self.rows))

    @property
    def time_shares(self) -> Array:
        return self._reduced(np.add, self.times.shares)

    @property
    def first_rows(self) -> Array:
        return self.members[self.starts]

    @property
    def main_rows(self) -> Array:
        """For each signature, the place of the row that gives it most of its share of the time."""
        order = greatest_first(self.times.shares)
        return order[self._reduced(np.minimum, np.argsort(order))]

    def cost(self, column: str) -> Array:
        """The `flops` or `bytes` of one call of each, or 0 where they are unknown."""
        costs = self.rows[column].fill_null(0).to_numpy()
        return costs[self.costed_rows].astype(float)

    @property
    def costed_rows(self) -> Array:
        """For each signature, the place of a row that holds its own rule's costs, if any does."""
        has_rule = pc.greater(pc.binary_length(self.rows["user_costs"]), 0).fill_null(False)
        return self._rows(preferring=has_rule.to_numpy())

    def rows_and_owners(self) -> tuple[Array, Array]:
        """The places of these signatures' rows, and which signature each belongs to."""
        return self._places()[0], np.repeat(np.arange(len(self)), self.ends - self.starts)

    def any_row(self, holds: pa.ChunkedArray | Array) -> Array:
        """Whether each signature has a row for which this holds."""
        return self._reduced(np.logical_or, np.asarray(holds))

    def are_of_family(self, family: str) -> Array:
        return self.any_row(pc.equal(self.rows["family"], family))

    def _rows(self, preferring: Array) -> Array:
        """For each signature, the place of its first preferred row, or else of its first."""
        count = self.rows.num_rows
        return self._reduced(np.minimum, np.arange(count) + count * ~preferring) % max(count, 1)

    def _places(self) -> tuple[Array, Array]:
        """The places of these signatures' rows, and where each signature begins among them."""
        lengths = self.ends - self.starts
        beginnings = np.cumsum(lengths) - lengths
        steps = np.arange(lengths.sum()) + np.repeat(self.starts - beginnings, lengths)
        return self.members[steps], beginnings

    def _reduced(self, combine: np.ufunc, values: Array) -> Array:
        """From a value for each row, one for each signature."""
        places, beginnings = self._places()
        return combine.reduceat(values[places], beginnings)

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, index: int) -> CallStats: ...
    @overload
    def __getitem__(self, index: slice) -> "CallTable": ...
    def __getitem__(self, index: int | slice) -> "CallStats | CallTable":
        if isinstance(index, slice):
            return self.take(index)
        return next(iter(self.take(np.array([index]))))

    def __iter__(self) -> Iterator[CallStats]:
        batches = np.cumsum(self.ends - self.starts) // _ROWS_AT_ONCE
        for chosen in np.split(np.arange(len(self)), np.flatnonzero(np.diff(batches)) + 1):
            yield from self.take(chosen)._decoded()

    def _decoded(self) -> Iterator[CallStats]:
        places, beginnings = self._places()
        rows = take_rows(self.rows, places).to_pylist()
        for row, place in zip(rows, places.tolist(), strict=True):
            row["place"] = place
        ends = beginnings + self.ends - self.starts
        for start, end, share in zip(beginnings, ends, self.time_shares.tolist(), strict=True):
            stats = self._summed(rows[start:end])
            stats.time_share = share
            yield stats

    def _summed(self, rows: list[dict[str, Any]]) -> CallStats:
        # Rows of one id can differ in their value summaries, and a failed call's reproduce it.
        shown = next((row for row in rows if Caveat.FAILED in (row["caveats"] or ())), rows[0])
        costed = next((row for row in rows if row["user_costs"]), rows[0])
        source = functools.partial(
            signature_of, self.path, shown["op"], shown["args"], shown["device"]
        )
        stored = costed["family"], costed["flops"], costed["bytes"]
        stats = _StoredCallStats(source, *stored)  # type: ignore[arg-type]
        if costed["user_costs"]:
            costs = parse_call(self.path, shown["op"], shown["args"], costed["user_costs"])
            stats.user_costs = costs.given
        for row in rows:
            stats.calls_by_model[row["model"]] += row["count"]
            mean = row["count"] / max(row["steps"] or 1, 1)
            calls = mean if row["count_per_step"] is None else row["count_per_step"]
            stats.count_per_step += calls
            stats.step_us += calls * float(self.times.estimated_us[row["place"]])
            stats.caveats.update(row["caveats"] or ())
            stats.simulated |= row["execution"] == "simulated"
            stats.in_training |= row["phase"] == "forward" and row["run"] in self.training_runs
        self._add_times(stats, rows)
        return stats

    def _add_times(self, stats: CallStats, rows: list[dict[str, Any]]) -> None:
        times = self.times
        main = max(rows, key=lambda row: times.shares[row["place"]])
        stats.main_run = RunSizes(*(main[name] for name in RunSizes._fields))
        stats.card = times.cards[main["place"]]
        stats.estimated_us = float(times.estimated_us[main["place"]])
        stats.is_timed_by_measurement = bool(times.is_measured[main["place"]])
        measured = [row for row in rows if row["measured_us"] is not None]
        if calls := sum(row["count"] for row in measured):
            stats.measured_us = sum(row["count"] * row["measured_us"] for row in measured) / calls


def greatest_first(weights: Array) -> Array:
    """The order that sorts them so. Equal ones keep theirs."""
    return np.argsort(-weights, kind="stable")


def masks_of(path: Path, rows: pa.Table) -> pa.ChunkedArray:
    """Each row's kind of attention mask, or "". Calls of one id are apart if these differ."""
    attends = pc.equal(rows["family"], "sdpa")
    calls = rows.select(["op", "args"]).filter(attends).to_pydict()

    @functools.cache
    def mask(op: str, args: str) -> str:
        return ('"mask":{' in args and parse_call(path, op, args, None).signature.mask) or ""

    found = pa.array(map(mask, calls["op"], calls["args"]), pa.string())
    blank = pa.repeat("", rows.num_rows)
    return pa.chunked_array([pc.replace_with_mask(blank, attends.combine_chunks(), found)])


def _ranks(column: pa.ChunkedArray) -> tuple[int, Array]:
    """How many distinct texts it has, and each row's place among them once they are sorted."""
    encoded = column.combine_chunks().dictionary_encode()
    ranks = np.argsort(pc.sort_indices(encoded.dictionary).to_numpy())
    return len(ranks), ranks[encoded.indices.to_numpy()]


def signature_of(path: Path, op: str, args: str, device_of_run: str | None) -> Signature:
    """A row's signature, marked if it is a CPU call of a run on a GPU."""
    signature = parse_call(path, op, args, None).signature
    if device_of_run == "cuda" and signature.device == "cpu":
        return replace(signature, host_side=True)
    return signature
