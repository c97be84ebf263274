"""In a worker: have the kernel refuse every write outside a few places, with no privilege."""

import contextlib
import os
import stat
import struct
from pathlib import Path

from shapelog.process.contain.seccomp import forgo_privileges
from shapelog.process.contain.syscalls import system_call

_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = 0x1FF0  # two rights to remove entries, and seven to make them


def allow_writes_only_in(folder: Path) -> None:
    """Devices, /proc, /sys and the files that the shell redirected to stay open too."""
    version = system_call("landlock_create_ruleset", None, 0, _ASK_VERSION)
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    rights = on_files | _REMOVE_AND_MAKE | (_REFER if version >= 2 else 0)
    rules = system_call("landlock_create_ruleset", struct.pack("Q", rights), 8, 0)
    try:
        _allow(rules, folder, rights)
        for path in (*_devices(), *map(Path, ("/proc", "/sys", "/dev/stdout", "/dev/stderr"))):
            with contextlib.suppress(OSError):  # a pipe takes no rule, and needs none
                _allow(rules, path, on_files)
        forgo_privileges()
        system_call("landlock_restrict_self", rules, 0)
    finally:
        os.close(rules)


def _devices() -> list[Path]:
    kinds = {path: path.lstat().st_mode for path in Path("/dev").iterdir() if path.name != "shm"}
    return [path for path, mode in kinds.items() if stat.S_ISCHR(mode) or stat.S_ISDIR(mode)]


def _allow(rules: int, path: Path, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        rule = struct.pack("=Qi", rights, descriptor)
        system_call("landlock_add_rule", rules, _PATH_BENEATH, rule, 0)
    finally:
        os.close(descriptor)
