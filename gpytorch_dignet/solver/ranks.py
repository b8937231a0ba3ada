"""The processes that share one fit: all that is ever sent between them goes through here."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process alone, or if ``distributed``, the default group of ``torch.distributed``."""

    distributed: bool = False

    @property
    def own(self) -> int:
        return dist.get_rank() if self.distributed else 0

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.distributed:
            dist.all_reduce(tensor)
        return tensor

    def each(self, work: Callable[[], T]) -> list[T]:
        """Do the work on every rank, and return all results. An error is raised on every rank."""
        if not self.distributed:
            return [work()]
        message = io.BytesIO()
        try:
            outcome: Any = work()
        except Exception as error:
            error.add_note(f"This happened on rank {self.own}.")
            outcome = error
        torch.save(outcome, message, pickle_protocol=5)
        received = [[message.getvalue()] for _ in range(dist.get_world_size())]
        for source, box in enumerate(received):
            dist.broadcast_object_list(box, source)
        if isinstance(outcome, Exception):
            raise outcome
        results = [
            torch.load(io.BytesIO(r), _to_own_device, weights_only=False) for (r,) in received
        ]
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def first(self, work: Callable[[], T]) -> T:
        """Do the work on one rank for all, so that no two can round their way to different ends."""
        results: list[Any] = self.each(lambda: None if self.own else work())
        return results[0]

    def place(self, count: int) -> tuple[int, int]:
        """Given this rank's count of rows, return that of the ranks before it, and of all."""
        counts = self.each(lambda: count)
        return sum(counts[: self.own]), sum(counts)


def _to_own_device(storage: Any, location: str) -> Any:
    return storage.cuda() if location.startswith("cuda") else storage
