"""How runs went, as tables and notes."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from shapelog._util.text import plural, printable, table, wrap
from shapelog.core.cards import CARDS
from shapelog.core.caveats import Caveat
from shapelog.core.signature import Signature
from shapelog.store.status import RunStatus

_NUMBERS = ("batch", "length", "TP", "calls", "seconds")
_OPTIONAL = ("length", "TP", "card")  # left out where no run has one


def status_table(statuses: Sequence[RunStatus]) -> list[str]:
    """A row for each run."""
    cells = [_cells(status) for status in statuses]
    headers = [
        header
        for header in cells[0]
        if header not in _OPTIONAL or any(row[header] for row in cells)
    ]
    rows = [
        [*(row[header] for header in headers), _remarks(status)]
        for row, status in zip(cells, statuses, strict=True)
    ]
    return table(headers, rows, right=_NUMBERS, elastic=("model", "card", "caveats"))


def _cells(status: RunStatus) -> dict[str, object]:
    card_keys = {card.name: key.upper() for key, card in CARDS.items()}
    return {
        "model": status.model,
        "mode": " ".join(filter(None, (status.mode, "compiled" * bool(status.compile_seconds)))),
        "status": status.status,
        "precision": status.precision,
        "batch": status.batch_size,
        "length": status.seq_len,
        "TP": status.tp,
        "card": status.gpu and card_keys.get(status.gpu, status.gpu.removeprefix("NVIDIA ")),
        "calls": status.calls,
        "seconds": f"{status.seconds:.1f}",
        "caveats": ",".join(status.caveats),
    }


def _remarks(status: RunStatus) -> str:
    if status.status == "ok":
        return "; ".join(status.notes)
    kind = f"{status.fail_type}: " if status.status == "failed" else ""
    return f"{kind}{status.fail_reason}"


def status_summary(statuses: Sequence[RunStatus]) -> list[str]:
    """How many runs ended in each way."""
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


def script_notes(status: RunStatus, failed_call: Signature | None, logs: Path) -> list[str]:
    """What `record` says when it ends."""
    notes = []
    log = logs / (status.log_file or "")
    if Caveat.INDUCTOR_OFF in status.caveats:
        notes.append("Inductor was turned off, so the log has the calls that it would have fused")
    if status.log_file:
        counts = f"{status.calls:,} calls of {status.signatures:,} signatures"
        partial = "the partial log " if Caveat.PARTIAL in status.caveats else ""
        notes.append(f"recorded {counts} in {partial}{log}")
    if failed_call is not None and status.log_file:
        export = f"export {failed_call.id} --logs {shlex.quote(str(log))} --format script"
        notes.append(f"the call that did not return: {failed_call.op} {failed_call}")
        notes.append(f"`shapelog {export} --out repro.py` writes a script that makes it again")
    if status.status != "ok":
        notes.append(f"{status.status}: {status.fail_type}: {status.fail_reason}")
    return list(map(printable, notes))
