"""The two collectives that the model needs, by allfold or by torch.distributed."""

from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

import allfold


class Collectives(Protocol):
    def sum_and_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """Adds the ranks' `x` to `residual`, and returns that with and without RMSNorm."""

    def gather(self, x: Tensor) -> Tensor:
        """Joins the ranks' rows."""


class Fused:
    def __init__(self, comm: allfold.Communicator) -> None:
        self.comm = comm

    def sum_and_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        return self.comm.all_reduce_rms_norm(x, residual, weight, epsilon)

    def gather(self, x: Tensor) -> Tensor:
        return self.comm.all_gather(x)


class Unfused(Fused):
    def sum_and_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        residual += self.comm.all_reduce(x)
        return torch.rms_norm(residual, weight.shape, weight, epsilon), residual


class TorchDistributed:
    def sum_and_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        dist.all_reduce(x)
        residual += x
        return torch.rms_norm(residual, weight.shape, weight, epsilon), residual

    def gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(dist.get_world_size() * len(x), *x.shape[1:])
        getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(out, x)  # Renamed.
        return out
