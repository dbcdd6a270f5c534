"""The placement groups that ranks run in: ours, or the caller's."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from ..base import NoRoom
from . import layout
from .keeper import Keeper
from .layout import Resources
from .session import Session

POLL_S = 0.1
_MOST_NODES_LISTED = 16


@dataclass(frozen=True, eq=False)
class Slot:
    """Room for one rank."""

    group: PlacementGroup
    bundle: int


class Reservations:
    def __init__(self, session: Session, need: Resources, tp: int, timeout_s: float, in_worker: bool) -> None:
        self._session, self.need, self._tp, self.timeout_s, self._in_worker = session, need, tp, timeout_s, in_worker
        self._unused: list[Slot] = []
        self._taken: set[Slot] = set()
        self._own: dict[PlacementGroup, Keeper | None] = {}
        self._lent: PlacementGroup | None = None

    async def borrow(self, group: PlacementGroup, count: int, required: bool) -> None:
        """Keep to the caller's group. Unless that is `required`, only if it has room now."""
        deadline = time.monotonic() + self.timeout_s * required
        holds = sum(layout.capacity(bundle, self.need) for bundle in group.bundle_specs)
        while len(slots := await asyncio.to_thread(self._free_in, group)) < count:
            if not required:
                return
            if holds < count or time.monotonic() > deadline:
                state = self._table(group)["state"].lower()
                raise NoRoom(
                    f"{self._needed(count)}, but the placement group ({state}) has room for {len(slots)}. "
                    f"Its bundles are {group.bundle_specs}."
                )
            await asyncio.sleep(POLL_S)
        self._lent, self._unused = group, slots

    async def take(self, count: int) -> list[Slot]:
        """A group cannot grow or shrink, so later replicas get what earlier ones left, or a group of their own."""
        nodes = await asyncio.to_thread(self.nodes_of, self._unused)
        slots = layout.arrange(nodes, nodes.__getitem__, self._tp)[:count]
        if len(slots) < count and self._lent:
            raise NoRoom(f"{self._needed(count)}, but the placement group has room for {len(slots)} more.")
        if len(slots) < count:
            slots = await self._create(count)
        self._taken.update(slots)
        self._unused = [slot for slot in self._unused if slot not in self._taken]
        return slots

    def give_back(self, slots: Sequence[Slot]) -> None:
        self._taken.difference_update(slots)
        self._unused += slots
        for group in self._own.keys() - {slot.group for slot in self._taken}:
            self._remove(group)

    def close(self) -> None:
        for group in list(self._own):
            self._remove(group)

    def nodes_of(self, slots: Sequence[Slot]) -> dict[Slot, str]:
        """Of those that are on a living node now."""
        living = self._session.totals()
        tables = {group: self._table(group)["bundles_to_node_id"] for group in {slot.group for slot in slots}}
        return {slot: node for slot in slots if (node := tables[slot.group].get(slot.bundle)) in living}

    def shortage(self, count: int, waited_s: float) -> str:
        free, totals = self._session.free(), self._session.totals()
        nodes = [
            f"{layout.spell(free.get(node, {}), self.need)} free of {layout.spell(total, self.need)} on {node[:8]}"
            for node, total in list(totals.items())[:_MOST_NODES_LISTED]
        ]
        return (
            f"{self._needed(count)}, and Ray found no room in {waited_s:g} s. "
            f"The cluster has {len(totals)} node(s): {'; '.join(nodes)}{'; ...' * (len(totals) > len(nodes))}."
        )

    def _needed(self, count: int) -> str:
        total = {name: each * count for name, each in self.need.items()}
        return f"{count} rank(s) need {layout.spell(total, total)} ({layout.spell(self.need, total)} each)"

    async def _create(self, count: int) -> list[Slot]:
        """The request follows the cluster while it waits: what fits on one node changes as nodes come and go."""
        deadline, group = time.monotonic() + self.timeout_s, None
        try:
            while group is None or (await asyncio.to_thread(self._table, group))["state"] != "CREATED":
                if group and time.monotonic() > deadline:
                    advice = "Add nodes, ask for less, or raise placement_timeout_s."
                    raise NoRoom(f"{self.shortage(count, self.timeout_s)} {advice}")
                wanted = await asyncio.to_thread(self._plan, count)
                if group is None or (wanted != group.bundle_specs and self._table(group)["state"] != "CREATED"):
                    self._remove(group)
                    group = ray.util.placement_group([dict(bundle) for bundle in wanted], strategy="PACK")
                    self._own[group] = Keeper(group) if self._in_worker else None
                await asyncio.sleep(POLL_S)
        except BaseException:
            self._remove(group)
            raise
        return self._slots(group, dict(enumerate(group.bundle_specs)))

    def _plan(self, count: int) -> list[Resources]:
        free, totals = self._session.free().values(), self._session.totals().values()
        return layout.bundles(self.need, self._tp, count // self._tp, free, totals)

    def _slots(self, group: PlacementGroup, room: Mapping[int, Resources]) -> list[Slot]:
        return [Slot(group, index) for index in room for _ in range(layout.capacity(room[index], self.need))]

    def _free_in(self, group: PlacementGroup) -> list[Slot]:
        """Ray lists a group's resources on each node twice: by bundle, and in all, for work that names no bundle."""
        slots, suffix, nodes = [], group.id.hex(), self._table(group)["bundles_to_node_id"]
        for node, free in self._session.free().items():
            in_all = {name: free.get(f"{name}_group_{suffix}", 0) for name in self.need}
            room = {
                index: {name: free.get(f"{name}_group_{index}_{suffix}", 0) for name in self.need}
                for index in sorted(nodes, reverse=True)  # Work that names no bundle is usually meant for the first.
                if nodes[index] == node
            }
            slots += self._slots(group, room)[: layout.capacity(in_all, self.need)]
        return slots

    def _table(self, group: PlacementGroup) -> dict[str, Any]:
        self._session.check()
        return ray.util.placement_group_table(group)

    def _remove(self, group: PlacementGroup | None) -> None:
        if group is not None:
            keeper, self._unused = self._own.pop(group, None), [slot for slot in self._unused if slot.group != group]
            if self._session.connected:
                ray.util.remove_placement_group(group)
                if keeper:
                    keeper.dismiss()
