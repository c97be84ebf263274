"""Importing, in a worker, the code that the user has named. Never code that a log names."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from shapelog.errors import ShapeLogError, first_line


def preload(*modules: str) -> None:
    """A server's setup. The user's modules may start CUDA, so they wait until after the fork."""
    for module in modules:
        importlib.import_module(module)


def absolute(name: str) -> str:
    """A worker runs in its own folder, so files need their full path."""
    return str(Path(name).expanduser().absolute()) if name.endswith(".py") else name


def user_imports(names: Sequence[str], own_path: bool = True) -> tuple:
    """The task that lets a worker find the user's modules, and imports these ones."""
    folders = [str(Path.cwd()), *(filter(None, sys.path) if own_path else ())]
    return f"{__name__}:import_all", folders, list(map(absolute, names))


def import_all(folders: Sequence[str], names: Sequence[str]) -> None:
    sys.path += [folder for folder in folders if folder not in sys.path]
    for name in names:
        import_user_module(name)


def import_user_module(name: str) -> ModuleType:
    """A module's name, or the path of a `.py` file."""
    try:
        if not name.endswith(".py"):
            return importlib.import_module(name)
        path = Path(name).resolve(strict=True)
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get("__file__") == str(path):
                return module
        sys.path.append(str(path.parent))
        free_name = path.stem
        while free_name in sys.modules:
            free_name += "_"
        spec: Any = importlib.util.spec_from_file_location(free_name, path)
        module = sys.modules[free_name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise ShapeLogError(f"cannot import {name} ({cause}); check its name and code") from error
