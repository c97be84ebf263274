"""The command that replays one signature of a replay, in the same way."""

import shlex
from pathlib import Path

from shapelog.replay.run import Replay
from shapelog.replay.settings import Settings
from shapelog.store.places import locate, reference_folder


def rerun_command(key: str, job: Replay, logs: Path) -> str:
    words = ["shapelog", "replay", key, *(word for i in job.impls for word in ("--impl", i.name))]
    default = Settings(device=job.settings.device)
    for name, value in vars(job.settings).items():
        flag = name.replace("_", "-")
        if name == "imports":
            words += [word for module in value for word in ("--import", module)]
        elif name == "device" and any(t.signature.device != value for t in job.tallies):
            words += ["--device", value]
        elif value == getattr(default, name) or name in ("min_effect", "instructions"):
            continue
        elif isinstance(value, bool):
            words.append("--warm" if name == "cold_cache" else f"--{'' if value else 'no-'}{flag}")
        else:
            words += [f"--{flag}", f"{value:g}" if isinstance(value, float) else str(value)]
    if logs != locate(None):
        words += ["--logs", "reference" if logs == reference_folder() else str(logs)]
    return shlex.join(words)
