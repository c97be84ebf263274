"""What `shapelog record` is to run."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from shapelog._util.errors import ShapeLogError
from shapelog.core.run import source_digest

_USAGE = "write `shapelog record -- SCRIPT.py [ARGS]` or `shapelog record -- -m MODULE [ARGS]`"
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_LAUNCHER_MODULES = ("torch.distributed.run", "torch.distributed.launch")
_PROCESSES = re.compile(r"--(?:nproc[-_]per[-_]node|num[-_]processes|num[-_]gpus)[= ](\d+)")
_NODES = re.compile(r"--(?:nnodes|num_nodes)[= ](?:\d+:)?(\d+)")


@dataclass(frozen=True, kw_only=True)
class Window:
    """Which steps to record. The default is the whole script."""

    skip: int = 0
    steps: int | None = None
    step: str = "optimizer"  # or forward: whose return ends a step

    @property
    def is_whole(self) -> bool:
        return not self.skip and self.steps is None

    def is_closed(self, steps_done: int) -> bool:
        return self.steps is not None and steps_done >= self.skip + self.steps


@dataclass(frozen=True, kw_only=True)
class Script:
    """A user's script, and which part of it to record."""

    target: str  # a path as it was typed, or a module
    is_module: bool
    arguments: tuple[str, ...]
    window: Window
    world_size: int | None  # of the group that is to be simulated
    rank: int | None = None  # in that group

    @property
    def stem(self) -> str:
        return self.target if self.is_module else Path(self.target).stem

    @property
    def source(self) -> str:
        origin = (str(Path.cwd()), self.target) if self.is_module else Path(self.target).resolve()
        window = None if self.window.is_whole else sorted(vars(self.window).items())
        return source_digest(str(origin), self.arguments, window, self.world_size)

    def places(self) -> list[Path]:
        """Its own folder, and those of its arguments that could be paths."""
        words = [self.target, *(word.rpartition("=")[2] for word in self.arguments)]
        paths = [Path(word).absolute() for word in words if word]
        return [paths[0].parent, *paths[1:]]


def parse_script(command: list[str], window: Window, world_size: int | None) -> Script:
    """From the words after `--`."""
    _refuse_launcher(command)
    is_module = command[0] == "-m"
    if is_module and len(command) < 2:
        raise ShapeLogError(f"-m names no module; {_USAGE}")
    target, *arguments = command[1:] if is_module else command
    if not is_module and not Path(target).is_file():
        raise ShapeLogError(f"{target} is not a file; {_USAGE}")
    return Script(
        target=target,
        is_module=is_module,
        arguments=tuple(arguments),
        window=window,
        world_size=world_size,
    )


def _refuse_launcher(command: list[str]) -> None:
    """A launcher would run the script in other processes, where nothing is recorded."""
    is_python = re.fullmatch(r"python[\d.]*", Path(command[0]).name)
    words = command[1:] if is_python else command
    if words[:1] == ["-m"] and words[1:2] and words[1] in _LAUNCHER_MODULES:
        launcher, words = words[1], words[2:]
    elif words and Path(words[0]).name in _LAUNCHERS:
        launcher, words = Path(words[0]).name, words[1:]
    elif is_python:
        script = _script_words(words)[1]
        raise ShapeLogError(f"leave out {command[0]}; type `shapelog record -- {script}`")
    else:
        return
    flags, script = _script_words(words)
    processes, nodes = _PROCESSES.search(flags), _NODES.search(flags)
    size = int(processes[1]) * (int(nodes[1]) if nodes else 1) if processes else "N"
    raise ShapeLogError(
        f"{launcher} starts other processes, which are not recorded; to record rank 0 of a "
        f"simulated group, type `shapelog record --world-size {size} -- {script}`"
    )


def _script_words(words: list[str]) -> tuple[str, str]:
    """A launcher's own flags, and the script with its arguments."""
    for index, word in enumerate(words):
        if word.endswith(".py"):
            return " ".join(words[:index]), shlex.join(words[index:])
        if word in ("-m", "--module"):
            return " ".join(words[:index]), shlex.join(["-m", *words[index + 1 :]])
    return " ".join(words), "SCRIPT.py"
