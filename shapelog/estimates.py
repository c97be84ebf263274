"""How long each run keeps a GPU busy, whether it fits, and what faster kernels would gain."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc

from shapelog.cards import Card, card_named, find_card, short_name
from shapelog.errors import ShapeLogError
from shapelog.estimator.calls import Array, codes
from shapelog.estimator.constants import fitted_key, interval
from shapelog.names import split_list
from shapelog.signature.caveats import Bearing, Caveat, bearing_on
from shapelog.speedups import parse_speedups, row_speedups
from shapelog.store.columns import take_rows
from shapelog.store.places import locate
from shapelog.store.run import OPS_MARK
from shapelog.store.select import Selected, select, selection_of
from shapelog.store.status import read_statuses
from shapelog.text import plural

if TYPE_CHECKING:
    import pandas as pd

_HOST_US_PER_LAUNCH = 10  # assumed, for an eager op with the Python and the views around it
_USABLE_MEMORY = 0.98  # the driver and the CUDA context take the rest
_GUESS_FACTOR = 3  # how far off the time of an op without a rule is taken to be
_NOTABLE_SHARE = 0.01
_RUN_COLUMNS = ("run", "model", "mode", "dtype", "batch_size", "seq_len", "tp")
_LOSSY_CAVEATS = set(bearing_on(Caveat, Bearing.LACKS_CALLS))

# What a note says of the runs that it applies to. `{}` stands for those runs.
_TRAINING = "the interval is wide for {}: no training step was in the fit"
_DATASHEET = "the interval is wide for {} on a card that is known only by its datasheet"
_LACKS_DTYPE = "a card has no rate for the dtype of some GEMMs in {}, so they get its bf16 rate"
_LAUNCH_BOUND = (
    "warning: launches, not kernels, would bound {}, so in eager mode the wall time would be "
    "longer; CUDA graphs or a larger batch would help"
)
_NO_PEAK = "the peak memory is unknown for {}; a new harvest or recording on a GPU stores it"
_GUESSED = (
    "shapelog has no rule for some ops of {}, such as custom kernels and collectives; it prices "
    "them by their tensors alone, without communication, and widens the interval"
)
_CALLS_MISSING = "the log lacks some calls of {}, so the time covers only those that it holds"
_OTHER_DEVICE = "{} came from another device, where torch may have picked other ops"
_NO_CARD = "left out {} with no known card; name one with --on"


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Of one run on one card. Its fields are the keys of `--json`."""

    run: str
    model: str
    mode: str | None
    dtype: str | None
    batch_size: int | None
    seq_len: int | None
    tp: int | None
    card: str
    time_us: float
    low_us: float
    high_us: float
    by_family: dict[str, float]  # the greatest first
    gpu_peak_bytes: int | None
    fits: bool | None
    launches: int
    launch_bound: bool
    speedup: float | None  # None unless one was asked about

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
        self._counts = rows["count"].to_numpy()
        self._families, self._family_places = codes(rows["family"])
        self._trains = pc.equal(rows["phase"], "backward").fill_null(False).to_numpy()
        self._guessed = selected.workload.guessed
        self._priced: dict[Card, tuple[Array, Array]] = {}
        folder = selected.path if selected.path.is_dir() else selected.path.parent
        self._peaks = {status.run: status.gpu_peak_bytes for status in read_statuses(folder)}
        self.runs_by_note: dict[str, dict[str, str]] = defaultdict(dict)  # each run's model

    def estimate(self, run: dict[str, Any], places: Array, card: Card) -> Estimate:
        """`places` are those of the run's rows."""
        workload = self._selected.workload
        if card not in self._priced:
            self._priced[card] = workload.time_us(card), workload.lacks_dtype(card)
        each_us, lacks_dtype = self._priced[card]
        times = each_us[places] * self._counts[places]
        time_us, guessed_us = float(times.sum()), float(times[self._guessed[places]].sum())
        family_us = np.bincount(self._family_places[places], times)
        training = run["mode"] == "train" or bool(self._trains[places].any())
        low, high = interval(card, training)
        launches = int(self._counts[places][workload.launches[places]].sum())
        peak = self._peaks.get(run["run"])
        speedup = None
        if self._speedups is not None:
            speedup = time_us / float((times / self._speedups[places]).sum()) if time_us else 1.0
        found = Estimate(
            **{name: run[name] for name in _RUN_COLUMNS},
            card=short_name(card),
            time_us=time_us,
            low_us=low * (time_us - guessed_us + guessed_us / _GUESS_FACTOR),
            high_us=high * (time_us - guessed_us + guessed_us * _GUESS_FACTOR),
            by_family={
                self._families[place]: float(family_us[place])
                for place in np.argsort(-family_us)
                if family_us[place]
            },
            gpu_peak_bytes=peak,
            fits=None if peak is None else peak <= card.gib * 2**30 * _USABLE_MEMORY,
            launches=launches,
            launch_bound=launches * _HOST_US_PER_LAUNCH > time_us,
            speedup=speedup,
        )
        applies = {
            _TRAINING: training,
            _DATASHEET: fitted_key(card) is None,
            _LACKS_DTYPE: lacks_dtype[places].any(),
            _LAUNCH_BOUND: found.launch_bound,
            _NO_PEAK: peak is None,
            _GUESSED: guessed_us > _NOTABLE_SHARE * time_us,
            _CALLS_MISSING: OPS_MARK in run["run"] or _LOSSY_CAVEATS & set(run["caveats"] or ()),
            _OTHER_DEVICE: card != card_named(run["gpu"]),
        }
        for note in filter(applies.get, applies):
            self.runs_by_note[note][run["run"]] = run["model"]
        return found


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
    first_rows = np.array([of_run[0] for of_run in places], int)
    runs = take_rows(
        selected.rows.select([*_RUN_COLUMNS, "gpu", "caveats"]), first_rows
    ).to_pylist()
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
        raise ShapeLogError(f"{cause}; name a card or a TOML file with --on, such as --on h100")

    for note, models in estimator.runs_by_note.items():
        which = (
            f"the run of {min(models.values())}" if len(models) == 1 else f"{len(models):,} runs"
        )
        notes.append(note.format(which))
    return estimates, notes


def _listing_order(run: dict[str, Any]) -> tuple:
    sizes = [run[name] or 0 for name in ("tp", "batch_size", "seq_len")]
    return run["model"].lower(), run["mode"] or "", run["dtype"] or "", sizes, run["run"]


def filter_note(selected: Selected, filters: Mapping[str, Any]) -> list[str]:
    if not any(filters.get(name) for name in ("ops", "phase", "input_dtype", "where")):
        return []
    calls = plural(pc.sum(selected.rows["count"]).as_py() or 0, "selected call")
    return [f"the times cover only the {calls}, while a peak is that of the whole step"]


def estimate(
    logs: str | Path | None = None,
    *,
    on: str | Path | Sequence[str | Path] | None = None,
    speedup: Mapping[str, float] | str | list[str] | None = None,
    results: str | Path | None = None,
    **filters: Any,
) -> "pd.DataFrame":
    """Estimates how long each run's step keeps a GPU busy, without importing torch.

    The time is not wall time, and no measured time in the logs is used.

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
    selected = select(locate(logs), selection_of(filters))
    saved = None if results is None else Path(results).expanduser()
    estimates, notes = estimate_runs(selected, find_cards(on), speedup or {}, saved)
    columns = [field.name for field in dataclasses.fields(Estimate)]
    if not speedup and results is None:
        columns.remove("speedup")
    frame = pd.DataFrame([found.record() for found in estimates], columns=columns)
    whole_numbers = dict.fromkeys(("batch_size", "seq_len", "tp", "gpu_peak_bytes"), "Int64")
    frame = frame.astype(whole_numbers | {"fits": "boolean"})
    frame.attrs["notes"] = [*selected.notes, *filter_note(selected, filters), *notes]
    return frame


def find_cards(on: str | Path | Sequence[str | Path] | None) -> list[Card]:
    if on is None:
        return []
    if isinstance(on, str):
        on = split_list(on) or [on]
    names = [on] if isinstance(on, Path) else on
    return [find_card(name) for name in dict.fromkeys(map(str, names))]
