"""Finding the config of an `hf:` model, in a folder, the hub's cache, our table or the hub."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from transformers import AutoConfig

from shapelog._util.errors import ShapeLogError, first_line
from shapelog.collect.suites.builtin.table import Model
from shapelog.collect.suites.hub_configs import HUB_CONFIGS
from shapelog.collect.suites.protocol import Request

# The denoiser of a whole pipeline is in one of its folders.
_FILES = ("config.json", "transformer/config.json", "unet/config.json")


def load_config(model: Model, request: Request, folder: Path) -> tuple[Any, bool]:
    """The config, and whether it came from our table. That of a diffusers model is a dict."""
    if model.config is not None:
        return AutoConfig.for_model(**model.config), model.config in HUB_CONFIGS.values()
    local = folder / Path(model.source).expanduser()
    source = model.source
    options = {"trust_remote_code": request.trust_remote_code}
    if local.exists():
        with _explained(request, "mend its config.json"):
            return _local_config(local, **options), False
    with contextlib.suppress(Exception):  # the same call below reports it
        return AutoConfig.from_pretrained(source, local_files_only=True, **options), False
    if source in HUB_CONFIGS and not request.download:
        return AutoConfig.for_model(**HUB_CONFIGS[source]), True
    with _explained(request, "name a hub id, or a folder that holds a config.json"):
        try:
            return AutoConfig.from_pretrained(source, **options), False
        except ValueError:  # the repository is there, but is not one of transformers'
            if config := _diffusers_config_on_hub(source):
                return config, False
            raise


def _diffusers_config_on_hub(repository: str) -> dict[str, Any] | None:
    for name in _FILES:
        with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            fields = json.loads(
                Path(huggingface_hub.hf_hub_download(repository, name)).read_bytes()
            )
            return fields if "_class_name" in fields else None
    return None


def _local_config(path: Path, **options: Any) -> Any:
    """From a copy in plain UTF-8, since transformers reads no byte-order mark and no UTF-16."""
    file = next((file for file in (path, *(path / n for n in _FILES)) if file.is_file()), None)
    if file is None:
        raise ShapeLogError(f"{path} holds no config.json; name a model's folder, or a hub id")
    fields = json.loads(file.read_bytes())
    if "_class_name" in fields:
        return fields
    if (beside := file.with_name("hf_quant_config.json")).is_file():  # as ModelOpt saves it
        fields.setdefault("quantization_config", json.loads(beside.read_bytes())["quantization"])
    with tempfile.NamedTemporaryFile("w", suffix=".json") as copy:
        json.dump(fields, copy)
        copy.flush()
        return AutoConfig.from_pretrained(
            str(file.parent), local_files_only=True, _configuration_file=copy.name, **options
        )


@contextlib.contextmanager
def _explained(request: Request, remedy: str) -> Iterator[None]:
    try:
        yield
    except ShapeLogError:
        raise
    except Exception as error:  # transformers and the hub's client raise many kinds
        if "trust_remote_code" in str(error):
            raise ShapeLogError(
                f"{request.model} needs code from its repository; --trust-remote-code runs it"
            ) from error
        raise ShapeLogError(
            f"no config for {request.model} ({first_line(error, 160)}); {remedy}"
        ) from error
