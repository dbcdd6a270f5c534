"""Runs a fleet on a thread of its own, and is the way to it from the user's threads."""

import asyncio
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from orchestrator_workers.protocol import messages as m
from orchestrator_workers.protocol import tree, wire
from orchestrator_workers.protocol.errors import OrchestratorError, UsageError
from orchestrator_workers.protocol.results import Outcome
from orchestrator_workers.protocol.votes import Shape

from .captured import Captured
from .fleet import Fleet
from .futures import reject, settle, started
from .ladder import Policy
from .mailbox import Mailbox
from .router import CLOSED, CallJob, Job

T = TypeVar("T")


class FleetThread:
    """An interrupt in a user's thread ends only its wait, so it never leaves an operation half done."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self._loop, self._pid = fleet, asyncio.new_event_loop(), os.getpid()
        self._thread = threading.Thread(target=self._loop.run_forever, name="orchestrator", daemon=True)
        self._closing, self._closed = threading.RLock(), False
        self._calls: set[Future[Any]] = set()
        self._thread.start()

    def post(self, work: Callable[..., Any], *arguments: Any) -> None:
        if os.getpid() != self._pid:
            raise UsageError("An Orchestrator belongs to the process that made it, and this one is a fork of that.")
        with self._closing:
            if self._closed:
                raise OrchestratorError(CLOSED)
            self._loop.call_soon_threadsafe(work, *arguments)

    def start(self, operation: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        future = started()

        def finished(task: asyncio.Task[T]) -> None:
            reject(future, OrchestratorError(CLOSED)) if task.cancelled() else settle(future, task.result)

        self.post(lambda: self.fleet.begin(operation()).add_done_callback(finished))
        return future

    def wait(self, future: Future[T]) -> T:
        if threading.current_thread() is self._thread and not future.done():
            raise UsageError("A future's callback runs on the orchestrator's thread, so it cannot wait for the ranks.")
        return future.result()

    def run(self, operation: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return self.wait(self.start(operation))

    def add(self, spec: m.ModuleSpec | m.DecoderSpec, policy: Policy) -> Captured:
        stop = asyncio.Event()
        future = self.start(lambda: self.fleet.add(spec, policy, stop))
        try:
            return self.wait(future)
        except (KeyboardInterrupt, UsageError):
            self.post(stop.set)
            # It may be too late to roll back, and then nobody would own the graphs.
            future.add_done_callback(lambda _: self.forget([] if future.exception() else [future.result()]))
            raise

    def forget(self, programs: list[Captured]) -> None:
        with suppress(OrchestratorError):  # They went with the ranks.
            for program in programs:
                self.start(partial(self.fleet.forget, program))

    def submit(self, *jobs: Job) -> None:
        self.post(self.fleet.router.submit, jobs)

    def track(self, future: Future[Any], work: Callable[..., Any], *arguments: Any) -> None:
        """Post the work that settles a call's future. Until then, no later call may overtake it."""
        self._calls.add(future)
        future.add_done_callback(self._calls.discard)
        self.post(work, *arguments)

    def may_be_bypassed(self) -> bool:
        return not self._calls and os.getpid() == self._pid and threading.get_ident() != self._thread.ident

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        if threading.current_thread() is self._thread:  # The garbage collector can run on any thread.
            threading.Thread(target=self.close).start()
            return
        with self._closing:
            closed, self._closed = self._closed, True
        if not closed:
            done = asyncio.run_coroutine_threadsafe(self.fleet.close(), self._loop)
            done.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
            with suppress(CancelledError):
                done.result()
            self._thread.join()
            self._loop.close()


class RemoteHost:
    """One step's way to the ranks."""

    def __init__(self, thread: FleetThread, owner: object) -> None:
        """It keeps its `owner` alive, since the ranks end with that."""
        self._thread, self._fleet, self._owner = thread, thread.fleet, owner
        self._turns = itertools.count()
        self.programs: list[Captured] = []
        self._epochs = Counter({i: len(lane.state_losses) for i, lane in enumerate(self._fleet.router.lanes)})

    @property
    def replicas(self) -> int:
        return len(self._fleet.replicas)

    def restart(self) -> None:
        self._thread.post(self._fleet.router.accept_losses)

    def wait(self, future: Future[T]) -> T:
        return self._thread.wait(future)

    def capture(self, spec: m.ModuleSpec, example: Any, policy: Policy) -> Captured:
        self.programs.append(self._thread.add(replace(spec, example=pack(example, "The example")), policy))
        return self.programs[-1]

    def call(self, program: Captured, bucket: Shape | None, given: Any, replica: int | None) -> Outcome:
        replica, epoch = self._home(program, replica)
        if bucket is not None and program.held and self._thread.may_be_bypassed():
            lanes = self._fleet.router.lanes
            index = next(self._turns) % len(lanes) if replica is None else replica
            mailbox = lanes[index].replica.mailbox
            if mailbox and mailbox.in_use.acquire(blocking=False):
                outcome = self._mail(mailbox, index, _Call(program, bucket, given, replica, epoch))
                if outcome is not None:
                    return outcome
        return self.wait(self.submit(program, bucket, given, replica))

    def submit(self, program: Captured, bucket: Shape | None, given: Any, replica: int | None) -> Future[Outcome]:
        call = _Call(program, bucket, given, *self._home(program, replica))
        packed = call.packed()
        job, future = call.job(lambda: packed, None)
        self._thread.track(future, self._fleet.router.submit, [job])
        return future

    def _home(self, program: Captured, replica: int | None) -> tuple[int | None, int | None]:
        """The replica that a call must go to, and for a call with state, the state's epoch."""
        if program.depends_on_state(list(self._fleet.programs.values())):
            return replica or 0, self._epochs[replica or 0]
        return replica, None

    def _mail(self, mailbox: Mailbox, index: int, call: "_Call") -> Outcome | None:
        """None if the call has not been made. Whoever reads the reply releases the mailbox."""
        router, replica, rung = self._fleet.router, self._fleet.replicas[index], False
        assert call.bucket is not None
        try:
            # Ranks that are idle are done with the last letter, even if its caller has left with an error.
            if replica.idle and mailbox.write(call.program.key, call.bucket, call.given):
                with replica.sending:
                    if router.is_free(index, call.epoch) and call.program.held and replica.mailbox is mailbox:
                        rung = True
                        mailbox.ring()
            if not rung:
                return None
            if mailbox.wait():
                rung = False
                return call.on_its_device(Outcome(mailbox.result()))
        finally:
            if rung:
                job, future = call.job(call.packed, mailbox)
                future.add_done_callback(lambda _: mailbox.in_use.release())
                self._thread.track(future, router.adopt, job, index, mailbox)
            else:
                mailbox.in_use.release()
        return self.wait(future)


class _Call(NamedTuple):
    program: Captured
    bucket: Shape | None
    given: Any
    replica: int | None
    epoch: int | None

    def packed(self) -> m.Call:
        return m.Call(self.program.key, self.bucket, pack(self.given, "An argument"))

    def on_its_device(self, outcome: Outcome) -> Outcome:
        for tensor in tree.flatten(self.given)[1] if self.bucket is None else self.given:
            if not tensor.is_cpu:
                return outcome._replace(
                    result=tree.map_tensors(partial(Tensor.to, device=tensor.device), outcome.result)
                )
        return outcome

    def job(self, command: Callable[[], m.Call], mailbox: Mailbox | None) -> tuple[CallJob, Future[Outcome]]:
        future = started()

        def unpack(called: m.Called) -> Outcome:
            if mailbox and not called.result:
                return self.on_its_device(Outcome(mailbox.result()))
            if mailbox:
                mailbox.refuse_the_like()
            return self.on_its_device(wire.loads(called.result or b""))

        return CallJob(
            program=self.program,
            call=command,
            replica=self.replica,
            state_epoch=self.epoch,
            succeed=lambda called: settle(future, partial(unpack, called)),
            fail=partial(reject, future),
        ), future


def pack(value: Any, what: str) -> bytes:
    try:
        return wire.dumps(value)
    except Exception as error:
        raise UsageError(f"{what} cannot be sent to the ranks: {error}") from error
