"""Linux's system calls by name, for the two processors that PyTorch's CUDA builds run on."""

import ctypes
import errno
import os
import platform

# Each name with its number on x86-64, and on ARM64 if it has one there.
_TABLE = """
open 2, stat 4, lstat 6, access 21, connect 42 203, sendto 44 206, sendmsg 46 211, bind 49 200,
listen 50 201, truncate 76 45, getcwd 79 17, rename 82, mkdir 83, rmdir 84, creat 85, link 86,
unlink 87, symlink 88, readlink 89, chmod 90, fchmod 91 52, chown 92, fchown 93 55, lchown 94,
utime 132, statfs 137 43, prctl 157 167, setxattr 188 5, lsetxattr 189 6,
fsetxattr 190 7, getxattr 191 8, lgetxattr 192 9, listxattr 194 11, llistxattr 195 12,
removexattr 197 14, lremovexattr 198 15, fremovexattr 199 16, getdents64 217 61, utimes 235,
openat 257 56, mkdirat 258 34, fchownat 260 54, futimesat 261, newfstatat 262 79, unlinkat 263 35,
renameat 264 38, linkat 265 37, symlinkat 266 36, readlinkat 267 78, fchmodat 268 53,
faccessat 269 48, utimensat 280 88, sendmmsg 307 269, renameat2 316 276,
seccomp 317 277, statx 332 291, io_uring_setup 425 425, openat2 437 437, faccessat2 439 439,
landlock_create_ruleset 444 444, landlock_add_rule 445 445, landlock_restrict_self 446 446,
fchmodat2 452 452, setxattrat 463 463, removexattrat 466 466, file_setattr 469 469
"""
_MACHINES = {"x86_64": (1, 0xC000003E, 144), "aarch64": (2, 0xC00000B7, 128)}
_COLUMN, ARCHITECTURE, STAT_BYTES = _MACHINES.get(platform.machine(), (3, None, 0))
NUMBERS = {row[0]: int(row[_COLUMN]) for row in map(str.split, _TABLE.split(",")) if row[_COLUMN:]}
AT_FDCWD = -100

_LIBC = ctypes.CDLL(None, use_errno=True)


def system_call(name: str, *args: object) -> int:
    """Makes a call that Python does not wrap, and raises its error."""
    if name not in NUMBERS:
        raise OSError(errno.ENOSYS, f"{name} is not known on {platform.machine()}")
    words = (ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in (NUMBERS[name], *args))
    if (result := _LIBC.syscall(*words)) < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result
