"""In each Python process of a contained program: changes to the libraries that it imports.

`huggingface_hub` and `torch.hub` download through the relay, and trackers stay offline. A child
may be another interpreter, so this file stands alone and needs only the standard library.
"""

import contextlib
import functools
import importlib.machinery
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

TICKET_HEADER = "Shapelog-Ticket"  # asks the relay to keep a copy of the answer, under this name

_relay = ""
_network_is_open = False
_current = threading.local()


def is_download(method: str, url: str) -> bool:
    """The hub takes one question, about a repository's paths, as a POST."""
    parts = urllib.parse.urlsplit(url).path.split("/")
    asks_for_paths = method == "POST" and "api" in parts and "paths-info" in parts[-2:-1]
    return method in ("GET", "HEAD") or asks_for_paths


def install(relay: str, network_is_open: bool, calls_are_diverted: bool) -> None:
    """`relay` is the relay's URL."""
    global _relay, _network_is_open
    _relay, _network_is_open = relay, network_is_open
    patches = {"torch.hub": _patch_torch_hub, "huggingface_hub.file_download": _patch_hub_cache}
    patches["huggingface_hub.utils._http"] = _patch_hub_requests
    if not network_is_open:
        patches |= {"wandb": _patch_wandb, "mlflow": _patch_mlflow}
        _wrap(socket, "getaddrinfo", _name_failed_lookup)
    if calls_are_diverted:
        _wrap(os, "chdir", lambda chdir, path: chdir(_actual_folder(path)))
        _wrap(subprocess.Popen, "__init__", _start_in_actual_folder)
        _wrap(signal, "signal", _set_handler)
    for name in patches.keys() & sys.modules.keys():
        patches.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _Patcher(patches))


class _Patcher:
    """Patches a module as soon as it has run."""

    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._patches:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            _wrap(spec.loader, "exec_module", functools.partial(self._run, name))
        return spec

    def _run(self, name: str, run: Callable, module: Any) -> None:
        run(module)
        self._patches[name](module)


def _wrap(owner: Any, name: str, wrapper: Callable) -> None:
    """`wrapper` gets the original, and then the call's arguments."""
    if (original := getattr(owner, name, None)) is not None:
        wrapped = functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k))
        setattr(owner, name, wrapped)


def _tell(action: str, **facts: Any) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(f"{_relay}/{action}", json.dumps(facts).encode()).close()


def _relayed(url: Any) -> str:
    return f"{_relay}/fetch?{urllib.parse.quote(str(url), safe='')}"


def _ticket() -> dict[str, str]:
    return {TICKET_HEADER: ticket} if (ticket := getattr(_current, "ticket", None)) else {}


def _goes_direct() -> bool:
    return _network_is_open and not _ticket()


@contextlib.contextmanager
def _new_ticket() -> Iterator[str]:
    _current.ticket = uuid.uuid4().hex
    try:
        yield _current.ticket
    finally:
        _current.ticket = None


def _keep(ticket: str, path: Path, seen: list[Path], **extras: Any) -> None:
    times = {str(file): file.lstat().st_mtime_ns for file in seen}
    _tell("keep", ticket=ticket, path=str(path), seen=times, **extras)


class _RelayHandler(urllib.request.BaseHandler):
    """Stands in for the network, beneath urllib's handling of redirects and errors."""

    handler_order = 0

    def http_open(self, request: urllib.request.Request) -> Any:
        headers = dict(request.header_items()) | _ticket()
        relayed = urllib.request.Request(
            _relayed(request.full_url), request.data, headers, method=request.get_method()
        )
        relayed.timeout = request.timeout
        try:
            response = urllib.request.HTTPHandler().http_open(relayed)
        except ConnectionError:
            raise urllib.error.URLError(f"cannot reach {request.host}") from None
        response.url = request.full_url
        return response

    https_open = http_open


def _patch_torch_hub(hub: Any) -> None:
    def urlopen(original: Callable, *args: Any, **kwargs: Any) -> Any:
        opener = urllib.request.build_opener(_RelayHandler)
        return (original if _goes_direct() else opener.open)(*args, **kwargs)

    def download(original: Callable, url: str, dst: Any, *args: Any, **kwargs: Any) -> None:
        path = Path(dst).expanduser().resolve()
        if _ticket() or not path.is_relative_to(Path(hub.get_dir()).resolve()):
            original(url, dst, *args, **kwargs)
            return
        with _new_ticket() as ticket:
            original(url, dst, *args, **kwargs)
        _keep(ticket, path, [path])

    def get_repository(original: Callable, *args: Any, **kwargs: Any) -> str:
        before = set(Path(hub.get_dir()).resolve().glob("*"))
        with _new_ticket() as ticket:  # the archive is the last thing that it fetches
            folder = original(*args, **kwargs)
        if (path := Path(folder).resolve()) not in before:
            _keep(ticket, path, list(path.rglob("*")), unpack=True)
        return folder

    _wrap(hub, "urlopen", urlopen)
    _wrap(hub, "download_url_to_file", download)
    _wrap(hub, "_get_cache_or_reload", get_repository)


def _patch_hub_cache(file_download: Any) -> None:
    def download(original: Callable, **request: Any) -> Any:
        with _new_ticket() as ticket:
            found = original(**request)
        if isinstance(found, str) and Path(found).is_symlink():
            link = Path(found)
            blob = Path(os.path.normpath(link.parent / link.readlink()))
            snapshot = link.parents[request["filename"].count("/")]
            ref = str(snapshot.parents[1] / "refs" / request["revision"]), snapshot.name
            is_named = request["revision"] != snapshot.name
            _keep(ticket, blob, [blob, link], link=found, ref=ref if is_named else None)
        return found

    file_download.constants.HF_HUB_DISABLE_XET = True  # which has connections of its own
    _wrap(file_download, "_hf_hub_download_to_cache_dir", download)


def _patch_hub_requests(module: Any) -> None:
    """Version 0 is built on requests, and later ones on httpx or its successor."""
    if httpx := getattr(module, "httpx2", None) or getattr(module, "httpx", None):
        module.close_session()
        _wrap(module, "_GLOBAL_CLIENT_FACTORY", lambda make: _relayed_client(httpx, make()))
    else:
        _wrap(module.UniqueRequestIdAdapter, "send", _send_relayed)


def _relayed_client(httpx: Any, client: Any) -> Any:
    class Transport(httpx.HTTPTransport):
        def handle_request(self, request: Any) -> Any:
            parts = {name: getattr(request, name) for name in ("headers", "stream", "extensions")}
            relayed = httpx.Request(request.method, _relayed(request.url), **parts)
            relayed.headers.update(_ticket())
            try:
                return super().handle_request(relayed)
            except httpx.RemoteProtocolError:
                raise httpx.ConnectError(f"cannot reach {request.url.host}") from None

    relay = Transport(verify=False)  # it speaks no TLS, so loading certificates would be a waste
    _wrap(client, "_transport_for_url", lambda usual, url: usual(url) if _goes_direct() else relay)
    return client


def _send_relayed(send: Callable, adapter: Any, request: Any, **options: Any) -> Any:
    if _goes_direct():
        return send(adapter, request, **options)
    relayed = request.copy()
    relayed.url = _relayed(request.url)
    relayed.headers.update(_ticket())
    response = send(adapter, relayed, **options | {"proxies": {}})
    response.url, response.request = request.url, request
    return response


def _patch_wandb(wandb: Any) -> None:
    """An argument would outrank the environment."""

    def init(original: Callable, *args: Any, **kwargs: Any) -> Any:
        mode = "disabled" if kwargs.get("mode") == "disabled" else None
        mode = mode or ("disabled" if os.environ.get("WANDB_MODE") == "disabled" else "offline")
        return original(*args, **kwargs | {"mode": mode})

    _wrap(wandb, "init", init)
    _wrap(wandb, "login", lambda *_, **__: True)


def _patch_mlflow(mlflow: Any) -> None:
    """It has no offline mode, but logs to the working folder unless it is told of a server."""

    def set_uri(original: Callable, uri: Any) -> None:
        if urllib.parse.urlsplit(str(uri)).scheme in ("file", "sqlite") or Path(str(uri)).exists():
            original(uri)

    _wrap(mlflow, "set_tracking_uri", set_uri)


def _name_failed_lookup(look_up: Callable, host: Any, port: Any, *args: Any, **kwargs: Any) -> Any:
    """Only here is the host's name known. The kernel sees just a question to a name server."""
    try:
        return look_up(host, port, *args, **kwargs)
    except socket.gaierror:
        if host and port:
            _tell("refused", what=f"a connection to {os.fsdecode(host)}:{port}")
        raise


def _actual_folder(path: Any) -> Any:
    """No other process can change our working folder, so the kernel needs the path it knows."""
    if path is None or isinstance(path, int):
        return path
    descriptor = os.open(path, os.O_PATH | os.O_DIRECTORY)
    try:
        return Path(f"/proc/self/fd/{descriptor}").readlink()
    finally:
        os.close(descriptor)


def _start_in_actual_folder(start: Callable, *args: Any, **kwargs: Any) -> None:
    with contextlib.suppress(KeyError, OSError):  # `start` reports a missing folder
        kwargs["cwd"] = _actual_folder(kwargs["cwd"])
    start(*args, **kwargs)


def _set_handler(set_handler: Callable, number: int, handler: Any) -> Any:
    """A data loader listens for its children's ends, which must not interrupt a held call."""
    previous = set_handler(number, handler)
    if number == signal.SIGCHLD:
        signal.siginterrupt(number, False)
    return previous
