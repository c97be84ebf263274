"""Getting one job to run: the best precision that works, in a batch that fits."""

from collections.abc import Callable
from dataclasses import replace

from shapelog.collect.job import Failure, Job, Recorded

# For each `--dtype`, the methods to try in turn.
_METHODS = {
    "bf16": ("bf16", "amp", "own"),
    "fp16": ("fp16", "own"),
    "amp": ("amp", "own"),
    "fp32": ("own",),
    "fp8": ("fp8",),
}
_NAMES = {"bf16": "bf16 cast", "fp16": "fp16 cast", "amp": "bf16 autocast"}
_FLOATS = ("bf16", "fp16", "fp32", "fp64", "amp")  # any other precision is a checkpoint's own
_LAST_RESORTS = ("own", "fp8")

Attempt = Callable[[Job, str], Recorded | Failure]


def try_precisions(job: Job, attempt: Attempt) -> tuple[Recorded | Failure, list[str]]:
    """The outcome, and a note on each better choice that failed."""
    notes: list[str] = []
    fallback: Recorded | None = None  # it ran, but not in the precision that was meant
    for method in _METHODS[job.dtype]:
        if method == "own" and fallback:
            break
        outcome = _fit_batch(job, method, attempt, notes)
        if isinstance(outcome, Recorded):
            is_as_asked = outcome.run.precision == method or outcome.run.precision not in _FLOATS
            if method in _LAST_RESORTS or is_as_asked:
                return outcome, notes
            notes.append(f"{_NAMES[method]}: its work stayed in {outcome.run.precision}")
            fallback = fallback or outcome
        elif outcome.precision_may_help and method not in _LAST_RESORTS:
            notes.append(f"{_NAMES[method]}: {outcome.kind}: {outcome.reason}")
        else:
            break
    return fallback or outcome, notes


def _fit_batch(job: Job, method: str, attempt: Attempt, notes: list[str]) -> Recorded | Failure:
    outcome = attempt(job, method)
    halved = False
    while isinstance(outcome, Failure) and outcome.smaller_batch:
        notes.append(f"out of GPU memory, so the batch was halved to {outcome.smaller_batch}")
        job = replace(job, request=replace(job.request, batch_size=outcome.smaller_batch))
        outcome, halved = attempt(job, method), True
    if halved and isinstance(outcome, Recorded):
        return replace(outcome, run=replace(outcome.run, caveats=(*outcome.run.caveats, "batch")))
    return outcome
