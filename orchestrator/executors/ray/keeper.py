"""Ray keeps a group that an actor or a task made until its whole job ends. A keeper removes it when its maker dies."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup


class _Watcher:
    async def never(self) -> None:
        await asyncio.Event().wait()

    async def watch(self, group: PlacementGroup, owned: list[Any]) -> None:
        with suppress(ray.exceptions.RayError):  # The wait for a result fails when the process that owns it dies.
            await owned[0]
        ray.util.remove_placement_group(group)
        ray.kill(ray.get_runtime_context().current_actor)


class Keeper:
    def __init__(self, group: PlacementGroup) -> None:
        watcher: Any = ray.remote(_Watcher)
        self._actor = watcher.options(num_cpus=0, lifetime="detached", scheduling_strategy="DEFAULT").remote()
        self._owned = self._actor.never.remote()
        self._watching = self._actor.watch.remote(group, [self._owned])

    def dismiss(self) -> None:
        ray.kill(self._actor)
