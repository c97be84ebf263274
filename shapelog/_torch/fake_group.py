"""torch's fake process group, which works with or without the simulator."""

import torch


def join_fake_group(size: int) -> str:
    """Makes this process its rank 0, and gives its name. Its collectives move no data."""
    # Importing it also registers the `fake` backend.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    return torch.distributed.distributed_c10d._get_default_group().group_name
