"""Keeps all replicas alike: runs transactions and upkeep one at a time, and repairs a replica that breaks."""

import asyncio
import itertools
import zlib
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from orchestrator_workers.protocol import messages as m
from orchestrator_workers.protocol import wire
from orchestrator_workers.protocol.errors import Fault, OrchestratorError, RankError
from orchestrator_workers.protocol.grid import Rank
from orchestrator_workers.protocol.votes import Objection, Phase

from .captured import Captured
from .config import Options
from .connection import Connection
from .dumps.writer import Dump
from .executors.base import Executor, NoRoom, Process
from .guard import Guard
from .ladder import Policy, step_down
from .progress import CaptureBar
from .replica import Replica, gather_all
from .rounds import hold_round, tell
from .router import Router
from .transaction import End, Transaction
from .watchdog import watch

_MOST_REPAIRS = 3
_MOST_KILLS = 30
_EXACTLY = Policy(strict=True)


class Fleet:
    def __init__(
        self, source: m.Source, options: Options, executor: Executor, seed: int, dump: Dump | None = None
    ) -> None:
        grid = [[Rank(i, j, options.tp, options.dp) for i in range(options.tp)] for j in range(options.dp)]
        self._source, self._options, self._seed, self.executor = source, options, seed, executor
        self._dump, self._guard = dump, Guard(source)
        self.replicas = [self.new_replica(ranks) for ranks in grid]
        self.programs: dict[int, Captured] = {}
        self.awaited: dict[Replica, asyncio.Task[None]] = {}
        """Replicas that lost their place, and what brings each back once there is room."""
        self.asleep = False
        self.bar: CaptureBar | None = None
        self.spare_imports: Sequence[str] = ()
        self._updates: list[tuple[wire.Parcel, frozenset[str]]] = []
        self._only_checked: list[wire.Parcel] = []
        self._checksum: int | None = None
        self._keys, self._attempts = itertools.count(), itertools.count(1)
        self.lock, self._stirred, self._needs_mending = asyncio.Lock(), asyncio.Event(), asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.router = Router(self.replicas, self.programs, self._stir)
        self.replicas[0].on_bucket = lambda: self.bar.advance() if self.bar else None

    def new_replica(self, ranks: Sequence[Rank]) -> Replica:
        return Replica(ranks, self.executor, self._options.timeout_s, self._guard, self._dump)

    @property
    def live(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.abandoned]

    @property
    def connections(self) -> list[Connection]:
        return [connection for replica in self.live for connection in replica.connections]

    def begin(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """A task that `close` cancels."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def start(self) -> None:
        await self.executor.reserve([rank for replica in self.replicas for rank in replica.ranks])
        self.begin(watch(self.replicas, self._options.timeout_s))
        await gather_all(map(self.bring_up, self.replicas))
        self._keep_spare()
        checksums = {connection.loaded.checksum for connection in self.connections if connection.loaded}
        self.begin(self._keep_mending())
        if len(checksums) == 1 or None in checksums:
            self._checksum = None if None in checksums else checksums.pop()
        else:  # The factory draws from something that no seed reaches, so one rank's draw serves for all.
            (data,) = await self.replicas[0].ask(m.Export(), self.connections[:1])
            weights = wire.loads(data)
            await self.update_weights(wire.Parcel(weights), frozenset(weights))

    async def close(self) -> None:
        self.router.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(replica.close(grace_s=1.5) for replica in self.replicas))
        await self.executor.close()
        for parcel, _ in self._updates:
            parcel.close()
        if self._dump:
            self._dump.close()

    # Operations. Each waits for the requests that came before it, and holds back those that come after.

    async def add(self, spec: m.ModuleSpec | m.DecoderSpec, policy: Policy, stop: asyncio.Event) -> Captured:
        """Define and capture a program. Setting `stop` rolls it back at the end of the phase."""
        async with self._exclusive(awake=True):
            key = next(self._keys)
            program = self.programs[key] = Captured(key, spec, policy)
            try:
                program.defined = (await self._everywhere(m.Define(program.key, spec)))[0]
                await self._capture(program, stop)
            except OrchestratorError:
                del self.programs[key]
                await self._tell_all(m.Drop(key, forget=True))
                raise
            return program

    async def forget(self, program: Captured) -> None:
        async with self._exclusive():
            del self.programs[program.key]
            await self._tell_all(m.Drop(program.key, forget=True))

    async def reset(self) -> None:
        async with self._exclusive():
            for program in self.programs.values():
                program.held, program.start_from = False, None
                await self._tell_all(m.Drop(program.key))

    async def update_weights(self, parcel: wire.Parcel, names: frozenset[str]) -> None:
        async with self._exclusive():
            await self._everywhere(m.UpdateWeights(parcel.address, dry_run=True))
            self._guard.weights_updated()
            # From here on it is decided: a rank that fails to take it is replaced by one that starts with it.
            self._updates = [update for update in self._updates if not update[1] <= names] + [(parcel, names)]
            if self.asleep:
                self._only_checked = [kept for kept, _ in self._updates if kept is parcel or kept in self._only_checked]
            else:
                await self._tell_all(m.UpdateWeights(parcel.address))
                await self._repair_all(need_one=True)

    async def sleep(self) -> None:
        async with self._exclusive():
            await self._fall_asleep()

    async def wake(self) -> None:
        async with self._exclusive():
            if not self.asleep:
                return
            try:
                self.asleep = False
                await self._everywhere(m.Wake())
                while self._only_checked:
                    await self._tell_all(m.UpdateWeights(self._only_checked.pop(0).address))
                for program in list(self.programs.values()):
                    await self._capture(program)
            except OrchestratorError:
                await self._fall_asleep()
                raise
            self.router.refusal = None

    async def ask(self, command: Any, awake: bool = True) -> dict[str, Any]:
        async with self._exclusive(awake):
            values = await self._everywhere(command)
            return {connection.name: value for connection, value in zip(self.connections, values, strict=True)}

    async def measure(self) -> dict[str, tuple[Process, m.Usage]]:
        """The process and usage of each rank. It waits for repairs, but not for requests."""
        async with self.lock:
            await self._repair_all()
            usages = await self._everywhere(m.Measure()) if self.live else []
            return {c.name: (c.process, usage) for c, usage in zip(self.connections, usages, strict=True)}

    @asynccontextmanager
    async def _exclusive(self, awake: bool = False) -> AsyncIterator[None]:
        async with self.lock:
            if awake and self.asleep:
                raise OrchestratorError(self.router.refusal or "")
            self.router.close_gate()
            try:
                await self._mend()
                while not self.router.drained():
                    await self._stirred.wait()
                    self._stirred.clear()
                    await self._mend()
                yield
                await self._repair_all()
            finally:
                self.router.gate = None
                self.router.dispatch()

    async def _fall_asleep(self) -> None:
        self.asleep, self.router.refusal = True, "The ranks are asleep. Call wake() first."
        for program in self.programs.values():
            program.held = False
        await self._tell_all(m.Sleep())

    async def _everywhere(self, command: Any) -> list[Any]:
        """For a command that may be repeated: if a rank is lost, its replica is repaired and all are asked again."""
        for tries_left in reversed(range(_MOST_REPAIRS)):
            await self._repair_all(need_one=True)
            try:
                return [value for values in await gather_all(r.ask(command) for r in self.live) for value in values]
            except RankError:
                if not tries_left or not any(replica.fault for replica in self.live):
                    raise
        raise AssertionError

    async def _tell_all(self, command: Any) -> None:
        """For a command whose effect a new rank would start with: a rank that fails it is replaced."""
        await gather_all(tell(replica, command) for replica in self.live)

    # Transactions

    async def _capture(self, program: Captured, stop: asyncio.Event | None = None) -> None:
        await self._tell_all(m.Drop(program.key))
        deal = Transaction(program.key, (), program.first_standings(), program.policy, self._attempts)
        try:
            while isinstance(deal.state, Phase):
                if deal.state is Phase.REHEARSE:
                    await self._repair_all(need_one=True)
                    deal.call_up([connection.name for connection in self.connections])
                if stop and stop.is_set():
                    deal.cancel(Fault(self.connections[0].name, "the capture was interrupted"))
                if self.bar:
                    self.bar.order(deal.order)
                await hold_round(deal, self.live)
        finally:
            if self.bar:
                self.bar.order(None)
        if deal.state is End.FAILED:
            raise deal.error()
        program.commit(deal)

    # Repair

    def _stir(self) -> None:
        self._stirred.set()
        if self.router.wanted or any(replica.fault for replica in self.live):
            self._needs_mending.set()

    def _keep_spare(self) -> None:
        if self.spare_imports and self._tasks:
            with suppress(OSError):  # A replacement can still be started when it is needed.
                self.executor.keep_spare(self.spare_imports)

    async def _keep_mending(self) -> None:
        while True:
            await self._needs_mending.wait()
            async with self.lock:
                self._needs_mending.clear()
                await self._mend()

    async def _mend(self) -> None:
        await self._repair_all()
        while self.router.wanted:
            program, self.router.paused = next(iter(self.router.wanted)), True
            try:
                if program.wants_capture() and program.key in self.programs and not self.asleep:
                    await self._capture(program)
            except OrchestratorError as error:
                self.router.fail_waiting(error, program)
            finally:
                self.router.paused = False
                self.router.wanted.discard(program)
            self.router.dispatch()
            await self._repair_all()

    async def _repair_all(self, need_one: bool = False) -> None:
        while broken := [replica for replica in self.live if replica.fault]:
            await gather_all(map(self._repair, broken))
            self._keep_spare()
        if need_one and not self.live and (fault := min(self.replicas, key=lambda one: one.removed).abandoned):
            raise RankError(f"No replica is left. {fault.text()}", fault.rank)

    async def _repair(self, replica: Replica) -> None:
        """A kill from outside says little about whether the next try will work, so it counts for less."""
        failures = kills = 0
        while not replica.abandoned:
            try:
                await self.bring_up(replica, first_try=not failures and kills < _MOST_REPAIRS)
                break
            except NoRoom as error:
                await self._do_without(replica, error)
                continue
            except (OrchestratorError, OSError) as error:
                summary, _, detail = str(error).partition("\n")
                rank = getattr(error, "rank", None) or replica.ranks[0].name
                replica.fail(fault := Fault(rank, f"no repair: {summary}", detail=detail))
            killed = any(c.fault and c.fault.killed for c in replica.connections)
            failures, kills = failures + (not killed), kills + killed
            if failures >= _MOST_REPAIRS or kills >= _MOST_KILLS:
                await self._abandon(replica, fault)
        self.router.dispatch()

    async def _abandon(self, replica: Replica, fault: Fault) -> None:
        replica.abandoned = fault
        self.router.failures.append(fault)
        await replica.close(grace_s=0)

    async def _do_without(self, replica: Replica, why: NoRoom) -> None:
        """Only the last replica is waited for here. Any other would hold up the upkeep of those that serve."""
        if self.live == [replica]:
            try:
                return await self.executor.reserve(replica.ranks)
            except NoRoom as error:
                why = error
        await self._abandon(replica, Fault(why.rank or replica.ranks[0].name, str(why)))
        self.awaited[replica] = self.begin(self._bring_back(replica))

    async def _bring_back(self, replica: Replica) -> None:
        while True:
            with suppress(OrchestratorError):
                await self.executor.reserve(replica.ranks)
                break
            await asyncio.sleep(1)
        async with self.lock:
            del self.awaited[replica]
            self.router.open_lane(replica)
            await self._repair(replica)

    async def bring_up(self, replica: Replica, first_try: bool = True) -> None:
        """Make a replica like the others: its group, weights, programs and graphs. Only then does it serve."""
        lane = self.router.lanes[replica.index]
        held = await replica.form()
        connections = replica.connections
        fresh = [connection for connection in connections if connection.loaded is None]
        if lane.has_state or (fresh and any(c.loaded and c.loaded.together for c in connections)):
            fresh = connections
        if fresh:
            await self._stock(replica, fresh)
            held, lane.has_state = frozenset(), False
        for program in list(self.programs.values()):
            if program.held and program.key not in held:
                await self._capture_again(replica, program, first_try)
        await replica.ask(m.Seed(zlib.crc32(f"{self._seed} {replica.index} {replica.groups_formed}".encode())))
        replica.serving = replica.fault is None

    async def _stock(self, replica: Replica, fresh: list[Connection]) -> None:
        for connection in fresh:
            connection.loaded = None
        loaded = await replica.ask(m.Load(self._source), fresh, abort=True)
        if self._checksum is not None and any(one.checksum != self._checksum for one in loaded):
            raise RankError("The model function built other weights than it did at the start.", fresh[0].name)
        if self.asleep:
            await replica.ask(m.Wake())
        for parcel, _ in self._updates:
            await replica.ask(m.UpdateWeights(parcel.address), fresh)
        for program in list(self.programs.values()):
            await replica.ask(m.Define(program.key, program.spec))
        if self.asleep:
            await replica.ask(m.Sleep())
        for connection, one in zip(fresh, loaded, strict=True):
            connection.loaded = one

    async def _capture_again(self, replica: Replica, program: Captured, first_try: bool) -> None:
        """The committed plans exactly. If this replica cannot hold them, all replicas step down."""
        standings = {shape: replace(standing, retried=True) for shape, (standing, _) in program.committed.items()}
        deal = Transaction(program.key, [c.name for c in replica.connections], standings, _EXACTLY, self._attempts)
        while isinstance(deal.state, Phase):
            await hold_round(deal, [replica])
        if deal.state is End.COMMITTED:
            return
        assert deal.failure
        shape, fault = deal.failure
        if shape is None or first_try:
            raise deal.error()
        # With nothing to step down to, the next call tries the whole capture again, and fails alone if it must.
        lower = step_down(standings[shape], [Objection(fault)], program.policy)
        program.held, program.start_from = False, standings | {shape: lower} if lower else None
        self.router.wanted.add(program)
        self._stir()
