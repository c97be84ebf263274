"""In a worker: put any workload under `torch.compile`, and read torch's account of it."""

from collections.abc import Callable
from typing import Any

import torch

from shapelog._torch import internals
from shapelog._util.errors import first_line
from shapelog.bench.profile.findings import CompiledGraph
from shapelog.collect.harvest.compiling import outermost_models


def compile_outermost_modules(step: Callable[[], Any]) -> None:
    """Runs one step to see which they are."""
    outermost = outermost_models(step)
    internals.keep_compilation_metrics()
    for module in outermost:
        module.forward = torch.compile(module.forward)  # `compile()` skips torch's own modules


def compiled_graphs() -> list[CompiledGraph]:
    def seconds(microseconds: int | None) -> float | None:
        return None if microseconds is None else microseconds / 1e6

    metrics = [m for m in internals.compilation_metrics() if not m.is_runtime]
    functions = {m.compile_id: m.co_name for m in metrics if m.co_name}
    graphs = [
        CompiledGraph(
            compile_id=m.compile_id,
            phase="backward" if m.is_forward is False else "forward",
            function=functions.get(m.compile_id),
            total_s=seconds(m.duration_us),
            inductor_s=seconds(m.inductor_cumulative_compile_time_us),
            codegen_s=seconds(m.inductor_code_gen_cumulative_compile_time_us),
            fail_type=m.fail_type,
            fail_reason=m.fail_reason and first_line(m.fail_reason),
        )
        for m in metrics
    ]
    order = list(dict.fromkeys(graph.compile_id for graph in graphs))
    return sorted(graphs, key=lambda graph: order.index(graph.compile_id))
