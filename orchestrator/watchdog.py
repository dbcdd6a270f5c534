"""Gives every wait on a rank its deadline, and names the rank that holds the others up."""

import asyncio
import time
from collections.abc import Sequence

from orchestrator_workers.protocol.errors import Fault
from orchestrator_workers.protocol.messages import Ping

from .connection import Connection
from .replica import Replica


async def watch(replicas: Sequence[Replica], timeout_s: float) -> None:
    """The deadline runs from the last time that a rank got further, so slow work may take as long as it needs."""
    tick_s = min(0.25, timeout_s / 8)
    while True:
        before = time.monotonic()
        await asyncio.sleep(tick_s)
        late_s = time.monotonic() - before - tick_s
        for replica in replicas:
            for connection in replica.connections:
                connection.moved_at += late_s  # Time in which this process did not run is nobody's fault.
                if not connection.process.alive():  # A child of the rank may be keeping its socket open.
                    connection.end()
            busy = [c for c in replica.connections if c.alive and (c.owes_an_answer or replica.generating)]
            for connection in busy:
                connection.signal(Ping())
            if stuck := _stuck(busy, replica, timeout_s):
                stuck.condemned = True
                everyone = [connection for other in replicas for connection in other.connections if connection.alive]
                # A process that has said nothing yet may not have its signal handler, and would die of the signal.
                everyone = [connection for connection in everyone if connection.heard]
                stacks = await asyncio.gather(*(connection.process.stacks() for connection in everyone))
                detail = "\n".join(f"Stacks of {c.name}:\n{text}" for c, text in zip(everyone, stacks, strict=True))
                stuck.end(Fault(stuck.name, f"stuck: it got no further in {timeout_s:g} s (timeout_s)", detail=detail))


def _stuck(busy: list[Connection], replica: Replica, timeout_s: float) -> Connection | None:
    now = time.monotonic()
    still = [connection for connection in busy if now - connection.moved_at > timeout_s]
    by_itself = [connection for connection in still if now - connection.waiting_at > timeout_s / 2]
    if by_itself:
        return by_itself[0]
    # Ranks that only wait are stuck on each other, if nothing has happened in their replica in all that time.
    return still[0] if still and all(now - c.moved_at > timeout_s for c in replica.connections) else None
