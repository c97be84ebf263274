"""Running the programs of one launch under Triton's interpreter."""

import contextlib
import functools
import inspect
import itertools
import math
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from torch import Tensor
from triton import knobs
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter, jit

from shapelog._util.errors import first_line
from shapelog.bench.interpreter import libdevice, numerics
from shapelog.bench.interpreter.faults import BadAccess, CannotJudge, LaunchFault, TooSlow
from shapelog.bench.interpreter.memory import Memory

Grid = tuple[int, int, int]

_LIBDEVICES = ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice")
_LOOP_ENDS = 2  # the iterations at each end of a long loop that a rehearsal runs
_INITS = {kind: kind.__init__ for kind in (tl.block_type, tl.tensor)}
_fields: dict[Any, dict[str, Any]] = {}  # of the types and tensors that those have made
_builder = numerics.Builder()
_semantic = TritonSemantic(_builder)


class Programs:
    """The grid of one launch. Each method takes the launch's arguments by name."""

    def __init__(self, kernel: Any, grid: Grid, memory: Memory) -> None:
        self._kernel, self._grid, self._memory = kernel, grid, memory
        self._skips_iterations = False
        self._patched_modules: set[int] = set()

    def run_all(self, arguments: dict[str, Any]) -> None:
        """Raises `TooSlow` as soon as it is plain that the memory's deadline will be missed."""
        with self._running(arguments) as run:
            start, count = time.monotonic(), math.prod(self._grid)
            for done in range(count):
                run(done)
                if (
                    done == 8
                    and start + (time.monotonic() - start) * count / 16 > self._memory.deadline
                ):
                    raise TooSlow

    def run_some(self, arguments: dict[str, Any], seconds: float) -> bool:
        """The edges of the grid, and then others by chance. Says whether any was left out."""
        count = math.prod(self._grid)
        by_chance = random.Random(count).sample(range(count), min(count, 4096))
        numbers = dict.fromkeys([*(edges := self._edges()), *by_chance])
        with self._running(arguments) as run:
            end, done = time.monotonic() + seconds, 0
            for done, number in enumerate(numbers, 1):
                run(number)
                if done >= len(edges) and time.monotonic() > end:
                    break
        if done < count:
            self._memory.mark_unwritten(count)
        return done < count

    def rehearse(self, arguments: dict[str, Any]) -> None:
        """The edges of the grid, on hollow memory. Long loops run only at their ends."""
        with self._running(arguments) as run:
            for number in self._edges():
                try:
                    self._skips_iterations = True
                    run(number)
                except BadAccess:  # which the skipping may have caused
                    self._skips_iterations = False
                    with contextlib.suppress(*[BadAccess] * self._memory.is_guessing):
                        run(number)

    def _edges(self) -> list[int]:
        """The numbers of the corners' programs, and of the last but one and the middle one."""
        (x, y, z), count = self._grid, math.prod(self._grid)
        corners = itertools.product((0, x - 1), (0, y - 1), (0, z - 1))
        numbers = [(k * y + j) * x + i for i, j, k in corners] + [max(count - 2, 0), count // 2]
        return list(dict.fromkeys(numbers)) if count else []

    @contextlib.contextmanager
    def _running(self, arguments: dict[str, Any]) -> Iterator[Callable[[int], None]]:
        def run(number: int) -> None:
            z, y, x = np.unravel_index(number, self._grid[::-1])
            _builder.set_grid_idx(x, y, z)
            self._memory.program = number + 1
            self._call(self._kernel, **given)

        _builder.memory = self._memory
        _builder.set_grid_dim(*self._grid)
        try:
            with self._language(), np.errstate(all="ignore"):
                hints = inspect.get_annotations(self._kernel.fn)
                given = {
                    n: self._argument(n, v, str(hints.get(n, ""))) for n, v in arguments.items()
                }
                yield run
        except LaunchFault:
            raise
        except Exception as error:  # it compiles, so the interpreter is at fault
            cause = f"{type(error).__name__}: {first_line(error, 160)}"
            raise CannotJudge(f"the interpreter cannot run it ({cause})") from error
        if self._memory.race and not self._memory.uses_atomics:  # which could make a lock
            raise self._memory.race

    def _argument(self, name: str, value: Any, hint: str = "") -> Any:
        if "constexpr" in hint or isinstance(value, tl.constexpr):
            return value
        if isinstance(value, Tensor | jit.TensorWrapper):
            address = self._memory.address_of(
                name, value if isinstance(value, Tensor) else value.base
            )
            kind = tl.str_to_ty(jit.mangle_type(value), None)
            return tl.tensor(interpreter.TensorHandle(np.array([address], np.uint64), kind), kind)
        if isinstance(value, tuple):
            items = [self._argument(f"{name}[{index}]", item) for index, item in enumerate(value)]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, interpreter.TensorDescriptor):
            return _semantic.make_tensor_descriptor(
                self._argument(name, value.base),
                list(map(interpreter._implicit_cvt, value.shape)),
                [*map(interpreter._implicit_cvt, value.strides[:-1]), tl.constexpr(1)],
                list(map(tl.constexpr, value.block_shape)),
                getattr(value, "padding", "zero"),
            )
        if isinstance(value, float):
            return _semantic.scalar_constant(value, tl.float64 if "64" in hint else tl.float32)
        if type(value) is int and "int64" in hint.replace("i64", "int64"):
            return _semantic.scalar_constant(value, tl.int64)
        return interpreter._implicit_cvt(value)

    @contextlib.contextmanager
    def _language(self) -> Iterator[None]:
        """Has `triton.language` compute, where it would otherwise emit code."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(knobs.runtime.scope())
            knobs.runtime.interpret = True
            self._scope = interpreter._LangPatchScope()
            stack.callback(self._scope.restore)
            patch = self._scope.set_attr
            patch(interpreter, "interpreter_builder", _builder)
            patch(interpreter, "interpreter_semantic", _semantic)
            patch(interpreter, "_get_np_dtype", numerics.numpy_dtype)
            patch(interpreter.ReduceOps, "sum", numerics.wide_sum)
            patch(tl.block_type, "__init__", _init_block_type)
            patch(tl.tensor, "__init__", _init_tensor)
            for language in (tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base):
                interpreter._patch_builtin(language, _builder, self._scope)
            interpreter._patch_lang_tensor(tl.tensor, self._scope)
            for language in (tl, tl.core):
                interpreter._patch_lang_core(language, self._scope)
                patch(language, "range", self._range)
            for kind in (jit.JITFunction, interpreter.InterpretedFunction):
                patch(kind, "__call__", lambda *args, **kwargs: self._call(*args, **kwargs))
            for name, member in list(vars(tl.tensor).items()):
                if isinstance(member, jit.JITFunction):
                    patch(tl.tensor, name, functools.partialmethod(_as_method, member))
            for module in filter(None, map(sys.modules.get, _LIBDEVICES)):
                self._patch_names(module)
            yield

    def _patch_names(self, module: Any) -> None:
        """Those that it has imported one by one, which patching their own modules misses."""
        for name, value in list(vars(module).items()):
            if not inspect.isfunction(value):
                continue
            if value.__module__ in _LIBDEVICES:
                self._scope.set_attr(module, name, libdevice.stand_in(value.__name__))
            elif tl.core.is_builtin(value):
                interpreter._patch_attr(module, name, value, _builder, self._scope)

    def _call(self, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = _rewritten(kernel.fn)
        names = function.__globals__
        if id(names) not in self._patched_modules:
            self._patched_modules.add(id(names))
            self._patch_names(_Namespace(names))
            for name, value in (("interpreter_semantic", _semantic), ("range", self._range)):
                if name != "range" or not kernel.fn.__module__.startswith("triton."):
                    self._scope.set_attr(_Namespace(names), name, value)
        return function(*args, **kwargs)

    def _range(self, *bounds: Any, **options: Any) -> Iterator[Any]:
        """A loop's variable is a tensor, with a tensor's methods and its overflow."""
        given = [*bounds, *(options[name] for name in ("arg2", "step") if options.get(name))]
        steps: Any = range(*(bound for bound in given if bound is not None))
        is_wide = any(getattr(bound, "dtype", None) == tl.int64 for bound in given)
        dtype = tl.int64 if is_wide or abs(steps.stop) >= 2**31 else tl.int32
        if self._skips_iterations and len(steps) > 2 * _LOOP_ENDS:
            steps = [*steps[:_LOOP_ENDS], *steps[-_LOOP_ENDS:]]
        kind = numerics.numpy_dtype(dtype)
        for step in steps:
            yield tl.tensor(interpreter.TensorHandle(np.array([step], kind), dtype), dtype)


def _init_block_type(block: Any, element: Any, shape: Any) -> None:
    """Working these fields out again would be a third of the interpreter's time."""
    key = element.name, *map(int, shape)
    if key not in _fields:
        _INITS[tl.block_type](block, element, shape)
        _fields[key] = vars(block)
    vars(block).update(_fields[key])


def _init_tensor(tensor: Any, handle: Any, kind: Any) -> None:
    if kind.name not in _fields:
        _INITS[tl.tensor](tensor, None, kind)
        _fields[kind.name] = dict(vars(tensor))
    vars(tensor).update(_fields[kind.name], handle=handle)


class _Namespace:
    """A function's globals, as attributes."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def _as_method(tensor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(tensor, *args, **kwargs)


@functools.cache
def _rewritten(function: Callable) -> Any:
    """With its assignments making tensors, as the compiler's do."""
    function.__globals__.update(inspect.getclosurevars(function).nonlocals)
    return interpreter.FunctionRewriter(function).rewrite_ast()
