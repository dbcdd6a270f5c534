"""The ranks that share one copy of the model. They get the same commands in the same order, and fail as one."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from orchestrator_workers.fingerprint import Identify
from orchestrator_workers.protocol import messages as m
from orchestrator_workers.protocol.channel import encode
from orchestrator_workers.protocol.errors import Fault
from orchestrator_workers.protocol.grid import Rank

from .connection import Connection
from .dumps.writer import Dump
from .executors.base import Executor
from .guard import Guard
from .mailbox import Mailbox


def first_fault(answers: Iterable[m.Answer]) -> Fault | None:
    """That of a rank which failed, rather than of one which waited for it."""
    faults = [answer.fault for answer in answers if answer.fault]
    return min(faults, key=lambda fault: fault.secondhand, default=None)


class Replica:
    def __init__(
        self, ranks: Sequence[Rank], executor: Executor, timeout_s: float, guard: Guard, dump: Dump | None
    ) -> None:
        self.ranks, self.index, self._executor, self._timeout_s = ranks, ranks[0].dp_rank, executor, timeout_s
        self._guard, self._dump = guard, dump
        self.connections: list[Connection] = []
        self.pids: dict[str, int] = {}
        """A dead rank keeps its entry until its replacement has started."""
        self.serving = False
        self.fault: Fault | None = None
        """Why the present group broke."""
        self.abandoned: Fault | None = None
        """Why it could not be repaired."""
        self.removed = False
        """The user gave it up. It also counts as abandoned."""
        self.generating = False
        self.groups_formed = 0
        self.on_break: Callable[[Replica, Fault], None] = lambda replica, fault: None
        self.on_tokens: Callable[[Replica, m.Tokens], None] = lambda replica, tokens: None
        self.on_bucket: Callable[[], None] = lambda: None
        self.mailbox: Mailbox | None = None
        """For a group on this host."""
        self._number, self._answers_last = 0, True
        self._bystanders: set[str] = set()

    def send(
        self,
        command: Any,
        on_answer: Callable[[Connection, m.Answer], None] | None = None,
        to: Sequence[Connection] | None = None,
        variants: Mapping[Connection, Any] | None = None,
    ) -> None:
        self._number += 1
        frame = encode((self._number, command))
        self._answers_last = False  # From here until the ranks owe the answer, the replica does not look idle.
        if self.mailbox:
            self.mailbox.disarm()
        for connection in self.connections if to is None else to:
            if not connection.owes_an_answer and not self.generating:
                connection.moved_at = time.monotonic()

            def answered(answer: m.Answer, connection: Connection = connection) -> None:
                assert on_answer
                on_answer(connection, answer)
                if answer.fault and answer.fatal:
                    connection.end(answer.fault)

            own = encode((self._number, variants[connection])) if variants else frame
            connection.send(self._number, own, answered if on_answer else None)
        self._answers_last = on_answer is not None

    @property
    def idle(self) -> bool:
        """Whether every rank is known to have taken every command, and is waiting for the next."""
        if not self.serving or not self._answers_last or self.generating:
            return False
        return not any([connection.owes_an_answer for connection in self.connections])  # noqa: C419

    async def gather(self, command: Any, to: Sequence[Connection] | None = None, abort: bool = False) -> list[m.Answer]:
        """With `abort`, one rank's failure frees the others, for commands in which they could not learn of it."""
        futures = {c: asyncio.get_running_loop().create_future() for c in (self.connections if to is None else to)}

        def answered(connection: Connection, answer: m.Answer) -> None:
            if abort and answer.fault:
                self.fail(answer.fault)
            if not futures[connection].done():
                futures[connection].set_result(answer)

        variants = None
        if isinstance(command, (Identify, m.Load, m.UpdateWeights)):
            variants = dict(zip(futures, await gather_all(_provide(c, command) for c in futures), strict=True))
        self.send(command, answered, to, variants)
        return await asyncio.gather(*futures.values())

    async def ask(self, command: Any, to: Sequence[Connection] | None = None, abort: bool = False) -> list[Any]:
        """Each rank's value, once all have answered. Raises the first real failure."""
        if self.fault:
            raise self.fault.error()
        answers = await self.gather(command, to, abort)
        if fault := first_fault(answers):
            raise (self.fault if fault.secondhand and self.fault else fault).error()
        return [answer.value for answer in answers]

    def fail(self, fault: Fault) -> None:
        """Stop serving, and free every rank that waits for a peer."""
        for connection in self.connections:
            connection.signal(m.Abort(self._number))
        if self.fault is None:
            self.fault, self.serving = fault, False
            self.on_break(self, fault)

    def _on_event(self, connection: Connection, event: Any) -> None:
        if connection not in self.connections:
            return
        if isinstance(event, Fault):
            self.fail(event)
        elif isinstance(event, m.Working):
            if connection.rank.tp_rank == 0:
                self.on_bucket()
        elif isinstance(event, m.Tokens):
            self.on_tokens(self, event)
        elif event.fatal:
            connection.end(event.fault)
        elif self.serving:
            self._bystanders.add(connection.name)
            if not event.fault.secondhand or len(self._bystanders) == len(self.ranks):
                self.fail(event.fault)

    async def form(self) -> frozenset[int]:
        """Replace the ranks that are gone and make a new group. Returns the programs that all ranks still hold."""
        self._drop_mailbox()
        survivors = [connection for connection in self.connections if connection.alive]
        held = []
        for connection, answer in zip(survivors, await self.gather(m.Leave(), survivors), strict=True):
            connection.end(answer.fault) if answer.fault else held.append(answer.value)
        await asyncio.gather(*(connection.ended() for connection in self.connections))
        kept = {connection.rank: connection for connection in self.connections if connection.fault is None}
        self.connections, self.fault, self._bystanders = list(kept.values()), None, set()
        fresh = [await self._start(rank) for rank in self.ranks if rank not in kept]
        await gather_all(self.ask(m.Assign(c.rank, c.process.place), [c]) for c in fresh)
        await self._guard.admit(fresh, self.ask)
        meeting = None
        if len(self.ranks) > 1:
            one_host = len({connection.process.place.host for connection in self.connections}) == 1
            (meeting,) = await self.ask(m.Listen(one_host), self.connections[:1])
        await self.ask(m.Join(meeting, self._timeout_s), abort=True)
        if all(connection.process.local for connection in self.connections):
            mailbox = Mailbox(len(self.ranks))
            await self.ask(mailbox.address)
            self.mailbox = mailbox
        self.groups_formed += 1
        return frozenset() if fresh else frozenset.intersection(*held)

    def _drop_mailbox(self) -> None:
        mailbox, self.mailbox = self.mailbox, None
        if mailbox:
            mailbox.disarm()

    async def _start(self, rank: Rank) -> Connection:
        connection = Connection(rank, await self._executor.start(rank), self._on_event, self._dump)
        await asyncio.shield(connection.open())
        self.pids[rank.name] = connection.process.pid
        self.connections = sorted([*self.connections, connection], key=lambda other: other.rank.index)
        return connection

    async def close(self, grace_s: float) -> None:
        self.on_break = lambda replica, fault: None
        self._drop_mailbox()
        if self.generating or any(connection.owes_an_answer for connection in self.connections):
            self.fail(Fault(self.ranks[0].name, "the orchestrator was closed"))
        self.send(m.Shutdown())
        for connection in self.connections:
            connection.dismiss(grace_s)
        await asyncio.gather(*(connection.ended() for connection in self.connections))


async def _provide(connection: Connection, command: Any) -> Any:
    try:
        return await connection.process.provide(command)
    except OSError as error:
        connection.end(Fault(connection.name, f"the model's files could not be brought to it: {error}"))
        return command


async def gather_all(work: Iterable[Any]) -> list[Any]:
    """Like `asyncio.gather`, but nothing is still under way when the first error is raised."""
    results = await asyncio.gather(*work, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
