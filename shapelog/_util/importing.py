"""Acting on a module as soon as the program has imported it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


@contextmanager
def after_import(name: str, act: Callable[[ModuleType], None]) -> Iterator[None]:
    """`name` is a module inside a package."""
    if name in sys.modules:
        act(sys.modules[name])
        yield
        return
    finder: Any = _Finder(name, act)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, name: str, act: Callable[[ModuleType], None]) -> None:
        self._name, self._act = name, act

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # type: ignore[arg-type]
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in later)), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            self._act(module)

        spec.loader.exec_module = execute_and_act
        return spec
