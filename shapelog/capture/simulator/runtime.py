"""Building and loading the stand-in runtime."""

import ctypes
import importlib.util
import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from shapelog._util.errors import first_line
from shapelog.core.cards import Card
from shapelog.costmodel.memory import usable_bytes

_SOURCES = [Path(__file__).with_name(name) for name in ("runtime.c", "libraries.c")]


loaded_card: Card | None = None


def _torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def _header_folders() -> list[Path]:
    """Those that torch's own wheels bring come first, so that the structs are laid out alike."""
    site = _torch_folder().parent
    wheels = [*site.glob("nvidia/cu[0-9]*/include"), site / "nvidia/cuda_runtime/include"]
    others = [site / "triton/backends/nvidia/include"]
    toolkits = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")), Path(sys.prefix)]
    return [f for f in (*wheels, *others, *(root / "include" for root in toolkits)) if f.is_dir()]


def obstacle() -> str | None:
    """Why no GPU can be simulated here, or None if one can."""
    if sys.platform != "linux":
        return "the simulated GPU needs Linux"
    if not runpy.run_path(str(_torch_folder() / "version.py")).get("cuda"):
        return "this torch is not a CUDA build"
    if shutil.which(_compiler()[0]) is None:
        return f"there is no C compiler ({_compiler()[0]})"
    if not any((folder / "driver_types.h").exists() for folder in _header_folders()):
        return "the CUDA runtime's headers are not installed"
    return None


def load(card: Card, count: int = 1) -> None:
    """Make this process see `count` of `card`, and no other GPU."""
    global loaded_card
    if "torch" in sys.modules:
        raise RuntimeError("the stand-in runtime must be loaded before torch is imported")
    facts = {
        name: getattr(card, name) for name in ("sm", "processors", "gib", "gb_per_second", "l2_mib")
    }
    facts |= {"name": json.dumps(card.name), "count": count, "usable_bytes": usable_bytes(card)}
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "runtime.so")
        command = [
            *(*_compiler(), "-shared", "-fPIC", "-o", library, *_SOURCES),
            "-Wl,-soname,libcuda.so.1",  # so that torch takes it for the driver too
            *(f"-DCARD_{name.upper()}={value}" for name, value in facts.items()),
            *(f"-I{headers}" for headers in _header_folders()),
            "-ldl",
        ]
        built = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if built.returncode:
            raise RuntimeError(f"the stand-in runtime did not compile: {first_line(built.stderr)}")
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    loaded_card = card
