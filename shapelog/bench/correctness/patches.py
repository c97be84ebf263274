"""Noticing that a kernel has changed the functions or settings by which it is timed and judged."""

import functools
import operator
import sys
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from shapelog._torch import internals, modes

_MODULES = (
    "time", "timeit", "statistics", "torch", "torch.cuda", "torch.nn.functional", "torch.autograd",
    "torch.profiler", "torch.testing", "torch.utils.benchmark",
)  # fmt: skip
_CLOCKS = ("time", "torch.cuda.Event")
_OUR_PACKAGES = ("shapelog.bench", "shapelog.rebuild")
_TORCH_FOLDER = str(Path(torch.__file__).parent) + "/"
_MODES = "torch's active modes"
_ABSENT = object()


def _switch(backend: Any) -> tuple[Any, Any]:
    return lambda: backend.enabled, functools.partial(setattr, backend, "enabled")


# With any of these a kernel could slow the baseline, or take more of the machine than it was given.
_SETTINGS = {
    "the number of threads": (torch.get_num_threads, torch.set_num_threads),
    "torch.backends.mkldnn.enabled": _switch(torch.backends.mkldnn),
    "torch.backends.cudnn.enabled": _switch(torch.backends.cudnn),
    "the use of deterministic algorithms": (
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
    ),
    _MODES: (modes.mode_depths, modes.leave_modes),
}


class _Namespace:
    """A module or a class, as it was."""

    def __init__(self, name: str, owner: Any) -> None:
        self.name, self._owner = name, owner
        self._before = dict(vars(owner))

    def undo(self) -> list[str]:
        """Puts back the functions that were replaced, and names them."""
        now = vars(self._owner)
        same_size = len(now) == len(self._before)
        if same_size and all(map(operator.is_, now.values(), self._before.values())):
            return []
        patched = [name for name in {*now, *self._before} if self._is_patched(name)]
        for name in patched:
            if name in self._before:
                setattr(self._owner, name, self._before[name])
            else:
                delattr(self._owner, name)
        self._before = dict(now)
        return [f"{self.name}.{name}" for name in sorted(patched)]

    def _is_patched(self, name: str) -> bool:
        inherited = _ABSENT
        if isinstance(self._owner, type):
            inherited = getattr(self._owner.__mro__[1], name, _ABSENT)
        old, new = self._before.get(name, inherited), vars(self._owner).get(name, inherited)
        if new is old or not (callable(old) or isinstance(old, ModuleType | classmethod)):
            return False
        # torch wraps some of its own functions when its compiler is first imported.
        source = new.__code__.co_filename if isinstance(new, FunctionType) else ""
        return not source.startswith(_TORCH_FOLDER)


class Patches:
    """Made before a kernel's code runs, its import included."""

    def __init__(self) -> None:
        ours = [name for name in sys.modules if name.startswith(_OUR_PACKAGES)]
        loaded = [name for name in (*_MODULES, *ours) if name in sys.modules]
        owners: dict[str, Any] = {name: sys.modules[name] for name in loaded}
        for module in ours:
            for name, value in vars(sys.modules[module]).items():
                if isinstance(value, type) and value.__module__ == module:
                    owners[f"{module}.{name}"] = value
        owners |= {
            "torch.Tensor": torch.Tensor,
            "torch.cuda.Event": torch.cuda.Event,
            "torch.cuda.Stream": torch.cuda.Stream,
            "torch.ops.aten": torch.ops.aten,
            "torch.ops.OpOverload": internals.OpOverload,
        }
        self._namespaces = [_Namespace(name, owner) for name, owner in owners.items()]
        self._clocks = [space for space in self._namespaces if space.name in _CLOCKS]
        self.accept_settings()

    def accept_settings(self) -> None:
        """Take torch's settings, as they are now, for the right ones."""
        self._settings = {name: read() for name, (read, _) in _SETTINGS.items()}

    def _undo_functions(self, only_clocks: bool = False) -> str | None:
        """Puts back the functions that were replaced, and says which, if any were."""
        namespaces = self._clocks if only_clocks else self._namespaces
        names = [name for namespace in namespaces for name in namespace.undo()]
        return f"it replaces {', '.join(names[:3])}" if names else None

    def undo_import(self) -> str | None:
        """A module may choose settings as it is imported, but a mode would reach every call."""
        fault = self._undo_functions()
        if modes.mode_depths() != self._settings[_MODES]:
            modes.leave_modes(self._settings[_MODES])
            return fault or f"it changes {_MODES}"
        return fault

    def undo(self, only_clocks: bool = False) -> str | None:
        """Puts back functions and settings, and says what had been changed, if anything."""
        fault = self._undo_functions(only_clocks)
        for name, (read, write) in _SETTINGS.items():
            if read() != self._settings[name]:
                write(self._settings[name])
                fault = fault or f"it changes {name}"
        return fault
