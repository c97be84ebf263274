"""Having the kernel hold some of a program's system calls until shapelog has answered them.

The filter needs no privilege, and every thread and child inherits it. See seccomp_unotify(2).
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import select
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from shapelog.process.contain.syscalls import ARCHITECTURE, NUMBERS, system_call

_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _HOLD, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 8, 32
_PR_SET_NO_NEW_PRIVS = 38
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CONTINUE = _REPLACE = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_PATH_MAX = 4096


def forgo_privileges() -> None:
    """What the kernel asks of a process before it may restrict itself."""
    system_call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def install(held: Iterable[str], failing: Mapping[str, int]) -> int:
    """Filters this thread. Gives the descriptor on which the `held` calls arrive."""
    if ARCHITECTURE is None:
        raise OSError(errno.ENOSYS, f"the system calls of {platform.machine()} are not known")
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_IF_EQUAL, 1, 0, ARCHITECTURE),
        (_RETURN, 0, 0, _FAIL | errno.ENOSYS),
        (_LOAD, 0, 0, _NUMBER_AT),
    ]
    actions = dict.fromkeys(held, _HOLD) | {name: _FAIL | code for name, code in failing.items()}
    for name in actions.keys() & NUMBERS.keys():
        body = [(_RETURN, 0, 0, actions[name])]
        if name == "sendto":  # with an address of no length, it is `send` on a connected socket
            length = (_LOAD, 0, 0, _ARGUMENTS_AT + 5 * 8)
            body = [length, (_IF_EQUAL, 0, 1, 0), (_RETURN, 0, 0, _ALLOW), *body]
        program += [(_IF_EQUAL, 0, len(body), NUMBERS[name]), *body]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    forgo_privileges()
    with contextlib.suppress(OSError):  # since Linux 5.19, a signal cannot undo an answered call
        return system_call("seccomp", _SET_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, header)
    return system_call("seccomp", _SET_FILTER, _NEW_LISTENER, header)


@dataclass(frozen=True)
class HeldCall:
    """A system call that waits for its answer, and the way to its caller's memory."""

    listener: int
    id: int
    thread: int
    args: tuple[int, ...]

    def read(self, address: int, size: int) -> bytes:
        if not address:
            raise OSError(errno.EFAULT, "a null pointer")
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def path(self, address: int) -> str:
        return os.fsdecode(self.read(address, _PATH_MAX).partition(b"\0")[0])

    def write(self, address: int, data: bytes) -> None:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)
        try:
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def opened(self, descriptor: int) -> str:
        """What the caller has open. A negative descriptor stands for its working folder."""
        descriptor = ctypes.c_int(descriptor).value
        link = "cwd" if descriptor < 0 else f"fd/{descriptor}"
        try:
            return os.readlink(f"/proc/{self.thread}/{link}")
        except FileNotFoundError:
            raise OSError(errno.EBADF, "not open") from None

    def give(self, descriptor: int, flags: int, replacing: int | None = None) -> int:
        """Gives the caller a copy of our descriptor, and says which number it has there."""
        how = (0, 0) if replacing is None else (_REPLACE, replacing)
        request = struct.pack("QIIII", self.id, how[0], descriptor, how[1], flags & os.O_CLOEXEC)
        return fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, bytearray(request))


# Gives the call's result, raises its error, or gives None to let the kernel carry it out.
Handler = Callable[[HeldCall], int | None]


@contextlib.contextmanager
def answering(listener: int, handlers: Mapping[str, Handler]) -> Iterator[None]:
    """Answers the held calls on a thread. Afterwards, those of any surviving child fail."""
    by_number = {NUMBERS[name]: handlers[name] for name in handlers.keys() & NUMBERS.keys()}
    stopped, stop = os.pipe()
    thread = threading.Thread(target=_serve, args=(listener, stopped, by_number), daemon=True)
    thread.start()
    try:
        yield
    finally:
        os.close(stop)
        thread.join()
        os.close(stopped)


def _serve(listener: int, stopped: int, handlers: Mapping[int, Handler]) -> None:
    events = select.poll()
    events.register(listener, select.POLLIN)
    events.register(stopped, select.POLLIN)
    try:
        while events.poll() == [(listener, select.POLLIN)]:
            with contextlib.suppress(FileNotFoundError, InterruptedError):  # the caller is gone
                _answer(listener, handlers)
    finally:
        os.close(listener)


def _answer(listener: int, handlers: Mapping[int, Handler]) -> None:
    notification = bytearray(_NOTIFICATION.size)
    fcntl.ioctl(listener, _RECEIVE, notification)
    id, thread, _, number, _, _, *args = _NOTIFICATION.unpack(notification)
    try:
        result = handlers[number](HeldCall(listener, id, thread, tuple(args)))
        answer = (0, 0, _CONTINUE) if result is None else (result, 0, 0)
    except OSError as error:
        answer = 0, -(error.errno or errno.EIO), 0
    except (struct.error, OverflowError):  # its arguments make no sense
        answer = 0, -errno.EINVAL, 0
    fcntl.ioctl(listener, _SEND, struct.pack("QqiI", id, *answer))
