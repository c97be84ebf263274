"""The command that replays one signature of a replay, in the same way."""

import shlex
from pathlib import Path

from shapelog.bench.replay.plan import Replay
from shapelog.bench.replay.settings import FLAGS, Settings
from shapelog.store.places import reference_folder

# They judge a whole replay, or would make the rerun take minutes.
_LEFT_OUT = ("fail_slower", "min_coverage", "min_effect", "instructions")


def rerun_command(key: str, replay: Replay, logs: Path) -> str:
    """The command line that replays one signature in the same way."""
    words = ["shapelog", "replay", key]
    for impl in replay.impls:
        words += ["--impl", impl.name]
    device = replay.settings.device
    is_as_logged = all(call.signature.device == device for call in replay.calls)
    default = Settings(device=device) if is_as_logged else Settings()
    for name, flag in FLAGS.items():
        value = getattr(replay.settings, name)
        if name in _LEFT_OUT or value == getattr(default, name):
            continue
        if isinstance(value, bool):
            on, _, off = flag.name.partition("/")
            words.append(on if value else off)
            continue
        for item in value if isinstance(value, tuple) else [value]:
            words += [flag.name, f"{item:g}" if isinstance(item, float) else str(item)]
    words += ["--logs", "reference" if logs == reference_folder() else str(logs)]
    return shlex.join(words)
