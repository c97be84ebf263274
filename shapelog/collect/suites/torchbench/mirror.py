"""A throwaway mirror of the checkout, as models write checkpoints and data beside their code."""

import functools
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

_COPIED_UP_TO = 256 << 10  # bytes; larger files are linked until something writes to them
_WRITING = os.O_WRONLY | os.O_RDWR
# For each audit event, how many of its first arguments are paths that it changes.
_PATHS_CHANGED = {"os.mkdir": 1, "os.remove": 1, "os.rmdir": 1, "shutil.rmtree": 1, "os.rename": 2}


def enter_mirror(checkout: Path, package: str | None) -> Path:
    """Make the mirror in the working folder, and import torchbench from it. Gives its package."""
    root = Path("torchbench").absolute()
    code = Path("torchbenchmark")
    # The detectron2 wrapper resolves links to find its data.
    own = [code / "data", code / "util/framework/detectron2"]
    if package:
        own.append(code / package)
    _mirror(checkout, root, Path(), own)
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(root))
    _copy_on_write(root)
    return root / code


def enter_detectron2(checkout: Path) -> None:
    """Import detectron2 from a checkout, with its configs where an install would put them."""
    root = Path("detectron2-mirror").absolute()
    root.mkdir()
    _mirror(checkout, root, Path("detectron2"), [Path("detectron2/model_zoo")])
    configs = root / "detectron2/model_zoo/configs"
    if not configs.exists():
        configs.symlink_to(checkout / "configs")
    sys.path.insert(0, str(root))


def _mirror(checkout: Path, root: Path, folder: Path, own: list[Path]) -> None:
    """The `own` folders, and those that lead to them, are real. All others are links."""
    (root / folder).mkdir()
    for source in (checkout / folder).iterdir():
        entry = folder / source.name
        is_own = any(path.is_relative_to(entry) or entry.is_relative_to(path) for path in own)
        if is_own and source.is_dir():
            _mirror(checkout, root, entry, own)
        elif source.is_file() and source.stat().st_size <= _COPIED_UP_TO:
            shutil.copyfile(source, root / entry)
        elif source.name != ".git":
            (root / entry).symlink_to(source)


def _copy_on_write(root: Path) -> None:
    def detach(target: Any) -> None:
        """Replace each link on the way to `target` by a copy, so that writes stay in the mirror."""
        if not isinstance(target, str | os.PathLike):
            return
        path = Path(os.path.abspath(target))  # noqa: PTH100  (`resolve` would follow the links)
        for part in (*reversed(path.parents), path):
            if part.is_relative_to(root) and part.is_symlink():
                source = part.readlink()
                part.unlink()
                if source.is_dir():
                    _mirror(source, part, Path(), [])
                else:
                    shutil.copyfile(source, part)

    def audit(event: str, args: tuple) -> None:
        if event == "open" and args[2] & _WRITING:
            detach(args[0])
        elif event in _PATHS_CHANGED:
            for path in args[: _PATHS_CHANGED[event]]:
                if isinstance(path, str | os.PathLike):
                    detach(Path(path).parent)

    real_save = torch.save

    @functools.wraps(real_save)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:  # it opens files from C++
        detach(f)
        real_save(obj, f, *args, **kwargs)

    sys.addaudithook(audit)
    torch.save = save  # type: ignore[assignment]
