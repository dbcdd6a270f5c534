"""A rank under a supervisor, as the controller sees it: two sockets, like any other."""

import asyncio
import json
import os
import socket
import sys
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Self

from orchestrator_workers.protocol.messages import Place

from .entry import Home
from .seat import Lost, Seat
from .shipping import Shipper
from .supervisor import CHUNK_BYTES, peer_pid

_COMMANDS, _CONTROL, _IMPORTS = range(3)
_STACKS_S = 3


class RayProcess:
    pid: int
    commands: socket.socket
    control: socket.socket

    def __init__(self, seat: Seat, place: Place, local: bool, shipper: Shipper) -> None:
        self.seat, self.place, self.local, self._shipper = seat, place, local, shipper
        self._tasks: list[asyncio.Task[None]] = []
        self._inner: list[socket.socket] = []
        self._ending: str | None = None

    async def start(self) -> Self:
        home = Home(os.getpid(), [os.path.abspath(entry) for entry in sys.path], os.getcwd()) if self.local else None
        self.pid, door = await self.seat.call("start", self.place, home)
        if self.local:
            self.commands, self.control = await asyncio.to_thread(self._fetch_sockets, door)
        else:
            self.commands, self.control = self._relay(_COMMANDS), self._relay(_CONTROL)
            self._begin(self._serve_imports())
        return self

    def alive(self) -> bool:
        return self._ending is None and not self.seat.lost and self.seat.dead_child != self.pid

    async def provide(self, command: Any) -> Any:
        return command if self.local else await self._shipper.command(self.seat, command)

    async def stacks(self) -> str:
        try:
            return await asyncio.wait_for(self.seat.call("stacks", self.pid), _STACKS_S)
        except (Lost, TimeoutError):
            return f"There are none: its node {self.place.address} does not answer.\n"

    async def end(self, grace_s: float = 0) -> str:
        if self._ending is None:
            try:
                self._ending = await self.seat.call("end", self.pid, grace_s)
            except Lost as why:
                self._ending = f"{why}\n{self.seat.cause}"
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            for inner in self._inner:
                inner.close()
        return self._ending

    def _fetch_sockets(self, door: bytes) -> list[socket.socket]:
        """The supervisor hands over its own ends, so nothing stands between the controller and the rank."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(30)
            connection.connect(door)
            if peer_pid(connection) == self.seat.site.pid and (descriptors := socket.recv_fds(connection, 1, 2)[1]):
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                return [socket.socket(fileno=descriptor) for descriptor in descriptors]
        raise Lost("its Ray actor ended while the rank was starting")

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(asyncio.create_task(work))

    def _relay(self, channel: int) -> socket.socket:
        """Whatever piles up during one actor call travels in the next, and the rank never waits for either."""
        outer, inner = socket.socketpair()
        inner.setblocking(False)
        outer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK_BYTES)
        self._inner.append(inner)
        loop = asyncio.get_running_loop()

        async def to_rank() -> None:
            with suppress(OSError):
                while data := await loop.sock_recv(inner, CHUNK_BYTES):
                    await self.seat.call("write", self.pid, channel, data)

        async def from_rank() -> None:
            with suppress(OSError):
                while data := await self.seat.call("read", self.pid, channel):
                    await loop.sock_sendall(inner, data)
            inner.shutdown(socket.SHUT_WR)

        self._begin(to_rank())
        self._begin(from_rank())
        return outer

    async def _serve_imports(self) -> None:
        """The rank asks for one name at a time, and waits for the answer."""
        while name := (await self.seat.call("read", self.pid, _IMPORTS)).decode().strip():
            answer: list[str] | str
            try:
                answer = await self._shipper.module(self.seat, name)
            except OSError as error:
                answer = f"{name} cannot be brought to the node {self.place.address}: {error}"
            await self.seat.call("write", self.pid, _IMPORTS, f"{json.dumps(answer)}\n".encode())
