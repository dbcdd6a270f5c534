"""Orders that every rank must carry out. A rank that fails one is ended, so that its replica gets repaired."""

from collections.abc import Sequence
from typing import Any

from orchestrator_workers.protocol.votes import Phase

from .replica import Replica, gather_all
from .transaction import Transaction


async def tell(replica: Replica, command: Any) -> None:
    connections = list(replica.connections)
    for connection, answer in zip(connections, await replica.gather(command), strict=True):
        if answer.fault:
            connection.end(answer.fault)
            await connection.ended()


async def hold_round(deal: Transaction, replicas: Sequence[Replica]) -> None:
    order, asked = deal.order, set(deal.waiting)

    async def poll(replica: Replica) -> None:
        connections = [connection for connection in replica.connections if connection.name in asked]
        for connection, answer in zip(connections, await replica.gather(order, connections, True), strict=True):
            deal.lose(connection.name, answer.fault, connection.bucket) if answer.fault else deal.vote(answer.value)
            if fault := answer.fault or answer.value.unhealthy:
                connection.end(fault)
                await connection.ended()
            elif order.phase is not Phase.ROLL_BACK and answer.value.broken:
                replica.fail(answer.value.broken)

    await gather_all(map(poll, replicas))
