"""The controller's end of one rank. Like the rest of the fleet, it lives on one event loop."""

import asyncio
import pickle
import time
from collections.abc import Callable
from typing import Any

from orchestrator_workers.protocol import messages as m
from orchestrator_workers.protocol.channel import HEADER, encode
from orchestrator_workers.protocol.errors import Fault, RankError
from orchestrator_workers.protocol.grid import Rank
from orchestrator_workers.protocol.records import Event, Record, StartDump
from orchestrator_workers.protocol.votes import Shape

from .dumps import endings
from .dumps.writer import Dump
from .executors.base import Process


class _Messages(asyncio.Protocol):
    def __init__(self, on_message: Callable[[Any], None], on_end: Callable[[], None]) -> None:
        self._on_message, self._on_end, self._data = on_message, on_end, bytearray()

    def data_received(self, data: bytes) -> None:
        self._data += data
        while len(self._data) >= HEADER.size and len(self._data) >= (
            end := HEADER.size + HEADER.unpack_from(self._data)[0]
        ):
            with memoryview(self._data) as view:
                message = pickle.loads(view[HEADER.size : end])
            del self._data[:end]
            self._on_message(message)

    def connection_lost(self, error: Exception | None) -> None:
        self._on_end()


class Connection:
    def __init__(
        self, rank: Rank, process: Process, on_event: Callable[["Connection", Any], None], dump: Dump | None = None
    ) -> None:
        """`on_event` is given what the rank says unasked, and the `Fault` that ends it."""
        self.rank, self.name, self.process, self._on_event = rank, rank.name, process, on_event
        self.fault: Fault | None = None
        self.loaded: m.Loaded | None = None
        self.bucket: Shape | None = None
        """The one that it is working on."""
        self.moved_at = self.waiting_at = 0.0
        self.heard = self.condemned = False
        """Condemned once it is found stuck. Asking for its stacks may wake it, but what it says no longer counts."""
        self._pending: dict[int, Callable[[m.Answer], None]] = {}
        self._ending: asyncio.Task[None] | None = None
        self._dump, self._dismissed = dump, False

    async def open(self) -> None:
        connect = asyncio.get_running_loop().create_unix_connection
        self._commands, _ = await connect(lambda: _Messages(self._receive, self.end), sock=self.process.commands)
        self._control, _ = await connect(lambda: _Messages(self._receive, lambda: None), sock=self.process.control)
        if self._dump:
            self._dump.started(self.rank, self.process.pid)
            self.moved_at = time.monotonic()
            self.send(0, encode((0, StartDump())), lambda answer: None)

    @property
    def alive(self) -> bool:
        return self._ending is None

    @property
    def owes_an_answer(self) -> bool:
        return bool(self._pending)

    def send(self, number: int, frame: bytes, on_answer: Callable[[m.Answer], None] | None = None) -> None:
        """Never blocks. `on_answer` is called exactly once, with a fault if the rank ends first."""
        if on_answer and self.fault:
            asyncio.get_running_loop().call_soon(on_answer, m.Answer(number, fault=self.fault, fatal=True))
        elif on_answer:
            self._pending[number] = on_answer
        if self.alive:
            self._commands.write(frame)

    def signal(self, message: m.Abort | m.Ping) -> None:
        if self.alive:
            self._control.write(encode(message))

    def _receive(self, message: Any) -> None:
        self.heard = True
        if isinstance(message, m.Pong):
            self.waiting_at = time.monotonic() if message.waiting else 0
            self.moved_at = time.monotonic() if message.moved else self.moved_at
        elif self._dump and isinstance(message, Record):
            if not self.condemned:
                self._dump.write(self.name, message)
        elif self.alive and not self.condemned:
            self.moved_at = time.monotonic()
            if isinstance(message, m.Working):
                self.bucket = message.bucket
            if isinstance(message, m.Answer):
                self.bucket = None
                self._pending.pop(message.number)(message)
            else:
                self._on_event(self, message)

    def end(self, why: Fault | None = None, grace_s: float = 0.3) -> None:
        """Make sure that the process is gone. Without `why`, it is ending by itself."""
        if self._ending is None:
            self.moved_at = time.monotonic()  # Its peers now get their own time to notice.
            self._ending = asyncio.create_task(self._end(why, 0 if why else grace_s))

    def dismiss(self, grace_s: float) -> None:
        """End a rank that has been told to shut down. Its dump does not count that as a failure."""
        self._dismissed |= self.alive and self.process.alive()
        self.end(grace_s=grace_s)

    def refuse(self, error: RankError) -> None:
        """End a rank that must not join a group."""
        summary, _, detail = str(error).partition("\n")
        if self._dump:
            fields = {"name": "launch", "summary": summary, "traceback": detail, "waited": error.rank != self.name}
            self._dump.write(self.name, Event("fault", fields))
        self.end(Fault(error.rank or self.name, summary, detail=detail))

    async def ended(self) -> None:
        if self._ending:
            await asyncio.shield(self._ending)

    async def _end(self, why: Fault | None, grace_s: float) -> None:
        ending = asyncio.create_task(self.process.end(grace_s))
        given, at = why, self._dump.now() if self._dump else 0
        if why is None:
            # Giving back a GPU can take a process seconds, and its peers need not wait for that.
            await asyncio.wait([ending], timeout=grace_s + 0.05)
            summary, _, detail = (ending.result() if ending.done() else "its process died").partition("\n")
            why = Fault(self.name, summary, detail=detail, killed=summary.endswith(("killed", "SIGKILL")))
        self.fault, pending, self._pending = why, self._pending, {}
        self._on_event(self, why)
        for number, on_answer in pending.items():
            on_answer(m.Answer(number, fault=why, fatal=True))
        await ending
        if self._dump:
            # A rank that was told to shut down may have been killed by another before its time was up.
            expected = self._dismissed and not (why.killed and self._dump.now() - at < grace_s)
            self._dump.write(self.name, endings.event(ending.result(), given, self.condemned, expected), at)
        self._commands.abort()
        self._control.abort()
