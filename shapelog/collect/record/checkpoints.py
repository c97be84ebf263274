"""`from_pretrained` on the simulator, which needs no weights that are not on this machine."""

import contextlib
import functools
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from shapelog._util.importing import after_import
from shapelog.core.caveats import Caveat

_NO_TENSORS = b'{"__metadata__":{"format":"pt"}}'


@contextlib.contextmanager
def without_downloads(caveat: Callable[[str], None]) -> Iterator[None]:
    """Both libraries are changed for good, as the process ends with the script."""
    with (
        after_import("transformers.modeling_utils", functools.partial(_transformers, caveat)),
        after_import("diffusers.models.modeling_utils", functools.partial(_diffusers, caveat)),
    ):
        yield


def _transformers(caveat: Callable[[str], None], module: Any) -> None:
    """An empty checkpoint stands in, so that the library itself makes every weight."""
    find_files = module._get_resolved_checkpoint_files
    quiet = logging.getLogger(module.__name__)

    def find_local_files(**request: Any) -> tuple:
        if "download_kwargs" in request:
            request["download_kwargs"] = {**request["download_kwargs"], "local_files_only": True}
        else:
            request["local_files_only"] = True
        try:
            return find_files(**request)
        except OSError:
            caveat(Caveat.WEIGHTS)
            quiet.setLevel(logging.ERROR)  # or it would list every weight as missing
            empty = Path(tempfile.mkdtemp(), "model.safetensors")
            empty.write_bytes(len(_NO_TENSORS).to_bytes(8, "little") + _NO_TENSORS)
            return [str(empty)], None

    module._get_resolved_checkpoint_files = find_local_files


def _diffusers(caveat: Callable[[str], None], module: ModuleType) -> None:
    load = module.ModelMixin.from_pretrained.__func__

    @functools.wraps(load)
    def from_pretrained(cls: Any, name: Any, **options: Any) -> Any:
        with contextlib.suppress(OSError):
            return load(cls, name, **options | {"local_files_only": True})
        place = {k: options[k] for k in ("subfolder", "revision", "token") if k in options}
        network = cls.from_config(cls.load_config(name, **place)).eval()
        caveat(Caveat.WEIGHTS)
        dtype = options.get("torch_dtype") or options.get("dtype")
        return network.to(dtype) if dtype else network

    module.ModelMixin.from_pretrained = classmethod(from_pretrained)
