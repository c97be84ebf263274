"""All of shapelog's hooks into `torch.compile`. They fit torch 2.11 and 2.14.

Each is set once its module is imported, since importing the compiler takes seconds.
"""

import contextlib
import functools
import importlib
import json
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch

from shapelog._util.importing import after_import

GENERATED_MODULE = "torch._inductor.runtime.compile_tasks"  # the start of each wrapper's name
_MARK = "# made by: "
_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\((\[.*?\])", re.MULTILINE)
_STACK_LINE = re.compile(r'File "([^"]+)", line (\d+)')
_ONLY_STREAM = ("POINTWISE", "REDUCTION", "PERSISTENT_REDUCTION", "SPLIT_SCAN", "FIXED")


class KernelCall(NamedTuple):
    """One launch of a kernel that Inductor wrote."""

    name: str
    arguments: dict[str, Any]
    written: list[str]
    source: str  # empty for C++
    only_streams: bool  # false for a template, and for a kernel of the user's


class Hooks(ExitStack):
    """Closing it takes them all out again."""

    def __init__(self) -> None:
        super().__init__()
        self._modules: list[str] = []
        self._misfits: list[str] = []

    def _wrap(self, module: str, path: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original, and then its arguments."""

        def patch(owner: Any) -> None:
            *owners, name = path.split(".")
            try:
                owner = functools.reduce(getattr, owners, owner)
                original = getattr(owner, name)
            except AttributeError:
                self._misfits.append(f"{module}.{path}")
                return

            def wrapped(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            is_bound = getattr(original, "__self__", None) is owner  # as a class method is
            self.enter_context(
                mock.patch.object(owner, name, staticmethod(wrapped) if is_bound else wrapped)
            )

        self._modules.append(module := f"torch.{module}")
        self.enter_context(after_import(module, patch))

    def on_misfit(self, report: Callable[[str], None]) -> None:
        """If Inductor is used, and this torch lacks something that any of these hooks need."""

        def compile_fx(original: Callable, *args: Any, **kwargs: Any) -> Any:
            for module in self._modules:
                try:
                    importlib.import_module(module)
                except ImportError:
                    self._misfits.append(module)
            if self._misfits:
                report(f"torch {torch.__version__} has no {self._misfits[0]}")
            return original(*args, **kwargs)

        self._wrap("_inductor.compile_fx", "compile_fx", compile_fx)

    def around_compiling(self, context: Callable[[bool], AbstractContextManager]) -> None:
        """`context` is told whether a function that was compiled before is compiled again."""

        @contextlib.contextmanager
        def install(original: Callable, handler: Any, trigger: Any, compile_id: str) -> Iterator:
            is_again = trigger.name == "DYNAMO" and not compile_id.endswith("/0")
            with context(is_again), original(handler, trigger, compile_id):
                yield

        self._wrap("_dynamo.callback", "CompilationCallbackHandler.install_callbacks", install)

    def around_launches(self, launch: Callable[[KernelCall, Callable[[], Any]], Any]) -> None:
        """`launch` gets each call of a Triton or C++ kernel, and a function that makes it."""

        def run(original: Callable, tuner: Any, *args: Any, **kwargs: Any) -> Any:
            meta = tuner.inductor_meta
            tuned = tuner.configs[0].kwargs if tuner.configs else tuner.launchers[0].config.kwargs
            names = [name for name in tuner.fn.arg_names if name not in tuned]
            arguments = dict(zip(names, args, strict=False))
            is_users = tuner.heuristic_type.name == "USER_AUTOTUNE"
            written = [n for n in arguments if "out_ptr" in n or n in tuner.mutated_arg_names]
            only_streams = tuner.heuristic_type.name in _ONLY_STREAM or "_for_" in tuner.fn.__name__
            name = meta.get("kernel_name") or tuner.fn.__name__
            call = KernelCall(
                name,
                arguments,
                list(arguments) if is_users else written,
                tuner.fn.src,
                only_streams,
            )
            return launch(call, functools.partial(original, tuner, *args, **kwargs))

        def run_cpp(name: str, kinds: list[str], kernel: Callable, *args: Any) -> Any:
            arguments = {str(place): argument for place, argument in enumerate(args)}
            written = [str(place) for place, kind in enumerate(kinds) if "const" not in kind]
            call = KernelCall(name, arguments, written, "", only_streams=True)
            return launch(call, functools.partial(kernel, *args))

        def watch_cpp(module: Any) -> Any:
            source = "".join(linecache.getlines(module.__file__)) if "call" in vars(module) else ""
            for name, kinds in _CPP_KERNEL.findall(source):
                if not isinstance(kernel := getattr(module, name), functools.partial):
                    kinds = json.loads(kinds.replace("'", '"'))
                    watched = functools.partial(run_cpp, name, kinds, kernel)
                    self.enter_context(mock.patch.object(module, name, watched))
            return module

        self._wrap("_inductor.runtime.triton_heuristics", "CachingAutotuner.run", run)
        self._wrap(
            "_inductor.codecache",
            "PyCodeCache.load_by_key_path",
            lambda load, *args, **kwargs: watch_cpp(load(*args, **kwargs)),
        )
        for name, module in list(sys.modules.items()):
            if name.startswith(f"{GENERATED_MODULE}."):
                watch_cpp(module)

    def instead_of_cuda_graphs(self, context: Callable[[], AbstractContextManager]) -> None:
        """A replay runs no Python, so the compiled code itself runs each time, in `context`."""

        def run(_: Callable, manager: Any, inputs: list, function_id: Any) -> Any:
            with context():
                return manager.ids_to_funcs[function_id].model(inputs)

        self._wrap("_inductor.cudagraph_trees", "CUDAGraphTreeManager.run", run)
        # A compiled optimizer would ask the graph that last ran, only to give a hint.
        self._wrap("_dynamo.variables.optimizer", "_is_static_for_cudagraphs", lambda *_: True)

    def mark_origins(self) -> None:
        """Has generated code say, in comments, which of the user's code each call came from."""

        def enter_context(original: Callable, scheduler: Any, node: Any) -> None:
            original(scheduler, node)
            parts = (part.node for part in node.get_nodes() if part.node is not None)
            origins = [o for part in parts for o in part.get_origins() if o.stack_trace]
            mark: Any = None
            if origins:
                meta = max(origins, key=lambda origin: scheduler.origin_to_index[origin]).meta
                modules = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
                path = next((path for path, _ in reversed(modules.values())), None)
                mark = path, _STACK_LINE.findall(meta["stack_trace"])
            graph = sys.modules["torch._inductor.virtualized"].V.graph
            if not graph.cpp_wrapper:
                graph.wrapper_code.writeline(_MARK + json.dumps(mark))

        self._wrap("_inductor.scheduler", "Scheduler.enter_context", enter_context)
        # Code that was cached without the comments must not be found.
        self.enter_context(mock.patch.object(torch.compiler.config, "cache_key_tag", "shapelog"))

    def without_a_gpu(
        self,
        computing: Callable[[], AbstractContextManager],
        should_pad: Callable[..., bool],
        on_choice: Callable[[], None],
    ) -> None:
        """No kernel is built or timed. `computing` is a context in which constants get values.

        `should_pad` gets a product's two operands, and for each whether padding it needs a copy.
        Of a product's kernels the library's is taken, and `on_choice` is told.
        """

        def nothing(*_: Any, **__: Any) -> None:
            pass

        def fold(original: Callable, *args: Any, **kwargs: Any) -> Any:
            with computing():
                return original(*args, **kwargs)

        def pad(_: Callable, match: Any, left: Any, right: Any, *__: Any, **___: Any) -> bool:
            is_free = sys.modules["torch._inductor.fx_passes.pad_mm"].should_exclude_padding_time
            return should_pad(left, right, not is_free(match, "mat1"), not is_free(match, "mat2"))

        def library_first(_: Callable, cache: Any, choices: list, *__: Any, **___: Any) -> dict:
            on_choice()
            is_own = [type(choice).__name__ != "ExternKernelCaller" for choice in choices]
            return {choice: 1 + is_own[n] + n / 1e6 for n, choice in enumerate(choices)}

        self._wrap("_inductor.runtime.triton_helpers", "set_driver_to_gpu", nothing)
        self._wrap("_inductor.runtime.triton_heuristics", "CachingAutotuner.precompile", nothing)
        self._wrap("_inductor.async_compile", "AsyncCompile.cpp_pybinding", lambda *_: nothing)
        self._wrap("_inductor.constant_folding", "ConstantFolder.run", fold)
        self._wrap("_inductor.fx_passes.pad_mm", "_should_pad", pad)
        self._wrap("_inductor.codecache", "PersistentCache.lookup", library_first)
        self._wrap(
            "_inductor.select_algorithm",
            "AlgorithmSelectorCache.make_precompile_fn",
            lambda *_, **__: dict,
        )


def marked_origin(frame: FrameType) -> tuple[str | None, list[tuple[str, str]]] | None:
    """For a frame of generated code: a path such as `L['self'].mlp`, and a stack of lines."""
    for line in reversed(linecache.getlines(frame.f_code.co_filename)[: frame.f_lineno]):
        if line.lstrip().startswith(_MARK):
            return json.loads(line.lstrip().removeprefix(_MARK))
    return None


def graph_breaks() -> int:
    """How many there have been in this process, apart from those that our own hooks cause."""
    utils = sys.modules.get("torch._dynamo.utils")
    reasons = utils.counters["graph_break"] if utils else {}
    return sum(count for reason, count in reasons.items() if "OptimizerWatch" not in reason)


def hints(tensor: torch.Tensor) -> tuple[list[int], list[int]]:
    """The sizes and strides of a tensor that is being traced, without making them constants."""

    def hint(size: Any) -> int:
        return size if isinstance(size, int) else int(size.node.hint or 1)

    return list(map(hint, tensor.shape)), list(map(hint, tensor.stride()))


def allow_recompiles(count: int) -> None:
    """Of one function. Beyond its limit, torch would run the function eagerly."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, count)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, count)
