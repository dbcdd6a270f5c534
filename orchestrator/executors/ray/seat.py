"""The controller's end of one supervisor. No wait on it outlasts the actor, or the link to its node."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from .layout import Resources
from .reservations import Slot
from .session import Session
from .supervisor import BEAT_S, Site, Supervisor

_LEAST_SILENCE_S = 10
_SHUT_DOWN = "the connection to Ray was shut down"


class Lost(ConnectionError):
    pass


class Seat:
    site: Site

    def __init__(self, session: Session, slot: Slot, need: Resources, timeout_s: float) -> None:
        session.check()
        self._session, self.slot, self._silence_s = session, slot, max(timeout_s, _LEAST_SILENCE_S)
        supervisor: Any = ray.remote(Supervisor)
        self.actor = supervisor.options(
            num_cpus=need["CPU"],
            num_gpus=need.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(slot.group, slot.bundle),
            # Ray gives its workers a low priority, at which any other busy process would starve a rank.
            runtime_env={"env_vars": {"RAY_worker_niceness": "0"}},
        ).remote()
        self.lost: str | None = None
        self.cause = ""
        """In Ray's words."""
        self.dead_child = 0
        self.located = False
        self._calls: set[asyncio.Future[Any]] = set()
        self._silent_s = 0
        self.watching = asyncio.create_task(self._watch())

    async def call(self, method: str, *arguments: Any) -> Any:
        if not self._session.connected:
            self.close(_SHUT_DOWN)
        if self.lost:
            raise Lost(self.lost)
        answer = asyncio.wrap_future(getattr(self.actor, method).remote(*arguments).future())
        self._calls.add(answer)
        try:
            await asyncio.wait([answer])
            if not answer.cancelled():
                return answer.result()
        except ray.exceptions.RayError as error:
            # Nothing is sent twice, so even a passing failure of the link ends the seat.
            self.cause = self.cause or str(error)
            self.close("its Ray actor, or that actor's node, was lost or killed")
        finally:
            self._calls.discard(answer)
            answer.cancel()
        raise Lost(self.lost)

    def close(self, why: str = "its Ray actor was ended") -> None:
        if self.lost is None:
            self.lost = why
            for answer in self._calls:
                answer.cancel()
            if self._session.connected:
                ray.kill(self.actor)

    async def _watch(self) -> None:
        """Ray takes up to a minute to notice a silent node, and never notices a silent actor."""
        with suppress(Lost):
            self.site, self.located = await self.call("locate"), True
            clock = asyncio.create_task(self._count_silence())
            try:
                while True:
                    self.dead_child, self._silent_s = await self.call("beat", self.dead_child), 0
            finally:
                clock.cancel()

    async def _count_silence(self) -> None:
        """In ticks, since time in which this process did not run is nobody's fault."""
        while self._silent_s < self._silence_s + BEAT_S and self._session.connected:
            await asyncio.sleep(1)
            self._silent_s += 1
        silent = f"its node {self.site.address} did not answer for {self._silence_s:g} s"
        self.close(silent if self._session.connected else _SHUT_DOWN)
