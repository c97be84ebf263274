"""The dispatch mode that counts signatures."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from threading import RLock, get_ident
from typing import Any, Self

import torch

from shapelog._torch import higher_order, internals
from shapelog._torch.internals import fp32_precision, graph_task_id, in_fake_mode
from shapelog._torch.modes import dispatch_modes
from shapelog.capture.autograd import BackwardPasses
from shapelog.capture.compiled.watch import COMPILER
from shapelog.capture.patterns.finder import PatternFinder
from shapelog.capture.recorder import tf32
from shapelog.capture.recorder.describe import (
    describe_inputs,
    describe_launch,
    describe_outputs,
    op_name,
)
from shapelog.capture.recorder.groups import describe_collective
from shapelog.capture.recorder.holdings import Holdings
from shapelog.capture.recorder.keys import argument_keys
from shapelog.capture.recorder.origin import OptimizerWatch
from shapelog.capture.recorder.places import Places
from shapelog.capture.recorder.rows import Row, Site
from shapelog.capture.recorder.structure import find_mask, mask_argument
from shapelog.capture.recorder.summary import Peek, readable
from shapelog.capture.regions.counting import RegionCounter
from shapelog.capture.regions.modules import ModuleFinder
from shapelog.capture.triton_launches import Launch, watching_launches
from shapelog.core.ops import family_of
from shapelog.core.ops.collective import COLLECTIVE
from shapelog.core.run import IN_GRAPH, NOWHERE, Entry, Origin, Place, joined_origins, main_device
from shapelog.core.signature import PHASES, Mask, Signature
from shapelog.core.signature.logs import Logs

_COUNT_IT = object()


@dataclass(slots=True)
class _OpLog:
    op: Any  # held so that its `id` stays its own
    call: Callable
    wanted: bool
    followed: bool  # whether it gets rows: it is wanted, or patterns are being looked for
    special: bool  # whether every call needs `_pass_on`
    has_mask: bool  # whether every call's mask is read, since calls that differ in it get own rows
    is_collective: bool
    tf32_setting: str | None  # the one that is read at every call, for the same reason
    by_phase: dict[str, dict[tuple, Row]]


class Recorder(internals.Mode):
    """Counts each call by phase and signature.

    `wanted` chooses ops by name. `peek` gives the values to summarise; without it none are read.
    With `fused`, patterns get rows too, whichever ops are wanted, and so do the modules of the
    classes in `regions`. Without `origins`, all of a row's calls go to the place of its first.
    """

    def __init__(
        self,
        wanted: Callable[[str], bool] | None = None,
        peek: Peek | None = readable,
        fused: bool = False,
        regions: Sequence[str] = (),
        origins: bool = False,
        holdings: Holdings | None = None,
    ) -> None:
        super().__init__()
        self._wanted = wanted
        self._peek = peek
        self._ops: dict[int, _OpLog] = {}
        self.rows: dict[tuple, Row] = {}
        self.sites: list[Site] = []
        self.optimizer = OptimizerWatch()
        self._passes = BackwardPasses()
        self.places, self._follows_places = Places(self._passes), origins
        self._adding = RLock()
        self._records_fakes = False
        self._entered = ExitStack()
        self._launches: dict[tuple, Row] = {}
        self._regions = RegionCounter(self) if fused or regions else None
        self._patterns = PatternFinder(self._regions) if self._regions and fused else None
        self._modules = None
        if self._regions and regions:
            self._modules = ModuleFinder(regions, self._regions, peek, self.places.on_stack)
        self.holdings = holdings
        if holdings is not None:
            self.optimizer.around_step = holdings.note_optimizer
            self.places.on_new_model = lambda model: holdings.note_model(model, self.places.path_of)
        self.latest: Row | None = None
        self.after_call: Callable[[Site], None] | None = None  # runs on the call's own thread
        self.on_new_forward_site: Callable[[Any], None] | None = None  # gets the call's inputs
        self.in_graph = 0  # how many CUDA graphs the calls that come now are part of
        self.calls_seen = False  # whether anything ran at all, wanted or not

    def count_regions(self) -> None:
        """Patterns are counted some calls after they end, or when this is called."""
        if self._patterns is not None:
            with self._adding:
                self._patterns.match_waiting()

    def tally(self) -> dict[Site, int]:
        """Each site's calls so far."""
        self.count_regions()
        return {site: site.calls[1] for site in list(self.sites)}

    def entries(self) -> list[Entry]:
        origins: dict[Row, list[Origin]] = defaultdict(list)
        for site, calls in self.tally().items():
            if calls:
                origins[site.row].append(Origin(*site.place, calls, None))
        entries = joined_origins(row.entry_of(own) for row, own in origins.items())
        if not self._follows_places:
            entries = [replace(entry, origins=()) for entry in entries]
        if main_device(entries) == "cuda":  # libraries build models on `meta`, which is no work
            return [entry for entry in entries if not entry.signature.is_meta]
        return entries

    @property
    def logs(self) -> dict[str, Counter[Signature]]:
        """The calls of each op so far, summed over phases."""
        logs = Logs()
        entries = self.entries()
        on_gpu = main_device(entries) == "cuda"
        for entry in entries:
            signature = entry.signature
            if on_gpu and signature.device == "cpu":
                signature = replace(signature, host_side=True)
            logs.add(signature, entry.count)
        return logs

    def __enter__(self) -> Self:
        self._records_fakes = in_fake_mode()
        if self._records_fakes:  # their sizes may be symbols
            self._regions = self._patterns = self._modules = None
        self.optimizer.start()
        self._entered.enter_context(watching_launches())
        self._entered.enter_context(COMPILER.watching())
        if self._modules is not None:
            self._entered.enter_context(self._modules.watching(lambda: self in dispatch_modes()))
        if self.holdings is not None:
            self._entered.enter_context(self.holdings.watching())
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._entered.close()
        self.optimizer.stop()
        if self._patterns is not None:
            self._patterns.close()

    def __torch_dispatch__(
        self, op: Any, types: tuple, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        log = self._ops.get(id(op)) or self._meet(op)
        if types or log.special:
            result = self._pass_on(log, types, args, kwargs or {})
            if result is not _COUNT_IT:
                return result

        if graph_task_id() != -1:
            phase = "backward"
        elif self.optimizer.steps and get_ident() in self.optimizer.steps:
            phase = "optimizer"
        else:
            phase = "forward"
        values = (*args, *kwargs, *kwargs.values()) if kwargs else args
        key = argument_keys(values, phase == "optimizer", {})
        if log.has_mask and (mask := self._mask(op, args, kwargs or {})):
            key += (str(mask),)
        if log.tf32_setting:
            key += (fp32_precision("cuda", log.tf32_setting),)
        launch, costs = IN_GRAPH if self.in_graph else None, None
        if log.is_collective and not self._is_hypothetical():
            overlap, costs = describe_collective(op, args, kwargs or {})
            launch = launch or overlap
        if launch or costs:
            key += (launch, costs)
        row = log.by_phase[phase].get(key)
        if row is None:
            if self._is_hypothetical():
                return op(*args, **kwargs or {})
            if phase == "optimizer" and not self.optimizer.in_step():  # the step must have raised
                return Recorder.__torch_dispatch__(self, op, types, args, kwargs)
            signature = self.describe_call(op, args, kwargs or {}, phase)
            row = self._new_row(signature, phase, log.wanted, launch, costs)
            log.by_phase[phase][key] = row
        site = row.only_site or self._site(row, (args, kwargs))
        calls = site.calls
        calls[0] += 1
        try:
            result = log.call(*args, **kwargs) if kwargs else log.call(*args)
        except BaseException as error:
            calls[0] -= 1
            if row.is_logged:
                self.call_raised(error, site, op, args, kwargs or {})
            raise
        if not row.has_outputs:
            row.signature = replace(row.signature, outputs=describe_outputs(result))
            row.has_outputs = True
            if row.is_logged:
                self.row_changed(row)
        calls[1] += 1
        self.latest = row
        if self.after_call is not None:
            self.after_call(site)
        if self.holdings is not None:
            self._hold(result, site)
        if self._regions is not None and phase != "optimizer":
            self._trace(op, args, kwargs or {}, result, site)
        return result

    def _site(self, row: Row, inputs: Any, place: Place | None = None) -> Site:
        if row.phase == "backward" and torch.is_grad_enabled():
            self._passes.note_forward_call()
        if not self._follows_places:
            is_forward = row.phase == "forward"
            return self.site_of(row, self.places.on_stack() if is_forward else NOWHERE)
        place = place or self.places.of_call(row.phase)
        if (site := row.sites.get(place)) is None:
            site = self.site_of(row, place)
            if self.holdings is not None and row.phase != "backward":  # which reads nothing new
                self.holdings.note_inputs(inputs, place)
            if self.on_new_forward_site is not None and row.phase == "forward":
                self.on_new_forward_site(inputs)
        return site

    def _hold(self, results: Any, site: Site) -> None:
        assert self.holdings is not None
        is_models = site.place.module or site.phase == "backward" or self.places.made_node
        kind = "optimizer" if site.phase == "optimizer" else "activations" if is_models else "other"
        self.holdings.note(results, "gradients" if self.places.sets_gradient else kind, site.place)

    def _trace(self, op: Any, args: tuple, kwargs: dict[str, Any], result: Any, site: Site) -> None:
        """Shows a call to the finders of regions."""
        assert self._regions is not None
        with self._adding:
            # With gradients on, a backward pass is running a checkpointed forward pass again.
            if site.phase == "backward" and not torch.is_grad_enabled():
                self.count_regions()
                self._regions.note_backward(site.signature, self._passes.running_node())
            else:
                self._passes.note_forward_call()
                if self._patterns is not None and isinstance(op, Launch):
                    self._patterns.overwritten(op.written)
                elif self._patterns is not None:
                    self._patterns.note(op, args, kwargs, result, site)
        for trace in self._modules.traces if self._modules else ():
            is_launch = isinstance(op, Launch)
            written = op.written if is_launch else internals.written_tensors(op, args, kwargs)
            trace.note(site.signature, args, kwargs, result, written)

    def triton_launch(self, launch: Launch, proceed: Callable[[], Any]) -> Any:
        """Counts it as a call of the op `launch.op`."""
        self.calls_seen = True
        phase = "optimizer" if self.optimizer.steps and self.optimizer.in_step() else "forward"
        phase = "backward" if graph_task_id() != -1 else phase
        any_floats = phase == "optimizer"
        key = (
            Signature(launch.op, describe_launch(launch, None), (), any_floats).id,
            phase,
            self.in_graph,
        )
        if key not in self._launches:
            signature = Signature(launch.op, describe_launch(launch, self._peek), (), any_floats)
            is_wanted = self._wanted is None or self._wanted(launch.op)
            costs = json.dumps(known) if (known := launch.costs(self._peek)) else None
            how = IN_GRAPH if self.in_graph else None
            self._launches[key] = self._new_row(signature, phase, is_wanted, how, costs)
        row = self._launches[key]
        site = row.only_site or self._site(row, launch.arguments)
        if self.holdings is not None:  # compiled code allocates behind the dispatcher's back
            self._hold(launch.written, site)
        site.calls[0] += 1
        try:
            result = proceed()
        except BaseException:
            site.calls[0] -= 1
            raise
        if not row.has_outputs:  # a launch returns none
            row.has_outputs = True
            if row.is_logged:
                self.row_changed(row)
        site.calls[1] += 1
        if self.after_call is not None:
            self.after_call(site)
        if self._regions is not None and phase != "optimizer":
            self._trace(launch, (), launch.arguments, None, site)
        return result

    def new_counters(self, row: Row, place: Place) -> Any:
        """Where a new site's two counts are kept."""
        return [0, 0]

    def row_changed(self, row: Row) -> None:
        """Called when a row is new, and again when its outputs are known."""

    def call_raised(
        self, error: BaseException, site: Site, op: Any, args: tuple, kwargs: dict[str, Any]
    ) -> None:
        """Called when a call raises. It is not counted."""

    def _is_hypothetical(self) -> bool:
        """Libraries run fake tensors to work out shapes, as DTensor does; no kernel sees them."""
        return not self._records_fakes and in_fake_mode()

    def _pass_on(self, log: _OpLog, types: tuple, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of a call that is not to be counted as it stands, or `_COUNT_IT`."""
        op = log.op
        if self._is_hypothetical():
            return op(*args, **kwargs)
        is_overload = isinstance(op, internals.OpOverload)
        if is_overload and any(map(internals.handles_dispatch, types)) and not in_fake_mode():
            return NotImplemented  # the subclass goes first, and we see the calls that it makes
        if is_overload and (kernel := internals.composite_kernel(op, args)):
            return self.run_inside(op, kernel, args, kwargs)
        if isinstance(op, internals.HigherOrderOperator) and higher_order.only_wraps(op):
            return self.run_inside(op, higher_order.eager_kernel(op), args, kwargs)
        return _COUNT_IT if log.followed else op(*args, **kwargs)

    def _meet(self, op: Any) -> _OpLog:
        name = op_name(op)
        is_work = not name.startswith(("profiler.", "prim."))
        self.calls_seen |= is_work
        wanted = is_work and (self._wanted is None or self._wanted(name))
        followed = wanted or (is_work and (self._regions or self.holdings) is not None)
        plain = followed and internals.is_plain_tensor_op(op)
        call = internals.direct_call(op) if plain else op
        has_mask = mask_argument(op) is not None
        by_phase: dict[str, dict[tuple, Row]] = {phase: {} for phase in PHASES}
        setting = tf32.setting_of(name)
        log = _OpLog(
            op,
            call,
            wanted,
            followed,
            not plain,
            has_mask,
            name in COLLECTIVE.members,
            setting,
            by_phase,
        )
        self._ops[id(op)] = log
        return log

    def _mask(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Mask | None:
        if self._peek is None or in_fake_mode():
            return None
        return find_mask(op, args, kwargs, self._peek)

    def describe_call(self, op: Any, args: tuple, kwargs: dict[str, Any], phase: str) -> Signature:
        """Before it runs, because an in-place op may change its inputs' layout."""
        name = op_name(op)
        reads_values = family_of(name) != "view" and not self._records_fakes
        with internals.without_modes():
            inputs = describe_inputs(op, args, kwargs, self._peek if reads_values else None)
        return Signature(name, inputs, (), phase == "optimizer")

    def row_for(self, signature: Signature, phase: str) -> Row:
        """A region's."""
        return self._new_row(signature, phase, is_logged=True)

    def _new_row(
        self,
        signature: Signature,
        phase: str,
        is_logged: bool,
        launch: str | None = None,
        costs: str | None = None,
    ) -> Row:
        """Or the one that there is already, since calls with different keys can have one id."""
        if not is_logged:
            return Row(signature, phase, is_logged=False)
        allowed = tf32.is_allowed(signature)
        key = signature, phase, allowed, launch, signature.op in COLLECTIVE.members and costs
        with self._adding:
            if key not in self.rows:
                self.rows[key] = Row(signature, phase, tf32=allowed, launch=launch, costs=costs)
                self.row_changed(self.rows[key])
        return self.rows[key]

    def site_of(self, row: Row, place: Place) -> Site:
        with self._adding:
            if row.only_site is None and place not in row.sites:
                calls = self.new_counters(row, place) if row.is_logged else [0, 0]
                row.sites[place] = site = Site(row, place, calls)
                row.only_site = None if self._follows_places else site
                self.sites += [site] if row.is_logged else []
        return row.only_site or row.sites[place]


internals.hide_from_compiler(Recorder.__torch_dispatch__)
