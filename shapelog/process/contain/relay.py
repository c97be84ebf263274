"""Fetching downloads for a contained program, and keeping them in the real caches.

The program's libraries send their requests here (see `hooks`), and write the answers into their
own view as usual. The real caches get the relay's own copy, never a file of the program's.
"""

import contextlib
import http.client
import http.server
import json
import os
import re
import secrets
import shutil
import socket
import tempfile
import threading
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shapelog._util.atomic import atomic
from shapelog._util.errors import ShapeLogError
from shapelog.process.contain.hooks import TICKET_HEADER, is_download

_NOT_PASSED_ON = {
    *("host", "connection", "keep-alive", "transfer-encoding", "accept-encoding"),
    TICKET_HEADER.lower(),
}
_CHUNK_BYTES = 1 << 20
_PATIENCE = 120  # seconds of silence from a server
# What the two libraries write in a cache besides the files themselves.
_BOOKKEEPING = re.compile(
    r"/\.locks/|/(models|datasets|spaces|kernels)--[^/]+/(refs|trees|\.no_exist)/"
    r"|/(CACHEDIR\.TAG|hub/trusted_list|huggingface/\.[^/]+)$"
)


class Relay:
    """Passes on requests that only read. `refuse` hears of any other."""

    def __init__(self, scratch: Path, refuse: Callable[[str], None]) -> None:
        self.secret = secrets.token_hex(16)  # other users of the machine can reach its port
        self.refuse = refuse
        self.downloads = 0  # how many went into a real cache
        self._scratch = scratch
        self._seen: dict[Path, int] = {}  # each download in the view, and its time of change

    @contextlib.contextmanager
    def serving(self, listener: socket.socket) -> Iterator[None]:
        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    connection = listener.accept()[0]
                    threading.Thread(target=self._serve, args=[connection], daemon=True).start()

        thread = threading.Thread(target=accept, daemon=True)
        thread.start()
        with listener:
            try:
                yield
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                thread.join()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, http.client.HTTPException):
            _Request(connection, ("", 0), self)  # type: ignore[arg-type]

    def copy_for(self, ticket: str) -> Path:
        """Where the relay keeps what it fetched under a ticket."""
        return self._scratch / f"download-{ticket.encode().hex()}"

    def keep(self, ticket: str, path: str, seen: dict[str, int], **extras: Any) -> None:
        """Adds a finished download to a real cache, in which nothing is ever replaced."""
        self._seen |= {Path(name): changed for name, changed in seen.items()}
        copy, target = self.copy_for(ticket), Path(path)
        with contextlib.suppress(OSError, ShapeLogError):  # such as a cache that is read-only
            if not target.is_relative_to(self._scratch):
                self._add(copy, target, **extras)
        copy.unlink(missing_ok=True)

    def _add(
        self,
        copy: Path,
        target: Path,
        unpack: bool = False,
        link: str | None = None,
        ref: tuple[str, str] | None = None,
    ) -> None:
        if copy.exists() and not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            if unpack:
                _unpack(copy, target)
            else:
                with atomic(target) as draft:
                    shutil.move(copy, draft)
            self.downloads += 1
        if target.exists() and link is not None and not os.path.lexists(link):
            Path(link).parent.mkdir(parents=True, exist_ok=True)
            Path(link).symlink_to(os.path.relpath(target, Path(link).parent))
        if target.exists() and ref is not None and not os.path.lexists(ref[0]):
            Path(ref[0]).parent.mkdir(parents=True, exist_ok=True)
            with atomic(Path(ref[0])) as draft:
                draft.write_text(ref[1])

    def is_downloaded(self, path: Path, entry: Path) -> bool:
        """Whether an entry of the view is a download, as it came, rather than the program's."""
        return self._seen.get(path) == entry.lstat().st_mtime_ns or bool(
            _BOOKKEEPING.search(str(path))
        )


def _unpack(archive: Path, target: Path) -> None:
    """A repository's archive holds one folder."""
    with tempfile.TemporaryDirectory(dir=target.parent) as beside, zipfile.ZipFile(archive) as file:
        file.extractall(beside)
        next(Path(beside).iterdir()).rename(target)


class _Request(http.server.BaseHTTPRequestHandler):
    """Its path is /SECRET/fetch?URL, /SECRET/keep or /SECRET/refused."""

    def _handle(self) -> None:
        relay: Relay = self.server  # type: ignore[assignment]
        action, _, quoted = self.path.partition("?")
        url = urllib.parse.unquote(quoted)
        is_fetch = action == f"/{relay.secret}/fetch"
        if is_fetch and not is_download(self.command, url):
            parts = urllib.parse.urlsplit(url)
            relay.refuse(f"an upload to {parts.netloc.rpartition('@')[2]}")
            self._body()
            self.send_error(403, "shapelog lets a simulated run only download; see --allow-network")
        elif is_fetch:
            self._fetch(url, relay)
        elif action in (f"/{relay.secret}/keep", f"/{relay.secret}/refused"):
            act: Any = relay.keep if action.endswith("keep") else relay.refuse
            act(**json.loads(self._body()))
            self.send_response_only(204)
            self.end_headers()
        else:
            self.send_error(404)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _handle

    def _body(self) -> bytes:
        return self.rfile.read(int(self.headers["Content-Length"] or 0))

    def _fetch(self, url: str, relay: Relay) -> None:
        """If the server cannot be reached we hang up, and the library falls back on its cache."""
        headers = {k: v for k, v in self.headers.items() if k.lower() not in _NOT_PASSED_ON}
        request = urllib.request.Request(url, self._body() or None, headers, method=self.command)
        with _opener().open(request, timeout=_PATIENCE) as response:
            self.send_response_only(response.status, response.reason)
            for name, value in response.headers.items():
                if name.lower() not in _NOT_PASSED_ON:
                    self.send_header(name, value)
            self.end_headers()
            ticket = self.headers[TICKET_HEADER]
            is_kept = ticket and (self.command, response.status) == ("GET", 200)
            self._pass_on(response, relay.copy_for(ticket) if is_kept else None)

    def _pass_on(self, response: http.client.HTTPResponse, copy: Path | None) -> None:
        """The copy is whole before the program has the last byte, and is otherwise removed."""
        try:
            with (copy or Path(os.devnull)).open("wb") as file:
                while chunk := response.read1(_CHUNK_BYTES):
                    file.write(chunk)
                    file.flush()
                    self.wfile.write(chunk)
            if response.length:
                raise http.client.IncompleteRead(b"")
        except BaseException:
            if copy is not None:
                copy.unlink(missing_ok=True)
            raise

    def log_message(self, *_: Any) -> None:
        pass


def _opener() -> urllib.request.OpenerDirector:
    """One that leaves redirects and errors to the program, and speaks nothing but HTTP."""
    opener = urllib.request.OpenerDirector()
    for handler in ("ProxyHandler", "HTTPHandler", "HTTPSHandler", "UnknownHandler"):
        opener.add_handler(getattr(urllib.request, handler)())
    return opener
