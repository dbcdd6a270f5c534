"""Which replica comes or goes when the user changes their number. A replica's ranks never change their names."""

import asyncio

from orchestrator_workers.protocol.errors import UsageError
from orchestrator_workers.protocol.grid import Rank

from .config import MOST_RANKS, whole_number
from .fleet import Fleet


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
            await self._fleet.admit(replica)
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
            await self._fleet.dismiss(replica)
            return index
