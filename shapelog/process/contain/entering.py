"""In a worker: putting itself, and all that it will start, under containment."""

import concurrent.futures
import os
import socket
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shapelog.process.contain import file_calls, hooks, landlock, linux, seccomp, sockets, view

_OFFLINE = {
    "WANDB_ERROR_REPORTING": "false",
    "COMET_MODE": "OFFLINE",
    "COMET_START_ONLINE": "0",
    "COMET_OFFLINE_DIRECTORY": ".cometml-runs",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "offline",
    "POLYAXON_IS_OFFLINE": "true",
    "DVC_STUDIO_OFFLINE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_NAMES_OF_SERVERS = (
    *("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"),
    *("TRACKIO_SPACE_ID", "SENTRY_DSN"),
)
# Each Python child runs this first. It then gives way to any module of the same name.
_SITECUSTOMIZE = """
import importlib.util, sys
sys.path.remove({folder!a})
if sys.version_info >= (3, 10):
    spec = importlib.util.spec_from_file_location("shapelog_hooks", {hooks!a})
    hooks = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(hooks)
    hooks.install(*{arguments!a})
this = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize"):
    import sitecustomize
else:
    sys.modules["sitecustomize"] = this
"""


@dataclass(frozen=True)
class Means:
    """How writes, and how sockets, are kept in. None leaves them free."""

    files: Literal["overlays", "landlock"] | None
    network: Literal["seccomp", "namespace"] | None


def enter(means: Means, scratch: Path, places: list[Path], channel_name: str) -> str | None:
    """Gives the reason if it cannot be done.

    It sends, to the socket of that name, the relay's listener and then seccomp's if there is one.
    Once it has, it must not touch a file until those are served.
    """
    try:
        with socket.socket(socket.AF_UNIX) as channel:
            channel.connect(channel_name)
            if means.files == "overlays":
                view.enter(scratch, places)
            elif means.network == "namespace":
                linux.unshare_mounts()  # for the privilege that comes with it
            if means.network == "namespace":
                linux.unshare_network()
            if means.files == "landlock":
                landlock.allow_writes_only_in(scratch / "tmp")
            with socket.create_server(("127.0.0.1", 0), backlog=128) as relay:
                _hand_over(means, channel, relay)
    except OSError as error:
        return error.strerror or repr(error)
    return None


def _hand_over(means: Means, channel: socket.socket, relay: socket.socket) -> None:
    held: list[str] = []
    failing = dict(sockets.FAILING)
    if means.network == "seccomp":
        held += sockets.HELD
    if means.files == "landlock":
        held += file_calls.HELD
        failing |= file_calls.FAILING
    listeners: concurrent.futures.Future[list[int]] = concurrent.futures.Future()

    def send() -> None:
        socket.send_fds(channel, [b"."], [relay.fileno(), *listeners.result()])

    # Sending is itself a held call, so it is left to a thread that is older than the filter.
    sender = threading.Thread(target=send)
    sender.start()
    found = []
    try:
        found += [seccomp.install(held, failing)] if held else []
    finally:
        listeners.set_result(found)
        sender.join()
    for listener in found:
        os.close(listener)


def settle(means: Means, scratch: Path, port: int, secret: str) -> str | None:
    """Readies the program's libraries. Gives the reason if its held calls go unanswered."""
    temporary = scratch if means.files == "overlays" else scratch / "tmp"
    arguments = f"http://127.0.0.1:{port}/{secret}", not means.network, means.files == "landlock"
    try:
        socket.create_connection(("127.0.0.1", port)).close()
        (site := temporary / ".python").mkdir(exist_ok=True)
        source = _SITECUSTOMIZE.format(folder=str(site), hooks=hooks.__file__, arguments=arguments)
        (site / "sitecustomize.py").write_text(source)
    except OSError as error:
        return f"answering its system calls: {error.strerror}"
    paths = str(site), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if means.files:
        os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary)))
        tempfile.tempdir = None
    if means.network:
        _take_trackers_offline()
    hooks.install(*arguments)
    return None


def _take_trackers_offline() -> None:
    os.environ.update(_OFFLINE)
    if os.environ.get("WANDB_MODE") != "disabled":
        os.environ["WANDB_MODE"] = "offline"
    for name in _NAMES_OF_SERVERS:
        os.environ.pop(name, None)
