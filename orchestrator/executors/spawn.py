"""Ranks as child processes of this one."""

import warnings
from collections import Counter
from collections.abc import Sequence

import torch

from orchestrator_workers.protocol.errors import UsageError
from orchestrator_workers.protocol.grid import Rank
from orchestrator_workers.protocol.messages import Place

from ..config import Options
from .child import Child, usable_cores


class SharedGpuWarning(UserWarning):
    pass


def gpus(options: Options) -> range:
    """Counting asks the driver's management library, so it does not initialise CUDA."""
    count = 0 if options.device == "cpu" else torch.cuda.device_count()
    found = range(int(options.device.partition(":")[2] or 0), count)
    if not found and options.device.startswith("cuda"):
        raise UsageError(f"device={options.device} was asked for, but torch sees {count} GPUs.")
    return found


class SpawnExecutor:
    def __init__(self, options: Options) -> None:
        self._cards, self._threads = gpus(options), options.threads
        self._places: dict[Rank, Place] = {}
        self._spare: Child | None = None
        if 0 < len(self._cards) < (ranks := options.tp * options.dp):
            message = f"{ranks} ranks share {len(self._cards)} GPU(s) and take turns."
            warnings.warn(f"{message} This is for checking, not for speed.", SharedGpuWarning, stacklevel=4)

    async def reserve(self, ranks: Sequence[Rank]) -> None:
        cards, everyone = self._cards, {*self._places, *ranks}
        devices = {rank: f"cuda:{cards[rank.index % len(cards)]}" if cards else "cpu" for rank in everyone}
        threads, sharing = self._threads or max(1, usable_cores() // len(everyone)), Counter(devices.values())
        self._places |= {rank: Place(devices[rank], threads, sharing[devices[rank]]) for rank in ranks}

    async def release(self, ranks: Sequence[Rank]) -> None:
        for rank in ranks:
            self._places.pop(rank, None)

    async def start(self, rank: Rank) -> Child:
        spare, self._spare = self._spare, None
        if spare and not spare.alive():
            await spare.discard()
        process = spare if spare and spare.alive() else Child(self._places[rank])
        process.place = self._places[rank]
        return process

    def keep_spare(self, modules: Sequence[str]) -> None:
        self._spare = self._spare or Child(next(iter(self._places.values())), modules)

    async def close(self) -> None:
        if self._spare:
            await self._spare.discard()
