"""Letting a program's sockets reach one another, and nothing else."""

import errno
import ipaddress
import os
import re
import socket
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from shapelog.process.contain.private_files import PrivateFiles, failure
from shapelog.process.contain.seccomp import Handler, HeldCall
from shapelog.process.contain.syscalls import AT_FDCWD

HELD = ("bind", "listen", "connect", "sendto", "sendmsg", "sendmmsg")
FAILING = {"io_uring_setup": errno.ENOSYS}  # through which a call would pass unseen

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_LONGEST_ADDRESS, _MESSAGE_BYTES, _DNS_PORT = 128, 64, 53
_LISTENING = "0A"
# The C library asks these about users and hosts unbidden, and then falls back on its files.
_NAME_SERVICES = re.compile(r"/(var/)?(run|lib)/(nscd|nslcd|sss|systemd/(userdb|resolve)|avahi)")


class SocketCalls:
    """Notes each socket that the program binds, and refuses any address that is another's.

    `refuse` hears of each refusal that is worth naming. `files` is the program's view of the
    files, if shapelog keeps it.
    """

    def __init__(self, refuse: Callable[[str], None], files: PrivateFiles | None) -> None:
        self._refuse, self._files = refuse, files
        self._own: set[int] = set()  # inodes
        self._paths: dict[str, int] = {}
        self.refused_lookup = False

    def admit(self, descriptor: int) -> None:
        """Lets the program reach a socket of ours."""
        self._own.add(os.fstat(descriptor).st_ino)

    def handlers(self) -> dict[str, Handler]:
        return {name: getattr(self, f"_{name}") for name in HELD}

    def _listen(self, call: HeldCall) -> None:
        self._own.add(_inode(call))

    def _bind(self, call: HeldCall) -> int | None:
        self._own.add(_inode(call))
        if (path := self._path(call, _address(call, *call.args[1:3]))) is None:
            return None
        self._paths[path] = _inode(call)
        if self._files is None:
            return None
        place = self._files.find(path)
        if place.is_private and not place.is_diverted:
            return None
        if os.path.lexists(place.actual):
            raise failure(errno.EADDRINUSE)
        self._paths[path] = _replace(call, socket.socket.bind, self._files.for_creating(place))
        return 0

    def _connect(self, call: HeldCall) -> int | None:
        self._check(call, address := _address(call, *call.args[1:3]))
        path = self._path(call, address)
        if self._files is None or path is None or not self._files.find(path).is_diverted:
            return None
        _replace(call, socket.socket.connect, self._files.find(path).actual)
        return 0

    def _sendto(self, call: HeldCall) -> int | None:
        address = _address(call, *call.args[4:6])
        try:
            self._check(call, address)
        except ConnectionRefusedError:
            if _protocol(call) == "udp":
                return call.args[2]  # lost on the way, which no sender of datagrams is told
            raise
        return None

    def _sendmsg(self, call: HeldCall, count: int = 1) -> None:
        for index in range(count):
            header = call.read(call.args[1] + index * _MESSAGE_BYTES, struct.calcsize("PI"))
            self._check(call, _address(call, *struct.unpack("PI", header)))

    def _sendmmsg(self, call: HeldCall) -> None:
        self._sendmsg(call, call.args[2] & 0xFFFFFFFF)

    def _path(self, call: HeldCall, address: bytes) -> str | None:
        """The full path in an address, if it is a Unix socket's and not an abstract one."""
        if _family(address) != socket.AF_UNIX or not (name := address[2:].partition(b"\0")[0]):
            return None
        path = Path(call.opened(AT_FDCWD), os.fsdecode(name))
        return self._files.find(str(path)).path if self._files else os.path.realpath(path)

    def _check(self, call: HeldCall, address: bytes) -> None:
        family = _family(address)
        if family == socket.AF_UNIX:
            self._check_unix(call, address)
        elif family in (socket.AF_INET, socket.AF_INET6):
            self._check_internet(call, address)
        elif family not in (socket.AF_UNSPEC, socket.AF_NETLINK):  # no peer, and the kernel
            self._refuse(f"a connection of address family {family}")
            raise failure(errno.ECONNREFUSED)

    def _check_unix(self, call: HeldCall, address: bytes) -> None:
        bound = {inode: name for inode, _, name in _unix_sockets() if name}
        if (path := self._path(call, address)) is not None:
            if self._paths.get(path) in bound:
                return
            if not (path in self._paths or os.path.exists(path)):
                raise failure(errno.ENOENT)
            if not (path in self._paths or _NAME_SERVICES.match(path)):
                self._refuse(f"a connection to {path}")
        else:
            name = os.fsdecode(address[2:].replace(b"\0", b"@"))
            holders = {inode for inode in bound if bound[inode] == name}
            if holders & self._own:
                return
            if holders:
                self._refuse(f"a connection to {name.rstrip('@')}")
        raise failure(errno.ECONNREFUSED)

    def _check_internet(self, call: HeldCall, address: bytes) -> None:
        port = int.from_bytes(address[2:4])
        host = _host(address[4:8] if _family(address) == socket.AF_INET else address[8:24])
        if host.is_unspecified:
            host = ipaddress.ip_address("127.0.0.1" if host.version == 4 else "::1")
        is_local = _is_local(host)
        holders = set(_holders(_protocol(call), host, port)) if is_local else set()
        if holders and holders <= self._own:
            return
        if port == _DNS_PORT:
            self.refused_lookup = True
        elif holders or not is_local:  # with nobody there, it would be refused anyway
            shown = host if host.version == 4 else f"[{host}]"
            self._refuse(f"a connection to {shown}:{port}")
        raise failure(errno.ECONNREFUSED)


def _address(call: HeldCall, pointer: int, size: int) -> bytes:
    return call.read(pointer, min(size & 0xFFFFFFFF, _LONGEST_ADDRESS)) if pointer else b""


def _family(address: bytes) -> int:
    return int.from_bytes(address[:2], "little")


def _inode(call: HeldCall) -> int:
    if not (found := re.fullmatch(r"socket:\[(\d+)]", call.opened(call.args[0]))):
        raise failure(errno.ENOTSOCK)
    return int(found[1])


def _protocol(call: HeldCall) -> str:
    """Such as tcp or udp, for either version of IP."""
    name = os.getxattr(
        f"/proc/{call.thread}/fd/{call.args[0] & 0xFFFFFFFF}", "system.sockprotoname"
    )
    return name.rstrip(b"\0").decode().lower().removesuffix("v6").removeprefix("mp")


def _host(packed: bytes) -> Address:
    if len(packed) not in (4, 16):
        raise failure(errno.EINVAL)
    host = ipaddress.ip_address(packed)
    return getattr(host, "ipv4_mapped", None) or host


def _is_local(host: Address) -> bool:
    """Whether it is this machine's. Choosing a route sends nothing."""
    if host.is_loopback:
        return True
    try:
        family = socket.AF_INET if host.version == 4 else socket.AF_INET6
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(host), 1))
            return probe.getsockname()[0] == str(host)
    except OSError:
        return False


def _table(name: str, columns: int) -> Iterator[list[str]]:
    path = Path("/proc/self/net", name)
    lines = path.read_bytes().splitlines()[1:] if path.exists() else []
    return (os.fsdecode(line).split(maxsplit=columns - 1) for line in lines)


def _holders(protocol: str, host: Address, port: int) -> Iterator[int]:
    """The inode of each socket that could receive what is sent there."""
    if protocol not in ("tcp", "udp"):
        return
    for row in (*_table(protocol, 11), *_table(f"{protocol}6", 11)):
        words, _, bound_port = row[1].partition(":")
        if int(bound_port, 16) == port and (protocol == "udp" or row[3] == _LISTENING):
            parts = (bytes.fromhex(words[i : i + 8])[::-1] for i in range(0, len(words), 8))
            bound = _host(b"".join(parts))
            if bound == host or (bound.is_unspecified and bound.version >= host.version):
                yield int(row[9])


def _unix_sockets() -> Iterator[tuple[int, int, str]]:
    """The inode, type and name of each."""
    rows = (row for row in _table("unix", 8) if len(row) > 6 and row[6].isdecimal())
    return ((int(row[6]), int(row[4], 16), "".join(row[7:])) for row in rows)


def _replace(call: HeldCall, act: Callable[[socket.socket, str], None], path: str) -> int:
    """Swaps the caller's socket for one that is bound or connected to a private path."""
    inode, descriptor = _inode(call), call.args[0] & 0xFFFFFFFF
    kind = next((kind for other, kind, _ in _unix_sockets() if other == inode), socket.SOCK_STREAM)
    details = Path(f"/proc/{call.thread}/fdinfo/{descriptor}").read_text().split()
    flags = int(details[details.index("flags:") + 1], 8)
    folder = os.open(Path(path).parent, os.O_PATH)  # the whole path may be too long for an address
    try:
        with socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK) as new:
            act(new, f"/proc/self/fd/{folder}/{Path(path).name}")
            new.setblocking(not flags & os.O_NONBLOCK)
            call.give(new.fileno(), flags, replacing=descriptor)
            return os.fstat(new.fileno()).st_ino
    finally:
        os.close(folder)
