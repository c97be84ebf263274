"""Running without downloads: what is on disk is used, and the rest is stood in for.

These patches last for the life of the process, which is one run.
"""

import importlib.abc
import importlib.util
import ipaddress
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from shapelog.collect.suites.hub_configs import HUB_CONFIGS

_CONFIG_OPTIONS = ("return_unused_kwargs", "name_or_path")  # the others are about downloading


class NoDownload(OSError):
    """Something tried to reach another host."""


class RandomWeights(dict):
    """A checkpoint that leaves a model's weights as they were made."""


def go_offline(caveats: set[str]) -> None:
    """Each stand-in adds to `caveats` when it is used."""
    sys.addaudithook(_refuse_other_hosts)
    # torchbench asks for a token even where it downloads nothing.
    os.environ.setdefault("HUGGING_FACE_HUB_TOKEN", "")

    def random_weights(*_: Any, **__: Any) -> RandomWeights:
        caveats.add("weights")
        return RandomWeights()

    def patch(module: str, name: str, stand_in: Callable) -> None:
        when_imported(module, lambda found: _fall_back(found, name, stand_in))

    patch("torch.hub", "load_state_dict_from_url", random_weights)
    patch("timm.models._builder", "load_pretrained", random_weights)
    patch("doctr.models.utils.pytorch", "load_pretrained_params", random_weights)
    when_imported("transformers.configuration_utils", lambda m: _stand_in_configs(m, caveats))
    when_imported("transformers.modeling_utils", lambda m: _stand_in_models(m, caveats))


def allow_random_weights(caveats: set[str]) -> None:
    """Read an empty checkpoint file as `RandomWeights`, and let any module load those."""
    real_load = torch.load

    def load(source: Any, *args: Any, **kwargs: Any) -> Any:
        name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        if isinstance(name, str | os.PathLike) and Path(name).stat().st_size == 0:
            caveats.add("weights")
            return RandomWeights()
        return real_load(source, *args, **kwargs)

    torch.load = load  # type: ignore[assignment]
    load_state_dict = torch.nn.Module.load_state_dict

    def load_unless_random(module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(state_dict, RandomWeights):
            state_dict = module.state_dict()
        return load_state_dict(module, state_dict, *args, **kwargs)

    torch.nn.Module.load_state_dict = load_unless_random  # type: ignore[method-assign, assignment]


def _refuse_other_hosts(event: str, args: tuple) -> None:
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host in (None, "", "localhost", os.uname().nodename)
    if not local:
        raise NoDownload(f"needs a download from {host}; --download allows it")


def _fall_back(module: ModuleType, name: str, stand_in: Callable) -> None:
    """Try the real function, which reads its cache, and use `stand_in` if it needs the network."""
    real = getattr(module, name)

    def real_or_stand_in(*args: Any, **kwargs: Any) -> Any:
        try:
            return real(*args, **kwargs)
        except OSError:
            return stand_in(*args, **kwargs)

    for importer in list(sys.modules.values()):  # some have bound it by `from ... import`
        if getattr(importer, "__dict__", {}).get(name) is real:
            setattr(importer, name, real_or_stand_in)


def _stand_in_configs(module: Any, caveats: set[str]) -> None:
    config_class = getattr(module, "PreTrainedConfig", None) or module.PretrainedConfig
    real = config_class.get_config_dict.__func__

    def get_config_dict(cls: type, name: Any, **options: Any) -> tuple[dict, dict]:
        try:
            return real(cls, name, **options)
        except OSError as error:
            if name not in HUB_CONFIGS:
                raise NoDownload(f"needs the config of {name}; --download fetches it") from error
        caveats.add("config")
        unused = {key: value for key, value in options.items() if key in _CONFIG_OPTIONS}
        return dict(HUB_CONFIGS[name]), unused

    config_class.get_config_dict = classmethod(get_config_dict)


def _stand_in_models(module: Any, caveats: set[str]) -> None:
    real = module.PreTrainedModel.from_pretrained.__func__

    def from_pretrained(cls: Any, name: Any, *args: Any, **options: Any) -> Any:
        try:
            return real(cls, name, *args, **options)
        except OSError:
            pass
        except AttributeError as error:
            # Offline, transformers 4 may look at the suffix of a file that it did not find.
            if (error.obj, error.name) != (None, "endswith"):
                raise
        caveats.add("weights")
        config = options.get("config") or cls.config_class.from_pretrained(name)
        return cls(config).eval()

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    """Patch a module now if it is loaded, or else as it loads. Most runs never need it."""
    if name in sys.modules:
        patch(sys.modules[name])
        return

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, wanted: str, *_: Any) -> Any:  # type: ignore[override]
            if wanted != name:
                return None
            sys.meta_path.remove(self)
            spec: Any = importlib.util.find_spec(name)
            if spec is not None:
                execute = spec.loader.exec_module

                def execute_and_patch(module: ModuleType) -> None:
                    execute(module)
                    patch(module)

                spec.loader.exec_module = execute_and_patch
            return spec

    sys.meta_path.insert(0, Finder())
