"""The system calls behind namespaces, which Python does not wrap."""

import contextlib
import ctypes
import errno
import fcntl
import os
import socket
import struct
from pathlib import Path

_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_MS_RDONLY, _MS_REMOUNT = 0x1, 0x20
_MS_BIND, _MS_MOVE, _MS_REC, _MS_PRIVATE = 0x1000, 0x2000, 0x4000, 0x40000
_SYS_MOUNT_SETATTR = 442  # on every architecture
_AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = -100, 0x8000, 1


def _call(name: str, *args: object, about: str = "") -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args) != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{about or name}: {os.strerror(code)}")


def _mount(
    source: Path | str, target: Path, kind: str = "", flags: int = 0, data: str = ""
) -> None:
    names = map(os.fsencode, (source, target, kind))
    _call("mount", *names, ctypes.c_ulong(flags), data.encode(), about=f"mounting {kind or source}")


def unshare_mounts() -> bool:
    """Gives this process its own mounts, and says whether that took a user namespace."""
    user, group = os.geteuid(), os.getegid()
    try:
        _call("unshare", _CLONE_NEWNS)
        unprivileged = False
    except PermissionError:
        _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS, about="making a user namespace")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        unprivileged = True
    _mount("/", Path("/"), flags=_MS_REC | _MS_PRIVATE)
    return unprivileged


def unshare_network() -> None:
    """Leaves this process with a loopback of its own, and no other interface."""
    _call("unshare", _CLONE_NEWNET, about="making a network namespace")
    with socket.socket() as handle, contextlib.suppress(OSError):  # gVisor's is up already
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def mount_tmpfs(target: Path) -> None:
    _mount("tmpfs", target, "tmpfs")


def bind(source: Path, target: Path) -> None:
    """With every mount beneath `source`."""
    _mount(source, target, flags=_MS_BIND | _MS_REC)


def bind_read_only(source: Path, target: Path, has_mounts: bool) -> None:
    bind(source, target)
    attributes = (ctypes.c_uint64 * 4)(_MOUNT_ATTR_RDONLY)
    number, folder, flags = map(ctypes.c_long, (_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE))
    size = ctypes.c_size_t(ctypes.sizeof(attributes))
    arguments = number, folder, os.fsencode(target), flags, attributes, size
    try:
        _call("syscall", *arguments, about="making a mount read-only")
    except OSError as error:
        if error.errno != errno.ENOSYS or has_mounts:
            raise
        _mount("none", target, flags=_MS_REMOUNT | _MS_BIND | _MS_RDONLY)  # gVisor has only this


def mount_overlay(lower: list[Path], upper: Path, work: Path, target: Path) -> None:
    # By descriptor, because a comma or a colon in a name would be read as a separator.
    descriptors = [os.open(path, os.O_PATH) for path in (upper, work, *lower)]
    try:
        upper_name, work_name, *lower_names = (f"/proc/self/fd/{fd}" for fd in descriptors)
        layers = f"lowerdir={':'.join(lower_names)},upperdir={upper_name},workdir={work_name}"
        _mount("overlay", target, "overlay", data=f"{layers},{_features(work)}")
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _features(work: Path) -> str:
    """Only with root's attributes can an overlay rename a folder of its lower layer."""
    try:
        os.setxattr(work, "trusted.shapelog", b"")
    except OSError:
        return "userxattr,index=off"
    return "redirect_dir=on,metacopy=off,index=off"


def make_root(folder: Path) -> None:
    os.chdir(folder)
    _mount(".", Path("/"), flags=_MS_MOVE)
    os.chroot(".")
