"""Runs a fleet on a thread of its own, and is the way to it from the user's threads."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from orchestrator_workers.protocol import messages as m
from orchestrator_workers.protocol.errors import OrchestratorError, UsageError

from .captured import Captured
from .fleet import Fleet
from .futures import reject, settle, started
from .ladder import Policy
from .router import CLOSED, Job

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
