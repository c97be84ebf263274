"""What `shapelog profile` prints."""

from collections.abc import Sequence
from typing import Any

from shapelog._util.text import duration, quantity, table
from shapelog.bench.profile.findings import CompiledGraph
from shapelog.core.ops.brief import SHORT_ID, short_op

_PHASES = {"forward": "fwd", "backward": "bwd", "optimizer": "opt"}


def usage_table(records: Sequence[dict[str, Any]]) -> list[str]:
    """What `profile` prints."""

    def cells(record: dict[str, Any]) -> dict[str, Any]:
        row = {"id": record["id"][:SHORT_ID]} if "id" in record else {}
        row |= {
            "op": short_op(record["op"]),
            "phase": _PHASES[record["phase"]],
            "calls": f"{record['calls_per_step']:g}",
            "mean": duration(record["mean_us"]),
            "std": duration(record["std_us"]),
        }
        if "replay_us" not in record:
            return row | {
                "memory": quantity(record["allocated_bytes"]),
                "FLOPs": quantity(record["flops"]),
            }
        ratio = record["in_model_us"] and f"{record['replay_us'] / record['in_model_us']:.2f}"
        return row | {"replay": duration(record["replay_us"]), "ratio": ratio}

    rows = list(map(cells, records))
    headers = list(rows[0])
    right = [name for name in headers if name not in ("id", "op", "phase")]
    lines = [[*row.values(), r.get("shape")] for row, r in zip(rows, records, strict=True)]
    return table(headers, lines, right, elastic=["op"])


def graph_table(graphs: Sequence[CompiledGraph]) -> list[str]:
    """What `profile --compile` prints."""
    headers = ["compile id", "phase", "function", "total", "inductor", "codegen"]
    rows = [
        [
            *(g.compile_id, g.phase, g.function),
            *(duration(s and s * 1e6) for s in (g.total_s, g.inductor_s, g.codegen_s)),
            g.fail_type and f"{g.fail_type}: {g.fail_reason}",
        ]
        for g in graphs
    ]
    return table(headers, rows, right=headers[3:], elastic=["function"])
