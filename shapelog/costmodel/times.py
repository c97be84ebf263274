"""Each row's estimated time, from the model of its kind of kernel."""

import functools
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shapelog.core.cards import Card
from shapelog.core.ops import launches_kernel, traits
from shapelog.costmodel import attention, collectives, conv, gemm, streaming
from shapelog.costmodel.calls import Array, Calls, Parser, for_each
from shapelog.costmodel.constants import constants_for
from shapelog.costmodel.hardware import Constants
from shapelog.costmodel.step import Steps

_MODELS = (gemm, attention, conv, collectives, streaming)  # the first that takes a call has it
_COLUMNS = (
    *("op", "family", "device", "args", "user_costs", "flops", "bytes", "tf32"),
    *("input_shapes", "input_strides", "input_dtypes", "output_shapes"),
    *("m", "n", "batch", "groups", "heads", "kv_heads", "q_len", "kv_len"),
    *("head_dim", "head_dim_v", "window", "tp", "phase", "launch"),
)
# A CPU has no datasheet here, so these are the rates of a few typical cores, good for ranking only.
_CPU_CALL_US = 2
_CPU_FLOPS_PER_US = 50e3
_CPU_BYTES_PER_US = 10e3
_ROWS_AT_ONCE = 1 << 15  # describing them takes a kilobyte each
_GIVES_COST = r'"bytes":|"flops": *[1-9]'


class Workload:
    """The calls of some rows of a log, described once and then priced on any card.

    The calls of a run on the CPU are priced as if the run had been on the card.
    """

    def __init__(self, rows: pa.Table, parse: Parser) -> None:
        calls = Calls(rows.select(_COLUMNS), parse)
        does_work = calls.test("op", launches_kernel)
        of_gpu_run = does_work & calls.test("device", lambda device: device == "cuda")
        on_host = of_gpu_run & ~calls.args_match('"device":"cuda"', among=of_gpu_run)
        # A Triton kernel may reach the GPU's memory through no tensor that the log shows.
        is_triton = on_host & calls.in_family("triton")
        on_host &= ~is_triton | calls.args_match('"device":"cpu"', among=is_triton)
        self.launches = does_work & ~on_host
        # By model: the rows that it takes, and their work.
        self.parts: dict[ModuleType, tuple[Array, Any]] = {}
        left = self.launches.copy()
        for model in _MODELS:
            taken = left & model.takes(calls)
            left &= ~taken
            if taken.any():
                self.parts[model] = taken, _described(model, calls, taken)
        self.calls = calls

    def time_us(self, card: Card, constants: Constants | None = None) -> Array:
        """Of one call of each row."""
        constants = constants or constants_for(card)
        times = np.zeros(len(self.launches))
        for model, (taken, work) in self.parts.items():
            times[taken] = model.time_us(work, card, constants)
        return times

    def cpu_time_us(self) -> Array:
        compute = self.calls.number("flops", default=0) / _CPU_FLOPS_PER_US
        memory = np.zeros(len(compute))
        for taken, work in self.parts.values():
            memory[taken] = work.bytes / _CPU_BYTES_PER_US
        return (_CPU_CALL_US + np.maximum(compute, memory)) * self.launches

    @property
    def guessed(self) -> Array:
        """The rows of ops that shapelog has no rule for, and prices by their tensors alone."""
        gives_cost = pc.match_substring_regex(self.calls.rows["user_costs"], _GIVES_COST)
        has_rule = gives_cost.fill_null(False).to_numpy()
        return self.launches & self.calls.in_family("other", "triton") & ~has_rule

    @property
    def unpriced(self) -> Array:
        """The rows whose time is unknown. `time_us` counts only their tensors' traffic.

        They may compute or communicate for far longer: nothing says that they do not.
        """
        calls = self.calls
        flops = calls.number("flops")
        only_streams = calls.are(traits.BOUND_BY_MEMORY) | (flops == 0)
        only_streams &= ~(calls.in_family("triton") & np.isnan(calls.number("bytes")))
        is_template = calls.test("op", lambda op: op.startswith("inductor.triton_tem_"))
        lacks_work = (calls.in_family("gemm", "conv", "sdpa", "rnn") | is_template) & np.isnan(
            flops
        )
        if (communicates := calls.in_family("collective")).any():  # in a group of unknown size
            lacks_work[communicates] = np.isnan(collectives.group_sizes(calls.where(communicates)))
        return (self.guessed & ~only_streams) | (self.launches & lacks_work)

    @functools.cached_property
    def steps(self) -> Steps:
        return Steps.of(self.calls, self.launches)

    @functools.cached_property
    def crosses_nodes(self) -> Array:
        crosses = np.zeros(len(self.launches), bool)
        if collectives in self.parts:
            taken, work = self.parts[collectives]
            crosses[taken] = work.crosses_nodes
        return crosses

    def lacks_dtype(self, card: Card) -> Array:
        """The GEMMs in a dtype that the card has no rate for, such as fp8 on an A100."""
        lacking = np.zeros(len(self.launches), bool)
        if gemm in self.parts:
            taken, work = self.parts[gemm]
            lacking[taken] = for_each(
                work.dtype, lambda dtype: dtype != "tf32" and card.peak_flops(dtype) is None
            )
        return lacking

    def slow_paths(self) -> list[str]:
        """Why any of these calls is slower than its FLOPs and bytes suggest."""
        return [
            reason
            for model, (_, work) in self.parts.items()
            for field, reason in model.SLOW_PATHS.items()
            if getattr(work, field).any()
        ]


def _described(model: ModuleType, calls: Calls, taken: Array) -> Any:
    parts = []
    for start in range(0, len(calls), _ROWS_AT_ONCE):
        chosen = taken[start : start + _ROWS_AT_ONCE]
        if chosen.any():
            rows = calls.rows.slice(start, _ROWS_AT_ONCE)
            parts.append(model.describe(Calls(rows, calls.parse).where(chosen)))
    return model.Work(*map(np.concatenate, zip(*parts, strict=True)))
