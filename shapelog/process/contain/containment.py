"""The near side: containing one worker, and sorting out what it wrote."""

import contextlib
import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from shapelog._util.errors import ShapeLogError
from shapelog._util.text import plural, printable
from shapelog.process.contain import mounts, seccomp
from shapelog.process.contain.entering import Means
from shapelog.process.contain.file_calls import FileCalls
from shapelog.process.contain.layers import Layer, is_deletion
from shapelog.process.contain.private_files import PrivateFiles
from shapelog.process.contain.relay import Relay
from shapelog.process.contain.sockets import SocketCalls
from shapelog.process.workers import Worker, WorkerFailure
from shapelog.process.workers.scratch import scratch_folder

_log = logging.getLogger(__name__)

_ENTERING = "shapelog.process.contain.entering"


@dataclass(frozen=True)
class Writes:
    """What a contained program did to its view of the files."""

    folder: Path | None = None  # holds each file that it wrote, under that file's full path
    files: int = 0
    deletions: int = 0
    downloads: int = 0
    could_upload: bool = False

    def notes(self) -> list[str]:
        notes = []
        if self.folder is not None:
            files = plural(self.files, "file")
            claim = "your files are unchanged"
            if self.could_upload:
                claim = "its writes were contained, but not what it sent to servers"
            notes.append(f"{claim}; it wrote {files} of simulated data to {self.folder}")
        if self.deletions:
            notes.append(
                f"it deleted or renamed {plural(self.deletions, 'path')} in its own view only"
            )
        if self.downloads:
            notes.append(f"{plural(self.downloads, 'download')} went into the real caches")
        return notes


class Containment:
    """Starts a worker under containment, and stops it on exit. Then `writes` is known.

    `files` and `network` say what is to be kept from it. With neither, it is only stopped.
    `places` are paths that it is likely to write to, besides its working folder. `prepare` runs
    on the worker beforehand, and again if it has to start afresh. Each refusal is logged.
    """

    def __init__(
        self,
        worker: Worker,
        places: Sequence[Path] = (),
        *,
        files: bool = True,
        network: bool = True,
        prepare: Callable[[], object] = lambda: None,
    ) -> None:
        self._worker, self._places = worker, [*places, *_cache_folders()]
        self._keeps_files, self._keeps_network = files, network
        self._prepare = prepare
        self._refused: set[str] = set()
        self._means: Means | None = None
        self.writes = Writes()

    def __enter__(self) -> Self:
        if not (self._keeps_files or self._keeps_network):
            self._prepare()
            return self
        if sys.platform != "linux":
            raise self._refusal(["that needs Linux"])
        obstacles = []
        for means in self._choices():
            with contextlib.ExitStack() as stack:
                if (obstacle := self._try(means, stack)) is None:
                    self._means, self._clean_up = means, stack.pop_all()
                    return self
            obstacles.append(obstacle)
        raise self._refusal(obstacles)

    def _choices(self) -> list[Means]:
        """Overlays are the faster, but leave a disk that does not take them read-only."""
        kinds: list[Any] = ["overlays", "landlock"] if self._keeps_files else [None]
        if not mounts.overlays_suffice([Path.cwd(), *self._places]):
            kinds.reverse()
        if not self._keeps_network:
            return [Means(kind, None) for kind in kinds]
        last_resort = Means("overlays" if self._keeps_files else None, "namespace")
        return [*(Means(kind, "seccomp") for kind in kinds), last_resort]

    def _try(self, means: Means, stack: contextlib.ExitStack) -> str | None:
        """Gives the reason if these means do not work here."""
        parent = _layers_parent() if means.files == "overlays" else Path(tempfile.gettempdir())
        if parent is None:
            return "no temporary folder is on a local disk, which TMPDIR can name"
        self._scratch = stack.enter_context(scratch_folder(parent)).resolve()
        (self._scratch / "tmp").mkdir()
        self._files = PrivateFiles(self._scratch) if means.files == "landlock" else None
        self._sockets = SocketCalls(self._refuse, self._files)
        self._relay = Relay(self._scratch, self._refuse)
        self._serving = stack.enter_context(contextlib.ExitStack())
        stack.callback(self._worker.stop)
        self._prepare()
        try:
            with socket.socket(socket.AF_UNIX) as door:
                door.bind(name := f"\0shapelog-{secrets.token_hex(16)}")
                door.listen()
                task = f"{_ENTERING}:enter", means, self._scratch, self._places, name
                if (obstacle := self._worker.call(*task)) is not None:
                    return obstacle
                with door.accept()[0] as channel:
                    port = self._serve(*socket.recv_fds(channel, 1, 2)[1])
            return self._worker.call(
                f"{_ENTERING}:settle", means, self._scratch, port, self._relay.secret
            )
        except WorkerFailure as failure:
            return str(failure)

    def _serve(self, relay: int, held_calls: int | None = None) -> int:
        """Starts to answer the worker's requests and held calls. Gives the relay's port."""
        self._sockets.admit(relay)
        listener = socket.socket(fileno=relay)
        self._serving.enter_context(self._relay.serving(listener))
        if held_calls is not None:
            handlers = self._sockets.handlers()
            handlers |= FileCalls(self._files).handlers() if self._files else {}
            self._serving.enter_context(seccomp.answering(held_calls, handlers))
        return listener.getsockname()[1]

    def _refuse(self, what: str) -> None:
        if what not in self._refused:
            self._refused.add(what)
            with contextlib.suppress(Exception):  # a closed stream must not let the call through
                _log.info(
                    f"refused {printable(what)}, as this run's numbers are made up; "
                    "--allow-network lets it through"
                )

    def _refusal(self, obstacles: list[str]) -> ShapeLogError:
        flags = ["--allow-writes"] * self._keeps_files + ["--allow-network"] * self._keeps_network
        return ShapeLogError(
            f"cannot contain a simulated run here ({'; '.join(dict.fromkeys(obstacles))}); "
            f"--device cpu runs it for real, and {' '.join(flags)} lets its made-up numbers out"
        )

    def __exit__(self, *exception: Any) -> None:
        self._worker.stop()
        if self._means is None:
            return
        with self._clean_up:
            self._serving.close()
            if self._sockets.refused_lookup and not self._refused:
                self._refuse("a look-up of a host's name")
            if self._means.network == "namespace":
                _log.info("the network was closed to it, but for downloads; see --allow-network")
            self.writes = self._sort_out()

    def _sort_out(self) -> Writes:
        if self._files is not None:
            deletions, entries = self._files.deletions(), list(self._files.written())
        else:
            entries = [item for layer in Layer.all_in(self._scratch) for item in layer.entries()]
            deletions = sum(is_deletion(entry) for _, entry in entries)
        written = {
            path: entry
            for path, entry in entries
            if (entry.is_symlink() or entry.is_file())
            and "__pycache__" not in path.parts
            and not self._relay.is_downloaded(path, entry)
        }
        folder = None
        if written:
            folder = Path(tempfile.mkdtemp(prefix="shapelog-output-", dir=self._scratch.parent))
            for path, entry in written.items():
                os.renames(entry, folder / path.relative_to("/"))
        could_upload = not self._keeps_network
        return Writes(folder, len(written), deletions, self._relay.downloads, could_upload)


def _cache_folders() -> list[Path]:
    usual = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    variables = "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"
    named = *filter(None, map(os.environ.get, variables)), f"{usual}/huggingface", f"{usual}/torch"
    return [Path(name).expanduser().absolute() for name in named]


def _layers_parent() -> Path | None:
    """An upper layer needs a local file system that is no overlay, as a container's /tmp is."""
    mounted = mounts.file_systems()
    for name in (tempfile.gettempdir(), "/var/tmp", "~/.cache", "/dev/shm"):
        parent = Path(name).expanduser().resolve()
        if mounts.file_system_of(parent, mounted) in mounts.HOLD_LAYERS:
            with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=parent) as probe:
                os.setxattr(probe.fileno(), "user.overlay.probe", b"")
                return parent
    return None
