"""What a script's journal amounts to, given how the script ended."""

from dataclasses import dataclass, replace

from shapelog._util.text import plural
from shapelog.collect.job import Failure
from shapelog.collect.record.command import Window
from shapelog.collect.record.journal import Journal
from shapelog.core.caveats import Caveat
from shapelog.core.run import Entry, counted, joined_origins, without_meta


@dataclass(frozen=True)
class ScriptEnding:
    """The calls that are to be stored, and what went wrong if anything did."""

    entries: list[Entry]
    failure: Failure | None
    is_partial: bool
    failed_call: Entry | None
    notes: list[str]
    steps: int | None  # that the entries hold, if any


def judge_ending(
    journal: Journal, window: Window, failure: Failure | None, crashed: bool
) -> ScriptEnding:
    if window.is_closed(journal.steps_done):
        failure = None  # whatever the script made of being stopped
    notes = []
    steps = journal.steps_done - window.skip
    is_short = not window.is_whole and steps < (window.steps or 1)
    if is_short and failure is None:
        done = f"the script ended after {plural(journal.steps_done, f'{window.step} step')}"
        if steps > 0:
            notes.append(f"{done}, so the log holds {steps} of the {window.steps} asked for")
        elif window.step == "optimizer" and not journal.steps_done:
            failure = Failure("NoSteps", f"{done}; --step forward serves inference scripts")
        else:
            failure = Failure("NoSteps", f"{done}; lower --skip")

    everything = [row.entry for row in journal.rows if row.entry.count and steps >= 0]
    entries = without_meta(everything)
    if on_meta := sum(e.count for e in everything) - sum(e.count for e in entries):
        notes.append(f"left out {plural(on_meta, 'call')} on meta tensors, which do no work")

    failed_call = None
    if failure is not None:
        for call in _unfinished_calls(journal, crashed):
            entries, failed_call = _with_call(entries, call), call
    if failure is None and not entries and not journal.facts.calls_seen:
        reason = "the script called no operator, unless in another process, which is not recorded"
        failure = Failure("NoOps", reason)
    is_partial = failure is not None or is_short
    return ScriptEnding(
        joined_origins(entries),
        failure,
        is_partial,
        failed_call,
        notes,
        steps if steps > 0 else None,
    )


def _unfinished_calls(journal: Journal, crashed: bool) -> list[Entry]:
    """A run that was stopped is always inside some call, which matters only if it never returns."""
    if journal.facts.raised is not None:
        return [replace(journal.facts.raised, caveats=(Caveat.FAILED,))]
    returned = {row.entry.signature for row in journal.rows if row.entry.count}
    calls = [row.entry for row in journal.rows if row.running]
    return [
        counted(replace(call, caveats=(Caveat.FAILED,)), call.origins[0].place, 1)
        for call in calls
        if crashed or call.signature not in returned
    ]


def _with_call(entries: list[Entry], call: Entry) -> list[Entry]:
    """Every row of its signature takes its values, so that an export finds those that failed."""
    alike = [entry for entry in entries if entry.signature == call.signature]
    outputs = (alike or [call])[0].signature.outputs
    signature = replace(call.signature, outputs=outputs)
    return [
        replace(entry, signature=signature) if entry.signature == signature else entry
        for entry in (*entries, call)
    ]
