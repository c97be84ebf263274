"""In a worker: counting a script's steps, and its CUDA graphs' replays."""

import functools
import gc
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from shapelog._torch import internals
from shapelog._torch.tensors import weights_of
from shapelog.capture.recorder.memory import Peaks, PeakWatch
from shapelog.capture.recorder.origin import optimizer_key, running_modules
from shapelog.capture.recorder.rows import Site
from shapelog.capture.recorder.steps import StepCounter
from shapelog.collect.record.command import Window
from shapelog.collect.record.recorder import JournalRecorder, RunFacts
from shapelog.core.caveats import Caveat


class WindowClosed(SystemExit):
    """Ends the script, as `sys.exit()` would, once its steps are recorded."""


class Steps(StepCounter):
    """Keeps the log and the peaks of memory to the steps in a window."""

    def __init__(
        self, window: Window, recorder: JournalRecorder, facts: RunFacts, done: Any
    ) -> None:
        """`done[0]` is where the journal keeps the count."""
        super().__init__(self._tally_with_peaks)
        self._window, self._recorder, self._facts, self._done = window, recorder, facts, done
        self._process = os.getpid()
        self._memory = PeakWatch(recorder.holdings)
        self._peaks: Peaks | None = None  # up to the latest point at which a step could end
        self._is_running = True
        self.captured: list[Hashable] | None = None  # during a graph's capture: what has returned

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._memory.watching())
            if self._window.step == "optimizer":
                self._recorder.optimizer.after_step = self.returned
            else:
                hook = torch.nn.modules.module.register_module_forward_hook(self._module_returned)
                stack.callback(hook.remove)
            yield

    def _module_returned(self, module: torch.nn.Module, *_: Any) -> None:
        # Activation checkpointing runs modules again during the backward pass.
        if len(running_modules()) > 1 or internals.graph_task_id() != -1:
            return
        if next(weights_of(module), None) is not None:
            self.returned(id(module))
        elif not self._has_weights:  # or it is a loss or a transform, which a step may repeat
            self.returned(id(type(module)))

    @functools.cached_property
    def _has_weights(self) -> bool:
        return bool(_live(torch.nn.Parameter))

    def returned(self, optimizer: Hashable, backward_pass: int = -1) -> None:
        if os.getpid() != self._process:
            return
        if self.captured is not None:
            self.captured.append(optimizer)
            return
        if self._window.is_closed(self.count):  # the script caught `WindowClosed`, and went on
            _exit_now()
        if not self.expected and self._window.is_closed(1) and self._window.step == "optimizer":
            # So that no second step has to run, to show that the first was whole.
            self.expected = set(map(optimizer_key, _live(torch.optim.Optimizer)))
        super().returned(optimizer, backward_pass)

    def _tally_with_peaks(self) -> Mapping[Site, int]:
        if self.count < self._window.skip:
            self._memory.restart()
        elif self._window.steps is not None:
            self._peaks = self._memory.read()
        return self._recorder.tally()

    def step_ended(self, counts: Mapping[Site, int]) -> None:
        self._done[0] = self.count
        if self.count == self._window.skip:
            self._recorder.forget(counts)
            self.forget()
        if not self._window.is_closed(self.count):
            return
        self._recorder.forget(Counter(self._recorder.tally()) - Counter(counts))
        self._finish(self._peaks)
        if not self._is_running:
            return
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main and internals.graph_task_id() == -1:  # autograd passes an error on
            _exit_now()
        raise WindowClosed

    def script_ended(self, error: BaseException | None) -> None:
        """`error` is what it failed with. The step that it failed in does not count."""
        self._is_running = False
        if error is None and not self._window.is_closed(self.count):
            self.end_step()
        if not self._window.is_closed(self.count):
            self._finish(self._memory.read(), error)

    def _finish(self, peaks: Peaks | None, error: BaseException | None = None) -> None:
        if self.count == 1 and not self._window.skip:
            self._facts.add_caveat(Caveat.SETUP)
        self._recorder.finish(self.calls_per_step(), peaks, error)


def _live(kind: type) -> list[Any]:
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def _exit_now() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


@contextmanager
def counting_replays(recorder: JournalRecorder, steps: Steps) -> Iterator[None]:
    """A capture runs nothing and a replay makes no calls, so captured calls count per replay."""
    graph_type = torch.cuda.CUDAGraph
    begin, end, replay = graph_type.capture_begin, graph_type.capture_end, graph_type.replay
    before: dict[Site, int] = {}
    captured: Counter[Site] = Counter()
    graphs: weakref.WeakKeyDictionary[Any, tuple[list[tuple[Site, int]], list[Hashable]]]
    graphs = weakref.WeakKeyDictionary()

    def add(calls: list[tuple[Site, int]], times: int) -> None:
        for site, count in calls:
            site.add(times * count)

    def note_call(site: Site) -> None:
        # Another thread, such as one that loads data, may be working outside the graph.
        captured[site] += torch.cuda.is_current_stream_capturing()

    def captured_calls(site: Site) -> int:
        if site.signature.region is None:
            return captured[site]
        return site.calls[1] - before.get(site, 0)  # regions are counted after their calls

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        begin(graph, *args, **kwargs)
        before.update(recorder.tally())
        captured.clear()
        recorder.after_call = note_call
        recorder.in_graph += 1
        steps.captured = []

    def capture_end(graph: Any) -> None:
        recorder.after_call = None
        recorder.in_graph -= 1
        recorder.count_regions()
        sites = [site for site in list(recorder.sites) if site.signature.device == "cuda"]
        calls = [(site, count) for site in sites if (count := captured_calls(site))]
        add(calls, -1)
        graphs[graph], steps.captured = (calls, steps.captured or []), None
        end(graph)

    def counted_replay(graph: Any) -> None:
        replay(graph)
        calls, optimizers = graphs.get(graph, ([], []))
        add(calls, 1)
        for optimizer in optimizers:
            steps.returned(optimizer)

    methods: dict[str, Any] = {
        "capture_begin": capture_begin,
        "capture_end": capture_end,
        "replay": counted_replay,
    }
    with mock.patch.multiple(graph_type, **methods):
        yield
