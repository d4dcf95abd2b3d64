"""Joining through what PyTorch has already connected."""

import os
import socket
from typing import Any

import torch
import torch.distributed as dist

from allfold._communicator import Communicator
from allfold._errors import Error, InvalidArgumentError
from allfold._unique_id import UniqueId


def from_process_group(
    group: dist.ProcessGroup | None = None,
    *,
    device: Any = None,
    address: str | None = None,
    **options: Any,
) -> Communicator:
    """Makes a communicator of the ranks of `group`, of any back end. Each of them calls it.

    `device` defaults to PyTorch's current GPU, if there is one. `address` is where the group's
    first rank listens, and on several hosts defaults to its host name.
    """
    rank, world_size = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise InvalidArgumentError("this process is not a member of the group")
    if device is None and not os.environ.get("ALLFOLD_DEVICE"):
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) == "cuda":
        device = torch.cuda.current_device()

    def gather(value: object) -> list[Any]:
        values = [None] * world_size
        dist.all_gather_object(values, value, group)
        return values

    hosts = gather(socket.gethostname())
    if address is None and len(set(hosts)) > 1 and not os.environ.get("ALLFOLD_ADDRESS"):
        address = hosts[0]
    try:
        offer: object = UniqueId.new(address) if rank == 0 else None
    except Error as error:  # The other ranks are waiting for it.
        offer = error
    unique_id = gather(offer)[0]
    if isinstance(unique_id, Error):
        raise unique_id
    return Communicator(unique_id, rank, world_size, device=device, **options)
