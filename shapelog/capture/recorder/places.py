"""The module and the source line that each call comes from. This runs on every call."""

import re
import sys
import sysconfig
import weakref
from collections.abc import Callable
from pathlib import PurePath
from types import FrameType
from typing import Any

import torch

from shapelog._torch import inductor
from shapelog._torch.internals import GRADIENT_ACCUMULATOR, MODULE_CALL
from shapelog.capture.autograd import BackwardPasses, NodeName, latest_node
from shapelog.capture.recorder.origin import running_modules
from shapelog.core.run import NOWHERE, Place

_PASSED_OVER = ("torch", "functorch", "triton", "shapelog")
_STANDARD_LIBRARY = re.compile(re.escape(sysconfig.get_path("stdlib")) + "/(?!site-packages/)")
_GENERATED = ("<string>", "<frozen", "<eval_with_key>")
_WRAPPERS = re.compile(r"\._(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\b")
_MOST_NODES = 1 << 20  # whose backward pass may never come
_LONGEST_GAP = 8
_DEEPEST_GENERATED = 16  # frames between a call of generated code and this module


class Places:
    """Reads the Python stack. It sets no hooks, so autograd's graph is untouched."""

    def __init__(self, passes: BackwardPasses) -> None:
        self._passes = passes
        self._files: dict[int, tuple[Any, str | None, dict[int, str]]] = {}  # by `id` of a code
        self._paths: dict[int, tuple[weakref.ref, str]] = {}  # by `id` of a module
        self._marked: dict[tuple, Place] = {}
        self._of_node: dict[NodeName, Place] = {}
        self._latest_node, self._latest_forward, self._latest_backward = (-1, -1), NOWHERE, NOWHERE
        self._models: list[weakref.ref[torch.nn.Module]] = []
        self.on_new_model: Callable[[torch.nn.Module], None] | None = None
        # Of the latest call.
        self.made_node = self.sets_gradient = False

    def of_call(self, phase: str) -> Place:
        self.made_node = self.sets_gradient = False
        if phase == "backward" and not torch.is_grad_enabled():
            node = self._passes.running_node()
            self.sets_gradient = node[1] == GRADIENT_ACCUMULATOR
            # Such a node runs right after the one that computed its gradient.
            self._latest_backward = self._of_node.get(node, self._latest_backward)
            return self._within_compiled(self._latest_backward)
        place = self.on_stack()
        if phase == "backward" and place.module is None:  # as under `create_graph`
            place = self._of_node.get(self._passes.running_node(), place)
        if (node := latest_node()) != self._latest_node:
            self._note_node(node, place)
        self._latest_forward = place
        return self._within_compiled(place)

    def _within_compiled(self, place: Place) -> Place:
        """Generated code says where each of its calls came from, inside what was compiled."""
        frame = sys._getframe(2) if "torch._inductor.codecache" in sys.modules else None
        for _ in range(_DEEPEST_GENERATED):
            if frame is None:
                break
            if str(frame.f_globals.get("__name__")).startswith(inductor.GENERATED_MODULE):
                key = frame.f_code.co_filename, frame.f_lasti, frame.f_code.co_name, place
                if key not in self._marked:
                    self._marked[key] = _marked_place(frame, place)
                return self._marked[key]
            frame = frame.f_back
        return place

    def _note_node(self, node: NodeName, place: Place) -> None:
        """Autograd makes some nodes only after a call, as for a write to a view."""
        (task, number), (earlier_task, earlier) = node, self._latest_node
        if task == earlier_task and number - earlier <= _LONGEST_GAP:
            for between in range(earlier + 1, number):
                self._of_node.setdefault((task, between), self._latest_forward)
        self._of_node.setdefault(node, place)
        self._latest_node, self.made_node = node, True
        if len(self._of_node) > _MOST_NODES:
            self._of_node = dict(list(self._of_node.items())[_MOST_NODES // 2 :])

    def on_stack(self) -> Place:
        frame: FrameType | None = sys._getframe(2)
        module = source = None
        while frame is not None:
            code = frame.f_code
            if code is MODULE_CALL:
                module = module or self.path_of(frame.f_locals["self"])
            elif source is None:
                _, file, lines = self._files.get(id(code)) or self._meet(frame)
                if file is not None:
                    source = lines.get(frame.f_lasti)
                    source = source or lines.setdefault(frame.f_lasti, f"{file}:{frame.f_lineno}")
            if module and source:
                break
            frame = frame.f_back
        return Place(module, source)

    def _meet(self, frame: FrameType) -> tuple[Any, str | None, dict[int, str]]:
        code = frame.f_code  # which is held, so that its `id` stays its own
        file = source_file(code.co_filename, str(frame.f_globals.get("__name__", "torch")))
        return self._files.setdefault(id(code), (code, file, {}))

    def path_of(self, module: torch.nn.Module) -> str:
        """One that the model does not hold goes by the module that called it."""
        if (path := self.known_path(module)) is not None:
            return path
        running = running_modules() or [module]
        if self.known_path(root := running[-1]) is None:
            prefix = type(getattr(root, "_orig_mod", root)).__name__
            for name, part in root.named_modules(prefix=prefix):
                self._paths[id(part)] = weakref.ref(part), _WRAPPERS.sub("", name)
            self._models.append(weakref.ref(root))
            if self.on_new_model is not None:
                self.on_new_model(root)
        return next(filter(None, map(self.known_path, (module, *running))))

    def models(self) -> list[torch.nn.Module]:
        """The outermost modules that have run, and are still there."""
        return [model for held in self._models if (model := held()) is not None]

    def known_path(self, module: torch.nn.Module) -> str | None:
        known = self._paths.get(id(module))
        return known[1] if known and known[0]() is module else None


def _marked_place(frame: FrameType, outer: Place) -> Place:
    path, lines = inductor.marked_origin(frame) or (None, [])
    names = (
        {vars(m).get("__file__"): name for name, m in list(sys.modules.items()) if m}
        if lines
        else {}
    )
    files = ((source_file(file, names.get(file, "")), line) for file, line in reversed(lines))
    source = next((f"{file}:{line}" for file, line in files if file), outer.source)
    # Such as `L['self']._modules['layers'][0].mlp`.
    root, *parts = [p for p in re.findall(r"\w+", path or "")[1:] if p != "_modules"] or [None]
    module = outer.module if root is None else ".".join([outer.module or root, *parts])
    return Place(module and _WRAPPERS.sub("", module), source)


def source_file(path: str, module_name: str) -> str | None:
    """From the top of its package, so that it tells nothing of the machine. None for torch's."""
    is_machinery = path.startswith(_GENERATED) or _STANDARD_LIBRARY.match(path)
    if is_machinery or module_name.partition(".")[0] in _PASSED_OVER:
        return None
    parts = PurePath(path).parts
    depth = 1 + module_name.count(".") + (parts[-1] == "__init__.py")
    in_package = parts[-depth:][0] == module_name.partition(".")[0]
    return "/".join(parts[-depth:]) if in_package else parts[-1]
