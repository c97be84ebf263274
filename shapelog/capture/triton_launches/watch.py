"""Showing each launch to the dispatch modes that have a method `triton_launch(launch, proceed)`."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shapelog._torch import internals
from shapelog._torch.modes import dispatch_modes
from shapelog._util.importing import after_import
from shapelog._util.trees import leaves
from shapelog.capture.triton_launches.kernels import multiplies_matrices, written_parameters

LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_patches = ExitStack()
_watchers = 0


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel that is no op, as a dispatch mode sees it."""

    op: str  # such as triton.KERNEL_NAME
    arguments: dict[str, Any]  # of a Triton kernel: its parameters, its grid and its options
    written: list[Tensor]
    costs: Callable[[Any], dict[str, Any]]  # what its source tells, given a way to read values


@contextmanager
def watching_launches() -> Iterator[None]:
    """Triton is not imported here, since a script may yet set TRITON_INTERPRET."""
    global _watchers
    if not _watchers:
        for module, patch in _PATCHES.items():
            _patches.enter_context(after_import(f"triton.runtime.{module}", patch))
    _watchers += 1
    try:
        yield
    finally:
        _watchers -= 1
        if not _watchers:
            _patches.close()


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    if (original := vars(owner).get(name)) is not None:
        setattr(owner, name, functools.partialmethod(wrapper, original))
        _patches.callback(setattr, owner, name, original)


def _watching_modes() -> list[Any]:
    return [mode for mode in dispatch_modes() if hasattr(mode, "triton_launch")]


def _is_simulated() -> bool:
    return any(getattr(mode, "skips_kernels", False) for mode in _watching_modes())


def _run(kernel: Any, run: Callable, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    proceed: Callable[[], Any]
    proceed = functools.partial(run, kernel, *args, grid=grid, warmup=warmup, **kwargs)
    if warmup:  # which only compiles
        return None if _is_simulated() and not internals.in_fake_mode() else proceed()
    return announce(functools.partial(_launch, kernel, args, kwargs, grid), proceed)


def announce(describe: Callable[[], Launch], proceed: Callable[[], Any]) -> Any:
    """Passes a launch through the watching modes. The last of them makes it, or skips it."""
    modes = _watching_modes()
    if not modes or internals.in_fake_mode():
        return proceed()
    with internals.without_modes():  # or the interpreter's and the tuner's calls would be logged
        launch = describe()
        for mode in reversed(modes):
            proceed = functools.partial(mode.triton_launch, launch, proceed)
        return proceed()


def _launch(kernel: Any, args: tuple, kwargs: dict[str, Any], grid: Any) -> Launch:
    own = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    bound = inspect.signature(kernel.fn).bind(*args, **own)
    bound.apply_defaults()
    sizes = grid(bound.arguments) if callable(grid) else grid
    arguments = {name: _plain(value) for name, value in bound.arguments.items()}
    options = {name: kwargs[name] for name in LAUNCH_OPTIONS if kwargs.get(name) is not None}
    written = [arguments[name] for name in written_parameters(kernel.fn)]
    functions = [getattr(value, "fn", None) for value in (kernel, *arguments.values())]
    multiplies = any(map(multiplies_matrices, filter(inspect.isfunction, functions)))
    whole = tuple(operator.index(_plain(size)) for size in sizes)
    return Launch(
        f"triton.{kernel.fn.__name__}",
        {**arguments, "grid": whole, **options},
        leaves(Tensor, written),
        lambda _: {} if multiplies else {"flops": 0},
    )


def _plain(value: Any) -> Any:
    """A wrapper of tensors, such as a descriptor, becomes a tuple of itself and those tensors."""
    if type(value).__name__ == "constexpr":
        return value.value
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    fields = {} if isinstance(value, Tensor) else getattr(value, "__dict__", {})
    held = [fields["base"]] if "base" in fields else fields.values()
    tensors = [field for field in held if isinstance(field, Tensor)]
    return (value, *tensors) if tensors else value


def _try_config(tuner: Any, bench: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Tuning is none of the model's work. On the simulator all tie, so the first config wins."""
    if _is_simulated():
        return [0.0, 0.0, 0.0]
    with internals.without_modes():
        return bench(tuner, *args, **kwargs)


def _cached_tuning(tuner: Any, check: Callable, key: Any, configs: Any, tune: Callable) -> Any:
    """A simulated choice must not reach Triton's cache, where a real run would find it."""
    return tune() if _is_simulated() else check(tuner, key, configs, tune)


def _patch_autotuner(module: Any) -> None:
    _wrap(module.Autotuner, "_bench", _try_config)
    _wrap(module.Autotuner, "check_disk_cache", _cached_tuning)


_PATCHES: dict[str, Callable[[Any], None]] = {
    "jit": lambda module: _wrap(module.JITFunction, "run", _run),
    "interpreter": lambda module: _wrap(module.InterpretedFunction, "run", _run),
    "autotuner": _patch_autotuner,
}
