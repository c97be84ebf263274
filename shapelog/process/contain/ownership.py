"""Finding what the user may write to but does not own.

A user namespace knows one user and one group, and an overlay in it cannot copy up anything that
has another owner or group. So it could not write beneath /scratch/users, or in a team's folder.
Those paths are found beforehand, and the view starts with copies of its own.
"""

import contextlib
import itertools
import os
import stat
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

_SYSTEM = {"/dev", "/etc", "/proc", "/run", "/sys", "/usr", "/var/lib", "/snap", "/nix"}
_LOOKED_AT = 20_000  # entries in each search, nearest first


def foreign_paths(places: Sequence[Path]) -> list[Path]:
    """Around `places` and near the root. The list may also hold the user's own folders."""
    places = [Path(os.path.realpath(place)) for place in places]
    nearby = [path for place in places for path in (place, *place.parents) if os.path.lexists(path)]
    found = [path for path in nearby if _is_foreign(path.lstat())]
    for starts, enter_own in ((list(places), True), ([Path("/")], False)):
        for path, status in itertools.islice(_walk(starts, enter_own), _LOOKED_AT):
            # Copying a folder of the user's own brings the foreign folders above it.
            wanted = _is_foreign(status) or (stat.S_ISDIR(status.st_mode) and not enter_own)
            if wanted and not stat.S_ISLNK(status.st_mode) and os.access(path, os.W_OK):
                found.append(path)
    return found


def _is_foreign(status: os.stat_result) -> bool:
    return (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())


def _walk(starts: list[Path], enter_own: bool) -> Iterator[tuple[Path, os.stat_result]]:
    folders = deque(starts)
    while folders:
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                yield Path(entry.path), status
                is_folder = stat.S_ISDIR(status.st_mode) and entry.path not in _SYSTEM
                if is_folder and (enter_own or _is_foreign(status)):
                    folders.append(Path(entry.path))
