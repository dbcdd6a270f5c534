"""A rank's main loop: takes commands in order, and keeps the decode loop going between them."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from . import fingerprint
from .capture import cuda
from .capture.engine import Engine
from .dumping import about
from .dumping.commands import CommandJournal
from .inbox import Inbox
from .models.loading import seed_everything
from .monitor import Monitor
from .parallel import collectives
from .parallel.group import Group
from .protocol import messages as m
from .protocol.channel import Channel
from .protocol.errors import Fault, PeerFailed
from .protocol.records import StartDump
from .protocol.votes import Order, Shape, Vote
from .resident import Resident


class Worker:
    def __init__(self, channel: Channel, monitor: Monitor) -> None:
        self._channel, self._monitor = channel, monitor
        self._group: Group | None = None
        self._resident: Any = None
        self._inbox: Inbox | None = None
        self._journal: CommandJournal | None = None
        self._seed = self._number = self._joined_at = 0
        self._aborted_up_to = -1
        self._joining = threading.Lock()
        monitor.on_abort = self._abort
        torch.set_grad_enabled(False)

    def serve(self) -> None:
        while True:
            if self._generating() and not self._turn(self._peers_have_a_command):
                self._turn(self._decode)
                continue
            mailed = self._channel.wait(self._inbox.bell if self._inbox else None) and self._inbox
            number, command = (self._number, mailed.take()) if mailed else self._channel.receive()
            if not isinstance(command, (m.Generate, m.Measure)):
                while self._generating():  # Nothing else may see, or change, a generation half done.
                    self._turn(self._decode)
            self._number = number
            if mailed:
                mailed.finish(self._answer(command))
            elif isinstance(command, m.Shutdown):
                with suppress(Exception):
                    self._leave(release_everything=True)
                return
            elif isinstance(command, m.Collect) and self._inbox:
                self._channel.send(self._inbox.collect(number))
            elif isinstance(command, m.Generate):
                if not self._halted:
                    self._resident.loop.take(command)
            else:
                self._channel.send(self._answer(command))
            self._monitor.advance()

    @property
    def _halted(self) -> bool:
        return self._joined_at <= self._aborted_up_to

    def _abort(self, number: int) -> None:
        """Called from the monitor's thread, and so possibly late: a group formed after `number` is left alone."""
        with self._joining:
            self._aborted_up_to = max(number, self._aborted_up_to)
            if self._group and self._halted:
                self._group.abort()

    def _generating(self) -> bool:
        loop = self._resident and self._resident.loop
        if loop and self._halted and loop.busy:
            loop.clear()
        return bool(loop and loop.busy)

    def _peers_have_a_command(self) -> bool:
        """Ranks take each command at the same step, which keeps their schedulers alike."""
        return bool(collectives.group().least(self._channel.ready()))

    def _decode(self) -> None:
        report = self._resident.loop.advance()
        group = collectives.group()
        if group.in_graphs and not group.one_host:
            # A peer that aborted may have sent rubbish, and across hosts only its absence here shows it.
            group.least(0)
        if report and group.rank.tp_rank == 0:
            self._channel.send(report)
        self._monitor.advance()

    def _turn(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:
            self._abort(self._number)
            if self._journal:
                self._journal.failed(error, self._fault(error), serving=True)
            self._channel.send(m.Broke(self._fault(error), self._engine.is_broken()))
            return None

    def _fault(self, error: Exception) -> Fault:
        return Fault.of(self._group.rank.name if self._group else "a new rank", error)

    def _answer(self, command: Any) -> m.Answer:
        try:
            if self._journal and not self._is_replay(command):
                with self._journal.command(command):
                    return m.Answer(self._number, self._carry_out(command))
            return m.Answer(self._number, self._carry_out(command))
        except Exception as error:
            if self._journal:
                self._journal.command_failed(command, error, self._fault(error))
            if self._group is None:
                return m.Answer(self._number, fault=self._fault(error))
            fatal = self._engine.is_broken()
            # On a broken device, either step could end the process before it says why. The controller aborts then.
            if isinstance(command, m.Call) and self._group.size > 1 and not fatal:
                if not self._group.parted_in_step(error):
                    self._abort(self._number)  # The peers may be inside a collective.
                seed_everything(self._seed + self._number)  # The ranks stopped at different draws.
            return m.Answer(self._number, fault=self._fault(error), fatal=fatal, broken=self._halted)

    def _is_replay(self, command: Any) -> bool:
        if not isinstance(command, m.Call) or command.bucket is None:
            return False
        bucket = self._engine.buckets.get(command.program, {}).get(command.bucket)
        return bucket is not None and bucket.graph is not None

    def _carry_out(self, command: Any) -> Any:
        match command:
            case m.Call() if self._halted:
                raise PeerFailed("the replica is being repaired")
            case m.Call():
                return self._resident.call(command, self._inbox if command.payload is None else None)
            case Order():
                return self._vote(command)
            case StartDump():
                self._journal = CommandJournal(self._channel.send)
                self._monitor.on_stack = self._journal.tracer.sample
            case fingerprint.Identify(source):
                own = fingerprint.take(source)
                if self._journal:
                    self._journal.describe(fingerprint=own)
                return own
            case m.Assign():
                self._assign(command)
            case m.Listen(one_host):
                return collectives.group().listen(one_host)
            case m.Join():
                self._join(command)
            case m.OpenMailbox():
                self._inbox = Inbox(command, collectives.group().rank.tp_rank)
            case m.Leave():
                return self._leave()
            case m.Seed(seed):
                self._seed = seed
                seed_everything(seed)
            case m.Load(source):
                self._engine.release()
                self._resident = None  # Its memory is free before the new one takes any.
                self._resident = Resident(self._engine, source)
                if self._journal:
                    self._journal.describe(**about.model(self._resident.model))
                return self._resident.loaded
            case _:
                if self._inbox and isinstance(command, m.Drop):
                    self._inbox.forget()
                return self._resident.carry_out(command)
        return None

    def _vote(self, order: Order) -> Vote:
        def working(shape: Shape) -> None:
            self._monitor.advance()
            self._channel.send(m.Working(shape))

        vote = self._engine.obey(order, working)
        try:
            collectives.group().ensure_intact()
        except PeerFailed as error:
            return replace(vote, broken=self._fault(error))
        return vote

    def _assign(self, command: m.Assign) -> None:
        place = command.place
        torch.set_num_threads(place.threads)
        if place.device != "cpu":
            os.environ["NCCL_SOCKET_IFNAME"] = f"={place.interface}"  # Without "=", eth1 would match eth10.
            if place.interface == "lo":
                os.environ["NCCL_IB_DISABLE"] = "1"
            if place.sharing > 1:  # NCCL refuses two ranks on one card unless they seem to be on different hosts.
                os.environ.update(NCCL_HOSTID=command.rank.name, NCCL_NET="Socket")
            torch.cuda.set_device(place.device)
            cuda.forbid_syncs = True
        group = Group(command.rank, place)
        collectives.install(group)
        self._engine, self._group = Engine(group, self._journal), group
        if self._journal:
            self._journal.describe(**about.process(self._engine.device))

    def _join(self, command: m.Join) -> None:
        group = collectives.group()
        if command.meeting:
            group.join(command.meeting, command.timeout_s)
        with self._joining:
            self._joined_at = self._number
        self._abort(self._aborted_up_to)
        group.connect()

    def _leave(self, release_everything: bool = False) -> frozenset[int]:
        """Graphs go before communicators: NCCL waits for every graph that holds one of its kernels."""
        group, engine = collectives.group(), self._engine
        group.abort()
        inbox, self._inbox = self._inbox, None
        if inbox:
            inbox.close()
        if fault := engine.roll_back(check_health=False):
            raise RuntimeError(fault.text())
        if group.in_graphs or release_everything:
            if engine.device.type == "cuda":
                torch.cuda.synchronize()
            for key in list(engine.buckets):
                engine.drop(key, forget=release_everything)
        with self._joining:
            group.leave()
        return frozenset(engine.buckets)
