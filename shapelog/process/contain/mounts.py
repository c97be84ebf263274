"""Which file systems are mounted, and which of them may carry an overlay."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

HOLD_LAYERS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs"}
# Any other is left alone. An overlay on GPFS or Lustre can fail, or bring the machine down.
TAKE_OVERLAYS = HOLD_LAYERS | {
    *("overlay", "squashfs", "erofs", "ramfs", "rootfs", "nfs", "nfs4", "9p", "virtiofs"),
}
_SYSTEM = ("/boot", "/dev", "/efi", "/etc", "/proc", "/run", "/snap", "/sys", "/usr", "/var")


def file_systems() -> dict[Path, str]:
    """The type of the topmost file system at each mount point."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        name = re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), line.split(b" ")[4])
        found[Path(os.fsdecode(name))] = line.partition(b" - ")[2].split()[0].decode()
    return found


def file_system_of(path: Path, mounted: Mapping[Path, str]) -> str:
    """`path` is absolute, and has no links."""
    return next((mounted[place] for place in (path, *path.parents) if place in mounted), "")


def overlays_suffice(places: list[Path]) -> bool:
    """Whether `places`, and all other disks that may hold a user's files, take overlays."""
    mounted = file_systems()
    disks = [path for path in mounted if not any(map(path.is_relative_to, _SYSTEM))]
    paths = *disks, *(Path(os.path.realpath(place)) for place in places)
    return all(file_system_of(path, mounted) in TAKE_OVERLAYS for path in paths)
