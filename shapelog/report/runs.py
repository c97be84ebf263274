"""Tables of run statuses."""

from collections import Counter
from collections.abc import Sequence

from shapelog.store.status import Status
from shapelog.text import plural, table, wrap


def status_table(statuses: Sequence[Status]) -> list[str]:
    headers = ["model", "mode", "status", "precision", "batch", "calls", "seconds", "caveats"]
    rows = [
        [
            *(status.model, status.mode, status.status, status.precision, status.batch_size),
            *(status.calls, f"{status.seconds:.1f}", ",".join(status.caveats), _remarks(status)),
        ]
        for status in statuses
    ]
    return table(headers, rows, right=("batch", "calls", "seconds"), elastic=("model", "caveats"))


def _remarks(status: Status) -> str:
    if status.status == "ok":
        return "; ".join(status.notes)
    kind = f"{status.fail_type}: " if status.status == "failed" else ""
    return f"{kind}{status.fail_reason}"


def status_summary(statuses: Sequence[Status]) -> list[str]:
    outcomes = Counter(status.status for status in statuses)
    done = [status for status in statuses if status.status == "ok"]
    precisions = Counter(status.precision or "no floats" for status in done)
    executions = " and ".join(sorted({status.execution for status in statuses}))
    text = f"{plural(len(statuses), f'{executions} run'.strip())}: "
    text += ", ".join(f"{outcomes[name]} {name}" for name in ("ok", "skipped", "failed")) + "."
    if done:
        text += f" Logs of {plural(len({status.model for status in done}), 'model')} ("
        text += ", ".join(f"{count} {name}" for name, count in precisions.most_common()) + ")."
    return wrap(text)
