"""Taking over the Triton launches of a process that has no GPU."""

import contextlib
import functools
import inspect
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from shapelog._torch import internals
from shapelog._util.importing import after_import
from shapelog._util.spelling import setting
from shapelog.bench.interpreter.faults import CannotJudge, CannotLaunch
from shapelog.bench.interpreter.pretence import pretending_gpu
from shapelog.bench.replay.outcomes import Compiled, Launches, Reason, Scope
from shapelog.capture.simulator.contents import make_unknown
from shapelog.capture.triton_launches.driver import driver_for
from shapelog.core.cards import CARDS, Card
from shapelog.process.workers.serve import report

_SAMPLE_SECONDS = 0.05  # of each launch
_NEWER_CARDS = ("h100", "b200")


class Session:
    """Its attributes say how the next launches are run, and gather what they showed."""

    def __init__(self, card: Card | None) -> None:
        """`card` is the one that the user named, if any."""
        self._named_card = card
        self._patches = contextlib.ExitStack()
        self.hollow: Any = None  # the simulator, during a rehearsal
        self.aim_at(Scope())
        self.begin_call()

    def aim_at(self, scope: Scope) -> None:
        """Before each signature."""
        self.scope, self.card = scope, self._named_card or scope.card or CARDS["h100"]

    def begin_call(self, choice: int = 0, tunes: bool = False) -> None:
        """`choice` picks each tuner's configuration. With `tunes`, it has a trial run first."""
        self.choice, self._tunes = choice, tunes
        self.launches = Launches()
        self.choices = 1  # the most configurations that any tuner had
        self.chosen: list[str] = []
        self.has_left_out = False  # whether some programs of a grid did not run

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Triton is patched only once a kernel's module imports it."""
        with self._patches as stack:
            stack.enter_context(after_import("triton.knobs", self._keep_compilable))
            stack.enter_context(after_import("triton.runtime.autotuner", self._patch))
            stack.enter_context(pretending_gpu(lambda: self.card))
            yield

    def _keep_compilable(self, knobs: Any) -> None:
        """Under TRITON_INTERPRET, `triton.jit` would make kernels that cannot be compiled."""
        self._patches.enter_context(mock.patch.dict(vars(knobs.runtime), interpret=False))

    def _patch(self, autotuner: Any) -> None:
        def take_over(owner: type, method: Callable) -> None:
            run = functools.partialmethod(lambda *a, **k: method(*a, **k), vars(owner)["run"])
            patch = mock.patch.multiple(owner, create=True, run=run, is_taken_over=True)
            self._patches.enter_context(patch)

        self._patches.enter_context(driver_for(self.card))
        take_over(autotuner.JITFunction, self._launch)
        take_over(autotuner.Autotuner, self._tune)

    def _launch(
        self, kernel: Any, run: Callable, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any
    ) -> None:
        from shapelog.bench.interpreter import compiling, memory, programs

        if self.scope.is_timed:
            raise CannotJudge(Reason.NEEDS_GPU)
        own = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
        bound = inspect.signature(kernel.fn).bind(*args, **own)
        bound.apply_defaults()
        arguments = bound.arguments
        config = compiling.config_text(kernel, arguments, kwargs)
        warm_up = functools.partial(run, kernel, *args, grid=grid, warmup=True, **kwargs)
        build = functools.partial(compiling.build, kernel, warm_up, config)
        if warmup or not self.scope.is_reduced:
            self._compile(build, may_skip=not warmup)
        if warmup:
            return
        sizes = tuple(map(operator.index, grid(arguments) if callable(grid) else grid))
        whole: Any = (*sizes, 1, 1)[:3]
        compiling.check_grid(kernel.fn.__name__, whole)
        self.launches.count += 1
        report()  # a long list of launches is no hang
        with internals.without_modes(), driver_for(self.card):
            values = self.hollow and self._known_values
            space = memory.Memory(values, time.monotonic() + self.scope.launch_seconds)
            launch = programs.Programs(kernel, whole, space)
            if self.hollow:
                launch.rehearse(arguments)
                for tensor in space.written():
                    make_unknown(tensor)
            elif self.scope.samples_grid:
                self.has_left_out |= launch.run_some(arguments, _SAMPLE_SECONDS)
                self.launches.falls_short |= space.falls_short
            else:
                launch.run_all(arguments)

    def _known_values(self, tensor: Any) -> Any:
        """Only integers steer addresses, so floats are never computed."""
        return None if tensor.is_floating_point() else self.hollow.peek(tensor)

    def _compile(self, build: Callable[[Card], Compiled], may_skip: bool) -> None:
        start = time.monotonic()
        try:
            with internals.without_modes():
                if (found := build(self.card)) not in self.launches.compiled:
                    self.launches.compiled.append(found)
        except CannotLaunch as fault:
            if may_skip:
                self._blame_card(build, fault)
            raise
        finally:
            self.launches.compile_seconds += time.monotonic() - start
            report()

    def _blame_card(self, build: Callable[[Card], object], fault: CannotLaunch) -> None:
        """A log's card is only a guess at the user's, so what needs a later one is skipped."""
        newer = [name for name in _NEWER_CARDS if CARDS[name].sm > self.card.sm]
        able = []
        for name in () if self._named_card else newer:
            with contextlib.suppress(CannotLaunch):
                build(CARDS[name])
                able.append(name)
        if able:  # if the newest cannot run it, its need is not for a later generation
            kind = CannotJudge if able[-1] == newer[-1] else CannotLaunch
            raise kind(f"{fault}; {setting('on', able[0])} can run it")

    def _tune(self, tuner: Any, _: Callable, /, *args: Any, warmup: bool, **kwargs: Any) -> None:
        """Nothing can be timed, so each call takes the next of the configurations that fit."""

        def launch(config: Any, warmup: bool = False) -> None:
            if config.pre_hook:
                config.pre_hook(named | config.all_kwargs())
            tuner.fn.run(*args, warmup=warmup, **kwargs, **config.all_kwargs())

        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        named = tuner.nargs | kwargs
        configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        fitting = []
        for config in configs:
            try:
                launch(config, warmup=True)
                fitting.append(config)
            except CannotLaunch as fault:
                if not fault.is_dropped_by_tuner and not self.scope.is_reduced:
                    launch(config)  # which says whether it is the card's fault
                if (cause := f"{fault}, with {config.kwargs}") not in self.launches.dropped:
                    self.launches.dropped.append(cause)
        fitting = fitting or configs[:1]  # whose launch then fails
        self.choices = max(self.choices, len(fitting))
        tuner.best_config = config = fitting[self.choice % len(fitting)]
        self.chosen += [str(config.kwargs)] if len(fitting) > 1 else []
        if self._tunes and len(configs) > 1:
            tuner.pre_hook(named | config.all_kwargs())
            launch(config)
            tuner.post_hook(named | config.all_kwargs(), exception=None)
            tuner.pre_hook(named | config.all_kwargs(), reset_only=True)
        launch(config, warmup)
