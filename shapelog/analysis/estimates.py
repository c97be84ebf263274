"""How long each run keeps a GPU busy, whether it fits, and what faster kernels would gain."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc

from shapelog._util.errors import ShapeLogError
from shapelog._util.globs import split_list
from shapelog._util.spelling import setting
from shapelog._util.text import plural
from shapelog.analysis.speedups import parse_speedups, row_speedups
from shapelog.core.cards import Card, card_named, find_card, short_name
from shapelog.core.caveats import Bearing, Caveat, bearing_on
from shapelog.core.run import OPS_MARK, Compilation
from shapelog.costmodel import memory
from shapelog.costmodel.calls import Array, codes
from shapelog.costmodel.constants import fitted_key, interval
from shapelog.costmodel.step import tokens_per_gpu
from shapelog.query.notes import caveat_notes, caveats_by_run, runs_of, some_runs, unpriced_notes
from shapelog.query.select import Selected, Selection, select, selection_of
from shapelog.query.statuses import failed_runs, failure_notes
from shapelog.store.places import locate

if TYPE_CHECKING:
    import pandas as pd

_GUESS_FACTOR = 3  # how far off the time of an op without a rule is taken to be
_NOTABLE_SHARE = 0.01
_NAMING_COLUMNS = ("mode", "batch_size", "seq_len", "tp")
_MEMORY_COLUMNS = ("gpu_peak_bytes", "gpu_reserved_bytes")
_RUN_COLUMNS = (
    *_NAMING_COLUMNS,
    *_MEMORY_COLUMNS,
    *Compilation._fields,
    *("dtype", "precision", "steps", "gpu", "execution"),
)

# What a note says of the runs that it applies to. `{}` stands for those runs.
_TRAINING = "the estimate's interval is wide for {}, as the cost model saw no training step"
_DATASHEET = "the interval is wide for {} on a card that is known only by its datasheet"
_LACKS_DTYPE = "a card has no rate for the dtype of some GEMMs in {}, so they get its bf16 rate"
_LAUNCH_BOUND = (
    "warning: the host's launches, not the kernels, would bound {}; CUDA graphs or a larger "
    "batch would help"
)
_NO_PEAK = "the peak memory is unknown for {}; a new harvest or recording on a GPU stores it"
_NO_RESERVED = (
    "the reserved memory is unknown for {}, so `fits` takes it to be "
    f"{memory.RESERVED_PER_ALLOCATED - 1:.0%} above the peak"
)
_CACHED = (
    "only the memory that was reserved on another card keeps {} from fitting; torch may reserve "
    "less on a smaller card, so record it on that one"
)
_GUESSED = "the interval is wide for {}: some ops have no rule, and go by their tensors alone"
_NO_STEPS = "no step was seen in {}, so the time is that of the whole log"
_OUTSIDE_STEPS = "the time of {} leaves out the calls outside its steps, such as set-up"
_OTHER_DEVICE = "torch may pick other ops for {} on a card other than the one in the log"
_PIPELINE = "{} is one stage of a pipeline, whose waits for other stages are not in the wall time"
_NETWORK = "the links between nodes are priced by their datasheet alone in {}"
_NO_CARD = "left out {} with no known card; name one to estimate on"


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Of one run on one card. Its fields are the keys of `--json`."""

    run: str
    model: str
    mode: str | None
    dtype: str | None  # that it ran in, which need not be the one asked for
    batch_size: int | None
    seq_len: int | None
    tp: int | None
    card: str
    steps: int  # that the log holds; the times and launches are those of one
    time_us: float
    low_us: float
    high_us: float
    comm_us: float  # in collectives, which `time_us` leaves out
    wall_us: float
    tokens_per_s: float | None  # for each GPU
    mfu: float | None  # as a share of the card's bf16 rate
    by_family: dict[str, float]  # the greatest first
    unpriced: list[str]  # the ops of which only the traffic is counted, the greatest first
    gpu_peak_bytes: int | None
    gpu_reserved_bytes: int | None
    fits: bool | None
    launches: int
    launch_bound: bool | None
    compile_seconds: float | None
    graph_breaks: int | None
    recompiles: int | None
    caveats: list[str]
    speedup: float | None  # None unless one was asked about

    @property
    def is_whole(self) -> bool:
        """Whether its time leaves none of the step's work out."""
        lacks_calls = OPS_MARK in self.run or bearing_on(self.caveats, Bearing.LACKS_CALLS)
        return not lacks_calls and not self.unpriced

    def record(self) -> dict[str, Any]:
        record = dataclasses.asdict(self)
        if self.speedup is None:
            del record["speedup"]
        return record


class _Estimator:
    """Estimates the runs of one selection, and gathers what must be said about them."""

    def __init__(self, selected: Selected, speedups: Array | None) -> None:
        self._selected, self._speedups = selected, speedups
        rows = selected.rows
        self._counts, self._logged_counts = selected.counts_per_step, rows["count"].to_numpy()
        self._ops, self._op_places = codes(rows["op"])
        self._families, self._family_places = codes(rows["family"])
        self._trains = pc.equal(rows["phase"], "backward").fill_null(False).to_numpy()
        self._guessed = selected.workload.guessed
        self._unpriced = selected.workload.unpriced & (self._counts > 0)
        self._caveats = caveats_by_run(rows)
        self._priced: dict[Card, tuple[Array, Array]] = {}
        self.runs_by_note: dict[str, dict[str, str]] = defaultdict(dict)  # each run's model

    def estimate(self, run: dict[str, Any], places: Array, card: Card) -> Estimate:
        """`places` are those of the run's rows."""
        workload = self._selected.workload
        if card not in self._priced:
            self._priced[card] = workload.time_us(card), workload.lacks_dtype(card)
        each_us, lacks_dtype = self._priced[card]
        counts, steps = self._counts[places], workload.steps
        all_times = each_us[places] * counts
        times = all_times * ~steps.communicates[places]
        host_us, device_us = (
            float(steps.host_us[places] @ counts),
            steps.device_us(places, all_times),
        )
        wall_us = max(host_us, device_us)
        time_us, guessed_us = float(times.sum()), float(times[self._guessed[places]].sum())
        family_us = np.bincount(self._family_places[places], times)
        training = run["mode"] == "train" or bool(self._trains[places].any())
        low, high = interval(card, training)
        launches = round(self._counts[places][workload.launches[places]].sum())
        unpriced = self._unpriced[places]
        op_us = np.bincount(self._op_places[places][unpriced], all_times[unpriced])
        caveats = self._caveats.get(run["run"], [])
        is_partial = Caveat.PARTIAL in caveats
        is_pipeline = steps.passes_between_stages[places].any()
        lacks_calls = OPS_MARK in run["run"] or bearing_on(caveats, Bearing.LACKS_CALLS)
        has_rates = self._selected.has_all_calls and wall_us and not (lacks_calls or is_pipeline)
        tokens = has_rates and tokens_per_gpu(run, workload.calls, places, counts)
        peak_flops = card.tflops["bf16"] * 1e6 * wall_us
        speedup = None
        if self._speedups is not None:
            speedup = time_us / float((times / self._speedups[places]).sum()) if time_us else 1.0
        found = Estimate(
            **{name: run[name] for name in ("run", "model", *_NAMING_COLUMNS, *_MEMORY_COLUMNS)},
            **{name: run[name] for name in Compilation._fields},
            dtype=run["precision"] or run["dtype"],
            steps=run["steps"] or 1,
            card=short_name(card),
            time_us=time_us,
            low_us=low * (time_us - guessed_us + guessed_us / _GUESS_FACTOR),
            high_us=high * (time_us - guessed_us + guessed_us * _GUESS_FACTOR),
            comm_us=float((all_times - times).sum()),
            wall_us=wall_us,
            tokens_per_s=float(tokens / wall_us * 1e6) if tokens else None,
            mfu=steps.useful_flops(places, counts) / peak_flops if has_rates else None,
            by_family=_greatest_first(self._families, family_us),
            unpriced=list(_greatest_first(self._ops, op_us)),
            fits=None if is_partial else run_fits(run, card),
            launches=launches,
            launch_bound=None if is_partial else host_us > device_us,
            caveats=caveats,
            speedup=speedup,
        )
        peak, reserved = found.gpu_peak_bytes, found.gpu_reserved_bytes
        is_elsewhere = card != card_named(run["gpu"]) and card.name != run["gpu"]
        applies = {
            _TRAINING: training,
            _DATASHEET: fitted_key(card) is None,
            _LACKS_DTYPE: lacks_dtype[places].any(),
            _LAUNCH_BOUND: found.launch_bound,
            _NO_PEAK: peak is None and reserved is None,
            _NO_RESERVED: found.fits is not None and reserved is None,
            _CACHED: is_elsewhere and found.fits is False and memory.fits(card, peak, None),
            _GUESSED: guessed_us > _NOTABLE_SHARE * time_us,
            _NO_STEPS: not run["steps"] and run["mode"] is None,
            _OUTSIDE_STEPS: (self._logged_counts[places] > 0)[self._counts[places] == 0].any(),
            _OTHER_DEVICE: is_elsewhere,
            _PIPELINE: is_pipeline,
            _NETWORK: workload.crosses_nodes[places].any(),
        }
        for note in filter(applies.get, applies):
            self.runs_by_note[note][run["run"]] = run["model"]
        return found


def _greatest_first(names: list[str], times_us: Array) -> dict[str, float]:
    order = np.argsort(-times_us)
    return {names[place]: float(times_us[place]) for place in order if times_us[place]}


def run_fits(run: dict[str, Any], card: Card) -> bool | None:
    """A whole run that a real card held needs no allowance to fit on that card."""
    fits = memory.fits(card, run["gpu_peak_bytes"], run["gpu_reserved_bytes"])
    was_held = run["execution"] == "real" and card == card_named(run["gpu"])
    return fits if fits is None else fits or was_held


def estimate_runs(
    selected: Selected,
    cards: Sequence[Card],
    factors: Mapping[str, float],
    results: Path | None,
) -> tuple[list[Estimate], list[str]]:
    """Each run on each of `cards`, or on its own if there are none; and notes for the user."""
    speedups, notes = row_speedups(selected, factors, results)
    estimator = _Estimator(selected, speedups)
    _, run_places = codes(selected.rows["run"])
    by_run, ends = np.argsort(run_places, kind="stable"), np.cumsum(np.bincount(run_places))
    places = np.split(by_run, ends)[:-1]  # of each run's rows; the last part is empty
    runs = runs_of(selected.rows, *_RUN_COLUMNS)
    estimates = []
    for place, run in sorted(enumerate(runs), key=lambda pair: _listing_order(pair[1])):
        own = card_named(run["gpu"])
        if not cards and own is None:
            estimator.runs_by_note[_NO_CARD][run["run"]] = run["model"]
        for card in cards or filter(None, [own]):
            estimates.append(estimator.estimate(run, places[place], card))
    if runs and not estimates:
        found = next(filter(None, (run["gpu"] for run in runs)), None)
        cause = f"the rates of the {found!r} are not known" if found else "the logs name no GPU"
        raise ShapeLogError(f"{cause}; name a card or a TOML file, as in {setting('on', 'h100')}")

    notes += caveat_notes(selected.rows, Bearing.TIME | Bearing.MEMORY)
    notes += unpriced_notes(selected.rows, selected.workload.unpriced)
    notes += [note.format(some_runs(models)) for note, models in estimator.runs_by_note.items()]
    return estimates, notes


def _listing_order(run: dict[str, Any]) -> tuple:
    sizes = [run[name] or 0 for name in ("tp", "batch_size", "seq_len")]
    return run["model"].lower(), run["mode"] or "", run["dtype"] or "", sizes, run["run"]


def selection_notes(selected: Selected, selection: Selection) -> list[str]:
    """What the estimates of a selection leave out: calls that it filters, and runs that failed."""
    notes = []
    if not selected.has_all_calls:
        calls = plural(round(selected.counts_per_step.sum()), "selected call")
        notes.append(f"the times cover only the {calls}, while a peak is that of the whole step")
    return notes + failure_notes(failed_runs(selected, selection))


def all_fit(estimates: Sequence[Estimate], selected: Selected, selection: Selection) -> bool:
    """Whether there are runs, and each is known to fit. One that has no estimate is not."""
    runs = set(selected.rows["run"].unique().to_pylist())
    if not runs or runs != {found.run for found in estimates} or failed_runs(selected, selection):
        return False
    return all(found.fits for found in estimates)


def estimate(
    logs: str | Path | None = None,
    *,
    on: str | Path | Sequence[str | Path] | None = None,
    speedup: Mapping[str, float] | str | list[str] | None = None,
    results: str | Path | None = None,
    **filters: Any,
) -> "pd.DataFrame":
    """Estimates how long each run's step keeps a GPU busy, without importing torch.

    `time_us` is the time in compute kernels, and `wall_us` also allows for collectives and for the
    host's launches. Both are for one step, use no measured time in the logs, and count only the
    memory traffic of the ops in the column `unpriced`.

    Args:
        logs: A log file or folder, or `"reference"`. Without it, `logs/local` is read if it holds
            logs, and otherwise the reference logs.
        on: One or more cards, such as `"h100"` or `["a100", "my_card.toml"]`. The default is the
            card that each run names.
        speedup: Supposed speed-ups by OPS, such as `{"gemm": 1.2}`. Where two name one call, the
            later one counts.
        results: A file of `replay --out`, whose measured speed-ups are applied to their calls.
        **filters: The command line's filters, such as `models="llama3_8b"` or `batch_size=[1, 8]`.

    Returns:
        One row for each run and card, with the keys of `shapelog estimate --json` as columns.
        `attrs["notes"]` holds the notes that the command would print.

    Raises:
        ShapeLogError: If a file cannot be read, a name is unknown, or no run has a known card.
    """
    import pandas as pd

    if isinstance(speedup, str | list):  # as the command line writes them
        speedup = parse_speedups([speedup] if isinstance(speedup, str) else speedup)
    selection = selection_of(filters)
    selected = select(locate(logs), selection)
    saved = None if results is None else Path(results).expanduser()
    estimates, notes = estimate_runs(selected, find_cards(on), speedup or {}, saved)
    columns = [field.name for field in dataclasses.fields(Estimate)]
    if not speedup and results is None:
        columns.remove("speedup")
    frame = pd.DataFrame([found.record() for found in estimates], columns=columns)
    whole_numbers = dict.fromkeys(("batch_size", "seq_len", "tp", *_MEMORY_COLUMNS), "Int64")
    whole_numbers |= {"graph_breaks": "Int64", "recompiles": "Int64"}
    frame = frame.astype(whole_numbers | {"fits": "boolean", "launch_bound": "boolean"})
    frame.attrs["notes"] = [*selected.notes, *selection_notes(selected, selection), *notes]
    return frame


def find_cards(on: str | Path | Sequence[str | Path] | None) -> list[Card]:
    """The cards of a list of names or TOML files."""
    if on is None:
        return []
    if isinstance(on, str):
        on = split_list(on) or [on]
    names = [on] if isinstance(on, Path) else on
    return [find_card(name) for name in dict.fromkeys(map(str, names))]
