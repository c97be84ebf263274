"""Building a plain C++ or CUDA function with torch's extension loader."""

import contextlib
import fcntl
import hashlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from shapelog._util.atomic import atomic
from shapelog._util.errors import ShapeLogError, first_line
from shapelog.bench.replay.worker.environment import variables_set

_ARCH_WITHOUT_GPU = "8.0"  # torch asks the GPU, but the compiler's errors are of use without one
_BINDING = """\
// A binding that the file has of its own gets another name, and is never loaded.
#undef TORCH_EXTENSION_NAME
#define TORCH_EXTENSION_NAME shapelog_unused
#include "{source}"
#include <torch/extension.h>

template <class Result, class... Parameters>
constexpr int shapelog_arity(Result (*)(Parameters...)) {{ return sizeof...(Parameters); }}

PYBIND11_MODULE({name}, shapelog_module) {{
  shapelog_module.def("function", torch::wrap_pybind_function({function}));
  shapelog_module.attr("arity") = shapelog_arity(&{function});
}}
"""
_built_here: set[str] = set()


@dataclass(frozen=True)
class Extension:
    """A C++ or CUDA function that has been built and loaded."""

    function: Callable[..., Any]
    arity: int
    files: list[str]  # all that the compiler read


def load(source: Path, function: str) -> Extension:
    """Each version of a file, for each kind of GPU, has a folder in torch's cache."""
    from torch.utils.cpp_extension import get_default_build_root

    facts = [source, function, torch.__version__, sys.version, _BINDING]
    if source.suffix == ".cu":
        facts.append(_architectures())
    digest = hashlib.sha256(repr(facts).encode() + source.read_bytes()).hexdigest()
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root()
    folder = Path(root, f"shapelog_{digest[:16]}").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    library, listing = folder / f"{folder.name}.so", folder / "files.json"
    with _locked(folder):
        files = json.loads(listing.read_text()) if listing.exists() else None
        # The source's time is left out: a `git checkout` changes it, and its content is known.
        if files is not None and _is_newest(library, set(files) - {os.path.normpath(source)}):
            module = _import(library)
        else:
            module, files = _build(source, function, folder)
            with atomic(listing) as draft:
                draft.write_text(json.dumps(files))
    return Extension(module.function, module.arity, files)


def _architectures() -> str:
    """As `TORCH_CUDA_ARCH_LIST` spells them."""
    if chosen := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return chosen
    if not torch.cuda.is_available():
        return _ARCH_WITHOUT_GPU
    major, minor = torch.cuda.get_device_capability()
    return f"{major}.{minor}"


def _is_newest(library: Path, files: set[str]) -> bool:
    try:
        built = library.stat().st_mtime_ns
        return all(Path(file).stat().st_mtime_ns <= built for file in files)
    except FileNotFoundError:
        return False


def _import(library: Path) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(library.stem, library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _build(source: Path, function: str, folder: Path) -> tuple[Any, list[str]]:
    """The module, and the files that the compiler read."""
    from torch.utils import cpp_extension

    if folder.name in _built_here:  # torch would hand back the library that it has, unchanged
        raise ShapeLogError(f"this process has built {source.name} before; start a new one")
    compiler = cpp_extension.get_cxx_compiler()
    if shutil.which(compiler.split()[0]) is None:
        raise ShapeLogError(f"{source.name} needs {compiler}; install it, or set CXX")
    # pip puts ninja beside the interpreter, which need not be on the PATH.
    variables = {"PATH": os.environ.get("PATH", "") + os.pathsep + sysconfig.get_path("scripts")}
    link_flags = []
    if source.suffix == ".cu":
        link_flags = _cuda_link_flags(source, cpp_extension.CUDA_HOME)
        if not torch.cuda.is_available():
            variables["TORCH_CUDA_ARCH_LIST"] = _architectures()
    binding = folder / f"binding{source.suffix}"
    code = os.fsencode(_BINDING.format(source=source, function=function, name=folder.name))
    if not binding.exists() or binding.read_bytes() != code:  # a newer file is compiled again
        binding.write_bytes(code)
    _built_here.add(folder.name)
    with variables_set(variables):
        try:
            module = cpp_extension.load(
                folder.name,
                [str(binding)],
                extra_cflags=["-O3"],
                extra_cuda_cflags=["-O3", "-lineinfo"],
                extra_ldflags=link_flags,
                build_directory=str(folder),
            )
        except (RuntimeError, ImportError) as error:
            raise _cannot_build(source, function, error) from error
        return module, _files_compiled(folder)


def _cuda_link_flags(source: Path, cuda_home: str | None) -> list[str]:
    """Where nvcc says its libraries are. torch looks beside it, in vain if it is a wrapper."""
    nvcc = cuda_home and shutil.which(Path(cuda_home, "bin", "nvcc"))
    if not nvcc:
        raise ShapeLogError(f"{source.name} needs nvcc; install the CUDA toolkit, or set CUDA_HOME")
    plan = subprocess.run([nvcc, "--dryrun", "-c", source], capture_output=True, check=False)
    line = re.search(r"^#\$ LIBRARIES=(.*)", os.fsdecode(plan.stderr), re.MULTILINE)
    return [shlex.quote(flag) for flag in shlex.split(line[1])] if line else []


def _cannot_build(source: Path, function: str, error: Exception) -> ShapeLogError:
    name = f"{source.name}:{function}"
    if not isinstance(build := error.__cause__, subprocess.CalledProcessError):
        return ShapeLogError(f"cannot load {name} ({first_line(error)}); check its code")
    printed = build.output.decode(errors="replace").splitlines()
    # ninja prints each command after its progress, and the one that failed once more.
    commands = {line.partition("] ")[2].strip() for line in printed if line.startswith("[")}
    messages = [
        line
        for line in printed
        if not line.startswith(("[", "FAILED: ", "ninja: build")) and line.strip() not in commands
    ]
    cause = next((line for line in messages if "error:" in line), "the compiler failed")
    refusal = ShapeLogError(f"cannot build {name} ({first_line(cause)}); mend it and try again")
    refusal.add_note("\n".join(messages))
    return refusal


def _files_compiled(folder: Path) -> list[str]:
    listing = subprocess.run(["ninja", "-t", "deps"], cwd=folder, capture_output=True, check=True)
    lines = os.fsdecode(listing.stdout).splitlines()
    return [os.path.normpath(folder / line.strip()) for line in lines if line.startswith(" ")]


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Older releases of torch wait for ever on the lock file of a build that was killed."""
    with (folder / "shapelog.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "lock").unlink(missing_ok=True)
        yield
