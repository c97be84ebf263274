"""What decides a collective's time, beyond its tensors."""

import json
import os
from typing import Any

import torch

from shapelog._torch import distributed, internals
from shapelog.core.ops.collective import kind_of
from shapelog.core.run import OVERLAPPED

_GPUS_PER_NODE = 8


def describe_collective(op: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[str | None, str]:
    """Its `Entry.launch`, and its group's ranks and nodes as the column `user_costs` holds them."""
    names = (parameter.name for parameter in internals.parameters(op))
    given = dict(zip(names, args, strict=False), **kwargs)
    ranks = distributed.ranks_of(given.get("process_group", given.get("group_name")))
    if (peer := given.get("dst", given.get("src"))) is not None and kind_of(
        str(op)
    ) == "point_to_point":
        ranks = [torch.distributed.get_rank(), ranks[peer]]
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE") or _GPUS_PER_NODE)
    group = {"ranks": len(ranks), "nodes": len({rank // per_node for rank in ranks})}
    # A functional collective is as a rule waited for at once.
    takes_async = any(parameter.name == "async_op" for parameter in internals.parameters(op))
    is_aside = (
        torch.cuda.is_initialized() and torch.cuda.current_stream() != torch.cuda.default_stream()
    )
    is_overlapped = is_aside or (takes_async and given.get("async_op", True))
    return OVERLAPPED if is_overlapped else None, json.dumps(group)
