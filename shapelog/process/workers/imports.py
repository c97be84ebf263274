"""Importing, in a worker, the code that the user has named. Never code that a log names."""

import importlib
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from shapelog._util.errors import ShapeLogError, first_line


def preload(*modules: str) -> None:
    """A server's setup. The user's modules may start CUDA, so they wait until after the fork."""
    for module in modules:
        importlib.import_module(module)


def absolute(name: str) -> str:
    """A worker runs in its own folder, so files need their full path."""
    return str(Path(name).expanduser().absolute()) if name.endswith(".py") else name


def user_folders(own_path: bool = True) -> list[str]:
    """Where the user's modules are looked for. Another interpreter must not see our own path."""
    folders = [str(Path.cwd())]
    if own_path:
        folders += filter(None, sys.path)
    return folders


def user_imports(names: Sequence[str], own_path: bool = True) -> tuple:
    """The task that lets a worker find the user's modules, and imports these ones."""
    return f"{__name__}:import_all", user_folders(own_path), list(map(absolute, names))


def source_files(name: str) -> list[Path]:
    """The files of a `.py` path, or of a module and its packages. Nothing is imported."""
    if name.endswith(".py"):
        return [Path(absolute(name))]
    files, folders = [], user_folders()
    importlib.invalidate_caches()
    for part in name.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        if spec is None:
            break
        if spec.origin:
            files.append(Path(spec.origin))
        folders = list(spec.submodule_search_locations or ())
    return files


def imported_files() -> list[str]:
    """The file of every module that this process has imported."""
    files = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def import_all(folders: Sequence[str], names: Sequence[str]) -> None:
    """Imports the user's modules and files, looking in `folders` too."""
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
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[free_name]
            raise
        return module
    except Exception as error:  # the user's code may raise anything
        cause = f"{type(error).__name__}: {first_line(error)}"
        frames = traceback.extract_tb(error.__traceback__)
        if place := next((frame for frame in frames if frame.name == "<module>"), None):
            cause += f", at line {place.lineno} of {Path(place.filename).name}"
        raise ShapeLogError(f"cannot import {name} ({cause}); check its name and code") from error
