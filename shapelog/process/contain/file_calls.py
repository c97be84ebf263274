"""Carrying out a program's system calls on files, in its private view of them.

A call that only looks at an untouched file goes back to the kernel. Landlock stands behind all
this, so a way of writing that is not handled here fails.
"""

import ctypes
import errno
import functools
import os
import re
import stat
import struct
from collections import deque

from shapelog.process.contain.private_files import Place, PrivateFiles, failure
from shapelog.process.contain.seccomp import Handler, HeldCall
from shapelog.process.contain.syscalls import AT_FDCWD, STAT_BYTES, system_call

_NO_FOLLOW, _REMOVE_FOLDER, _FOLLOW = 0x100, 0x200, 0x400
_NO_REPLACE = 1
_STATX_BYTES, _STATFS_BYTES, _TIMES_BYTES = 256, 120, 32
_CREATE = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
_OWN_DESCRIPTOR = re.compile(r"(?:/proc/self|/dev)/fd/(\d+)")

# Landlock lets these through. Libraries do without them, as on an older kernel or a plainer disk.
FAILING = {
    **dict.fromkeys(("openat2", "utime", "utimes", "futimesat", "file_setattr"), errno.ENOSYS),
    **{
        name.format(change): errno.ENOTSUP
        for name in ("{}xattr", "l{}xattr", "f{}xattr", "{}xattrat")
        for change in ("set", "remove")
    },
}
# Each call's method, and the arguments that it gets. A digit stands for one of the call's own.
_CALLS: dict[str, tuple] = {
    "open": ("open", AT_FDCWD, *"012"),
    "creat": ("open", AT_FDCWD, "0", _CREATE, "1"),
    "openat": ("open", *"0123"),
    "stat": ("stat", AT_FDCWD, *"01", 0),
    "lstat": ("stat", AT_FDCWD, *"01", _NO_FOLLOW),
    "newfstatat": ("stat", *"0123"),
    "statx": ("statx", *"01234"),
    "statfs": ("statfs", *"01"),
    "access": ("access", AT_FDCWD, *"01", 0),
    "faccessat": ("access", *"012", 0),
    "faccessat2": ("access", *"0123"),
    "readlink": ("readlink", AT_FDCWD, *"012"),
    "readlinkat": ("readlink", *"0123"),
    "listxattr": ("listxattr", "0", 0),
    "llistxattr": ("listxattr", "0", _NO_FOLLOW),
    "getxattr": ("getxattr", "0", 0),
    "lgetxattr": ("getxattr", "0", _NO_FOLLOW),
    "getcwd": ("getcwd", *"01"),
    "getdents64": ("getdents", *"012"),
    "mkdir": ("mkdir", AT_FDCWD, *"01"),
    "mkdirat": ("mkdir", *"012"),
    "unlink": ("unlink", AT_FDCWD, "0", 0),
    "rmdir": ("unlink", AT_FDCWD, "0", _REMOVE_FOLDER),
    "unlinkat": ("unlink", *"012"),
    "rename": ("rename", AT_FDCWD, "0", AT_FDCWD, "1", 0),
    "renameat": ("rename", *"0123", 0),
    "renameat2": ("rename", *"01234"),
    "link": ("link", AT_FDCWD, "0", AT_FDCWD, "1", 0),
    "linkat": ("link", *"01234"),
    "symlink": ("symlink", "0", AT_FDCWD, "1"),
    "symlinkat": ("symlink", *"012"),
    "truncate": ("truncate", *"01"),
    "chmod": ("chmod", AT_FDCWD, *"01", 0),
    "fchmod": ("chmod", "0", 0, "1", 0),
    "fchmodat": ("chmod", *"012", 0),
    "fchmodat2": ("chmod", *"0123"),
    "chown": ("chown", AT_FDCWD, *"012", 0),
    "lchown": ("chown", AT_FDCWD, *"012", _NO_FOLLOW),
    "fchown": ("chown", "0", 0, *"12", 0),
    "fchownat": ("chown", *"01234"),
    "utimensat": ("utime", *"0123"),
}
HELD = tuple(_CALLS)


class FileCalls:
    """Each method answers the system call that it is named after, in its `at` form."""

    def __init__(self, files: PrivateFiles) -> None:
        self._files = files
        self._listings: dict[tuple[int, str], deque[bytes]] = {}  # what each thread has yet to read

    def handlers(self) -> dict[str, Handler]:
        return {name: functools.partial(self._handle, how) for name, how in _CALLS.items()}

    def _handle(self, how: tuple, call: HeldCall) -> int | None:
        method, *wanted = how
        values = (call.args[int(item)] if isinstance(item, str) else item for item in wanted)
        return getattr(self, method)(call, *values)

    def _find(self, call: HeldCall, folder: int, address: int, flags: int = 0) -> Place:
        """Without a path, it is the file that the descriptor has open."""
        path = call.path(address) if address else ""
        if not path and ctypes.c_int(folder).value < 0:
            raise failure(errno.ENOENT)
        if not path.startswith("/"):
            path = f"{call.opened(folder)}/{path}".removesuffix("/") or "/"
        return self._files.find(path, follow=not flags & _NO_FOLLOW)

    def _diverted(self, call: HeldCall, folder: int, address: int, flags: int = 0) -> bytes | None:
        """Where to look, or None if the kernel would look there by itself."""
        if not address or call.read(address, 1) == b"\0":
            return None
        place = self._find(call, folder, address, flags)
        return os.fsencode(place.actual) if place.is_diverted else None

    def open(self, call: HeldCall, folder: int, path: int, flags: int, mode: int) -> int | None:
        is_new = flags & os.O_CREAT and flags & os.O_EXCL
        place = self._find(call, folder, path, _NO_FOLLOW if is_new or flags & os.O_NOFOLLOW else 0)
        self._listings.pop((call.thread, place.path), None)
        actual = place.actual
        if flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC) and not place.is_device:
            actual = self._for_writing(place, flags)
        if actual == place.path and not place.is_diverted:
            return None
        # A descriptor that is only a path cannot be handed over, and we must not wait on a pipe.
        opened = os.open(actual, flags & 0x7FFFFFFF & ~os.O_PATH | os.O_NONBLOCK, mode & 0o7777)
        try:
            os.set_blocking(opened, not flags & os.O_NONBLOCK)
            return call.give(opened, flags)
        finally:
            os.close(opened)

    def _for_writing(self, place: Place, flags: int) -> str:
        if place.is_private:
            return place.actual
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise failure(errno.ENOTSUP)
        if flags & os.O_CREAT and (flags & os.O_EXCL or not os.path.lexists(place.actual)):
            return self._files.for_creating(place)
        mode = os.lstat(place.actual).st_mode
        if not stat.S_ISREG(mode):
            raise failure(errno.EISDIR if stat.S_ISDIR(mode) else errno.EACCES)
        if not os.access(place.actual, os.W_OK):
            raise failure(errno.EACCES)
        return self._files.for_changing(place, contents=not flags & os.O_TRUNC)

    def _fill(self, call: HeldCall, out: int, size: int, name: str, *args: object) -> int:
        buffer = ctypes.create_string_buffer(size)
        system_call(name, *(buffer if arg is ... else arg for arg in args))
        call.write(out, buffer.raw)
        return 0

    def stat(self, call: HeldCall, folder: int, path: int, out: int, flags: int) -> int | None:
        if (actual := self._diverted(call, folder, path, flags)) is None:
            return None
        return self._fill(call, out, STAT_BYTES, "newfstatat", AT_FDCWD, actual, ..., flags)

    def statx(
        self, call: HeldCall, folder: int, path: int, flags: int, mask: int, out: int
    ) -> int | None:
        if (actual := self._diverted(call, folder, path, flags)) is None:
            return None
        return self._fill(call, out, _STATX_BYTES, "statx", AT_FDCWD, actual, flags, mask, ...)

    def statfs(self, call: HeldCall, path: int, out: int) -> int | None:
        if (actual := self._diverted(call, AT_FDCWD, path)) is None:
            return None
        return self._fill(call, out, _STATFS_BYTES, "statfs", actual, ...)

    def access(self, call: HeldCall, folder: int, path: int, mode: int, flags: int) -> int | None:
        if (actual := self._diverted(call, folder, path, flags)) is None:
            return None
        return system_call("faccessat", AT_FDCWD, actual, mode)

    def readlink(self, call: HeldCall, folder: int, path: int, out: int, size: int) -> int | None:
        if (actual := self._diverted(call, folder, path, _NO_FOLLOW)) is None:
            return None
        target = os.readlink(actual)[:size]
        call.write(out, target)
        return len(target)

    def listxattr(self, call: HeldCall, path: int, flags: int) -> int | None:
        return None if self._diverted(call, AT_FDCWD, path, flags) is None else 0

    def getxattr(self, call: HeldCall, path: int, flags: int) -> None:
        if self._diverted(call, AT_FDCWD, path, flags) is not None:
            raise failure(errno.ENODATA)

    def getcwd(self, call: HeldCall, out: int, size: int) -> int | None:
        actual = call.opened(AT_FDCWD)
        if (known := self._files.as_known(actual)) == actual:
            return None
        if len(text := os.fsencode(known) + b"\0") > size:
            raise failure(errno.ERANGE)
        call.write(out, text)
        return len(text)

    def getdents(self, call: HeldCall, folder: int, out: int, size: int) -> int | None:
        """A listing starts when the folder is opened, and goes on as it started."""
        place = self._find(call, folder, 0)
        key = call.thread, place.path
        if key not in self._listings:
            if not self._files.is_merged(place):
                return None
            self._listings[key] = deque(map(_directory_entry, self._files.names(place)))
        left, chunk = self._listings[key], b""
        while left and len(chunk) + len(left[0]) <= size & 0xFFFFFFFF:
            chunk += left.popleft()
        if not chunk:
            del self._listings[key]
        call.write(out, chunk)
        return len(chunk)

    def _entry(self, call: HeldCall, folder: int, path: int) -> Place:
        return self._find(call, folder, path, _NO_FOLLOW)

    def mkdir(self, call: HeldCall, folder: int, path: int, mode: int) -> int:
        os.mkdir(self._files.for_creating(self._entry(call, folder, path)), mode & 0o7777)
        return 0

    def unlink(self, call: HeldCall, folder: int, path: int, flags: int) -> int:
        self._files.remove(self._entry(call, folder, path), bool(flags & _REMOVE_FOLDER))
        return 0

    def rename(
        self, call: HeldCall, folder: int, path: int, new_folder: int, new_path: int, flags: int
    ) -> int:
        target = self._entry(call, new_folder, new_path)
        if flags & 0xFF & ~_NO_REPLACE:
            raise failure(errno.EINVAL)
        if flags & _NO_REPLACE and os.path.lexists(target.actual):
            raise failure(errno.EEXIST)
        self._files.rename(self._entry(call, folder, path), target)
        return 0

    def link(
        self, call: HeldCall, folder: int, path: int, new_folder: int, new_path: int, flags: int
    ) -> int:
        source = self._find(call, folder, path, 0 if flags & _FOLLOW else _NO_FOLLOW)
        if stat.S_ISDIR(os.lstat(source.actual).st_mode):
            raise failure(errno.EPERM)
        target = self._files.for_creating(self._entry(call, new_folder, new_path))
        os.link(self._files.for_changing(source), target, follow_symlinks=False)
        return 0

    def symlink(self, call: HeldCall, target: int, folder: int, path: int) -> int:
        os.symlink(call.path(target), self._files.for_creating(self._entry(call, folder, path)))
        return 0

    def truncate(self, call: HeldCall, path: int, size: int) -> int:
        os.truncate(self._for_writing(self._find(call, AT_FDCWD, path), os.O_WRONLY), size)
        return 0

    def _for_metadata(self, call: HeldCall, folder: int, path: int, flags: int) -> str | None:
        """None where there is nothing to change. A real folder is not worth a copy of its files."""
        place = self._find(call, folder, path, flags)
        if descriptor := _OWN_DESCRIPTOR.fullmatch(place.path):
            folder, path = int(descriptor[1]), 0
            place = self._find(call, folder, path)
        if not path and not os.path.lexists(place.actual):  # a pipe, or a file with no name
            return None
        if not place.is_private and not stat.S_ISREG(os.lstat(place.actual).st_mode):
            return None
        return self._files.for_changing(place)

    def chmod(self, call: HeldCall, folder: int, path: int, mode: int, flags: int) -> int:
        actual = self._for_metadata(call, folder, path, flags)
        if actual is not None and not os.path.islink(actual):
            os.chmod(actual, mode & 0o7777)
        return 0

    def chown(
        self, call: HeldCall, folder: int, path: int, user: int, group: int, flags: int
    ) -> int:
        if (actual := self._for_metadata(call, folder, path, flags)) is not None:
            system_call("fchownat", AT_FDCWD, os.fsencode(actual), user, group, _NO_FOLLOW)
        return 0

    def utime(self, call: HeldCall, folder: int, path: int, times: int, flags: int) -> int:
        if (actual := self._for_metadata(call, folder, path, flags)) is not None:
            given = call.read(times, _TIMES_BYTES) if times else None
            system_call("utimensat", AT_FDCWD, os.fsencode(actual), given, _NO_FOLLOW)
        return 0


def _directory_entry(name: str) -> bytes:
    """A `linux_dirent64` of unknown type, so a reader that cares asks for the file's status."""
    text = os.fsencode(name) + b"\0"
    size = (struct.calcsize("=QqHB") + len(text) + 7) // 8 * 8
    return (struct.pack("=QqHB", 1, 0, size, 0) + text).ljust(size, b"\0")
