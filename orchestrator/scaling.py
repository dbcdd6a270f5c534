"""Adds and removes replicas while the others serve. A replica's ranks never change their names."""

import asyncio

from orchestrator_workers.protocol.errors import Fault, OrchestratorError, UsageError
from orchestrator_workers.protocol.grid import Rank

from .config import MOST_RANKS, whole_number
from .fleet import Fleet
from .replica import Replica


class Scaler:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._one_at_a_time = fleet, asyncio.Lock()

    @property
    def members(self) -> list[int]:
        return [replica.index for replica in self._fleet.replicas if not replica.removed]

    async def add(self) -> int:
        async with self._one_at_a_time:
            replicas = self._fleet.replicas
            replica = next((replica for replica in replicas if replica.removed), None)
            if replica is None:
                tp, index = len(replicas[0].ranks), len(replicas)
                if tp * (index + 1) > MOST_RANKS:
                    raise UsageError(f"At most {MOST_RANKS} ranks are supported.")
                replica = self._fleet.new_replica([Rank(i, index, tp, index + 1) for i in range(tp)])
            await self._admit(replica)
            return replica.index

    async def remove(self, index: int | None) -> int:
        async with self._one_at_a_time:
            members = self.members
            if index is None:
                index = max(members, key=lambda member: (bool(self._fleet.replicas[member].abandoned), member))
            if whole_number("replica", index, 0) not in members:
                raise UsageError(f"There is no replica {index}. The replicas are {members}.")
            replica = self._fleet.replicas[index]
            if members == [index] or self._fleet.live == [replica]:
                raise UsageError(f"Replica {index} is the last one, so it cannot be removed. Call close() instead.")
            await self._dismiss(replica)
            return index

    async def _admit(self, replica: Replica) -> None:
        """Bring a new replica up while the others serve. If it cannot be made like them, they stay as they are."""
        await self._fleet.executor.reserve(replica.ranks)
        async with self._fleet.lock:
            if replica.index == len(self._fleet.replicas):
                self._fleet.replicas.append(replica)
            self._fleet.router.open_lane(replica)
            try:
                await self._fleet.bring_up(replica)
            except (OrchestratorError, OSError):
                await self._retire(replica)
                raise
            self._fleet.router.dispatch()

    async def _dismiss(self, replica: Replica) -> None:
        self._fleet.router.close_lane(replica)
        lane = self._fleet.router.lanes[replica.index]
        while lane.running or lane.pinned or (replica.mailbox and replica.mailbox.in_use.locked()):
            await asyncio.sleep(0.005)
        async with self._fleet.lock:
            await self._retire(replica)

    async def _retire(self, replica: Replica) -> None:
        if waiting := self._fleet.awaited.pop(replica, None):
            waiting.cancel()
            await asyncio.wait([waiting])
        self._fleet.router.retire(replica, Fault(replica.ranks[0].name, "its replica was removed"))
        await replica.close(grace_s=1.5)
        await self._fleet.executor.release(replica.ranks)
