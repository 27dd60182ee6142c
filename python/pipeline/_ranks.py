"""Where this process stands among those that train together."""

import os
import sys


def place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The caller's word, or else torch.distributed's, or else torchrun's variables."""
    if world_size == 1:
        return rank or 0, 1
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        found = distributed.get_rank(), distributed.get_world_size()
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        found = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    elif rank is None and world_size is not None:
        raise ValueError("world_size needs a rank, and there is no process group to ask")
    else:
        found = 0, 1
    return found[0] if rank is None else rank, found[1] if world_size is None else world_size


def sharing_this_host() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_dataloader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None
