"""A Chrome trace's flat records as a tree of events, each with the kernels that it launched."""

import functools
import marshal
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

from shapelog.interop.events import Event, dtype_of, grown
from shapelog.interop.gpu_time import TracedKernel
from shapelog.interop.source import BadItem, expect, list_of

# In lower case. The last of each are the names that torch 1 used.
_OP_CATEGORIES = ("cpu_op", "user_annotation", "operator")
_LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver", "runtime")
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_CATEGORIES = {*_OP_CATEGORIES, *_LAUNCH_CATEGORIES, *_GPU_CATEGORIES}
DESCRIPTIONS = ("Input type", "Input Dims", "Input Strides", "Concrete Inputs")  # of an op's call

_shared_length = functools.lru_cache(1 << 16)(float)  # short ones repeat


# A trace has millions of records. These keep only what is needed of each, and share what repeats.
@dataclass(slots=True, kw_only=True)
class _Op(Event):
    start: float
    length: float
    external_id: int | None


@dataclass(slots=True)
class _Span:
    """A launch on the host, or work on the GPU."""

    name: str
    start: float
    length: float
    correlation: int | None
    external_id: int | None
    block: object = None
    device: str = ""
    parent: Event | None = None  # of a launch, if its thread has ops


S = TypeVar("S", bound=_Op | _Span)


class Timeline:
    """A Chrome trace's events as a tree, and its kernels."""

    def __init__(self, records: Iterable[Any]) -> None:
        self.root = Event("", 0, {}, None)
        self.kernels: list[TracedKernel] = []
        self.us_by_device: Counter[str] = Counter()
        self._shared: dict[str | bytes, Any] = {}
        self._threads: defaultdict[tuple[str, str], list[_Op | _Span]] = defaultdict(list)
        self._launches: list[_Span] = []
        self._on_gpu: list[_Span] = []

        for number, record in enumerate(records, start=1):
            try:
                self._add(expect(record, dict, "it"), number)
            except ValueError as error:
                raise BadItem(f"event {number}", error) from error
        self.uses_gpu = bool(self._launches or self._on_gpu)
        self._nest()
        del self._threads, self._shared
        self._attach()
        del self._launches, self._on_gpu

    def _add(self, record: dict, number: int) -> None:
        category = str(record.get("cat")).lower()
        if record.get("ph") != "X" or category not in _CATEGORIES:
            return
        start, length = _time(record, "ts"), _shared_length(_time(record, "dur"))
        if not math.isfinite(start + length):
            raise ValueError("its ts or dur is not a finite number")
        name = sys.intern(expect(record.get("name"), str, "its name"))
        args = expect(record.get("args") or {}, dict, "its args")
        thread = str(record.get("pid")), str(record.get("tid"))
        external_id = _link(args, "External id") or _link(args, "external id")
        if category in _OP_CATEGORIES:
            data, form = self._described(args)
            is_triton = args.get("kernel_backend") == "triton" or name.startswith("triton_")
            is_triton = is_triton and category != "user_annotation"
            op = _Op(
                name,
                number,
                data,
                form,
                is_triton,
                start=start,
                length=length,
                external_id=external_id,
            )
            self._threads[thread].append(op)
            return
        span = _Span(name, start, length, _link(args, "correlation"), external_id)
        if category in _LAUNCH_CATEGORIES:
            self._threads[thread].append(span)
            self._launches.append(span)
            return
        name.encode()  # refuses a lone surrogate, which Parquet cannot store
        span.length = max(length, 0.0)  # a kernel that was still running has no end
        span.block = self._share(args.get("block"))
        span.device = sys.intern(str(args.get("device", thread[0])))
        self._on_gpu.append(span)

    def _described(self, args: dict[str, Any]) -> tuple[dict[str, Any], list[bool]]:
        """An op's `data` and `form`, which equal ops share."""
        data = {key: args[key] for key in DESCRIPTIONS if key in args}
        if (key := marshal.dumps(data, 2)) not in self._shared:
            kinds = list_of(args.get("Input type", ()), str, "its Input type")
            self._shared[key] = data, [dtype_of(kind) is None for kind in kinds]
        return self._shared[key]

    def _share(self, value: Any) -> Any:
        return self._shared.setdefault(repr(value), value)

    def _nest(self) -> None:
        """Within a thread, an event is the child of the one whose span holds it."""
        outermost: list[_Op] = []
        for spans in self._threads.values():
            if not any(isinstance(span, _Op) for span in spans):
                continue
            open_ops: list[_Op] = []
            for span in _in_order(spans):
                # By its middle, since rounding can push a child's end just past its parent's.
                middle = span.start + span.length / 2
                while open_ops and open_ops[-1].start + open_ops[-1].length <= middle:
                    open_ops.pop()
                if isinstance(span, _Span):
                    span.parent = open_ops[-1] if open_ops else self.root
                    continue
                if open_ops:
                    open_ops[-1].children = grown(open_ops[-1].children, span)
                else:
                    outermost.append(span)
                open_ops.append(span)
        self.root.children = _in_order(outermost)

    @functools.cached_property
    def _by_external_id(self) -> dict[int | None, _Op]:
        """Of the ops that share an id, the last one has it. Few traces need this."""
        ops = [op for op in self.root.walk() if isinstance(op, _Op) and op.external_id]
        return {op.external_id: op for op in _in_order(ops)}

    def _attach(self) -> None:
        by_correlation = {span.correlation: span for span in self._launches if span.correlation}
        for span in sorted(self._on_gpu, key=attrgetter("start")):
            launch = by_correlation.get(span.correlation or 0)
            kernel = TracedKernel(
                span.name, span.length, launch.name if launch else None, span.block
            )
            self.kernels.append(kernel)
            self.us_by_device[span.device] += span.length  # type: ignore[assignment]
            owner = self.root if kernel.is_from_graph else self._owner(span, launch)
            owner.kernels = grown(owner.kernels, kernel)
        for launch in self._launches:
            if "LaunchKernel" in launch.name:
                self._owner(launch, launch).launches += 1

    def _owner(self, span: _Span, launch: _Span | None) -> Event:
        """The event around its launch. Some releases of torch give launches no usable thread."""
        if launch is not None and launch.parent is not None:
            return launch.parent
        op = self._by_external_id.get(span.external_id)
        # Where the profiler knows no op, it may put the correlation id in this field.
        if op and (launch is None or op.start <= launch.start <= op.start + op.length):
            return op
        return self.root


def _time(record: dict[str, Any], key: str) -> float:
    found = record.get(key)
    return found if type(found) is float else float(str(record.get(key, f"no {key}")))


def _link(args: dict[str, Any], key: str) -> int | None:
    """An id that a record shares with others. Zero stands for none."""
    found = args.get(key)
    return found if isinstance(found, int) and found else None


def _in_order(spans: list[S]) -> list[S]:
    """By start, then ops before launches, the longest first, and as in the file.

    It sorts once for each, since a tuple for each span would take as much memory as the span.
    """
    spans.sort(key=lambda span: getattr(span, "number", 0))
    spans.sort(key=attrgetter("length"), reverse=True)
    spans.sort(key=lambda span: isinstance(span, _Span))
    spans.sort(key=attrgetter("start"))
    return spans
