"""`capture`: the same engine and transaction, in the caller's own process."""

import itertools
import os
import threading
import weakref
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from orchestrator_workers.capture.attributes import Attributes
from orchestrator_workers.capture.engine import Engine
from orchestrator_workers.capture.module import positional_names
from orchestrator_workers.dumping import about
from orchestrator_workers.dumping.journal import Journal
from orchestrator_workers.outcome import Outcome
from orchestrator_workers.parallel.group import Group
from orchestrator_workers.protocol import tree
from orchestrator_workers.protocol.errors import UsageError
from orchestrator_workers.protocol.grid import Rank
from orchestrator_workers.protocol.messages import ModuleSpec, Place
from orchestrator_workers.protocol.votes import Phase, Shape
from orchestrator_workers.steps import Steps

from . import arguments
from .captured import Captured
from .dumps.writer import Dump
from .futures import settle, started
from .ladder import Policy
from .step import Step
from .transaction import End, Transaction


def capture(
    module_or_function: Any,
    example: Any,
    *,
    method: str = "forward",
    frozen: bool = False,
    debug_dump_path: Any = None,
    **options: Any,
) -> Step:
    """Capture a module's method, or a function, on the device that its tensors are on.

    It takes the options of `Orchestrator.capture`. The module stays yours: graphs read its weights where they are,
    and are captured again when its attributes change. With `frozen=True` you promise to leave the weights alone, which
    allows faster, packed copies of them.
    """
    names = positional_names(module_or_function, method)
    tensors = [*Attributes(module_or_function).tensors, *tree.flatten(arguments.unpack(example))[1]]
    devices = [tensor.device for tensor in tensors if not tensor.is_cpu]
    if devices and devices[0].type != "cuda":
        raise UsageError(f"Graphs can be captured on CUDA and on the CPU, but not on {devices[0]}.")
    dump = Dump.open(debug_dump_path, {**options, "method": method, "frozen": frozen}, background=False)
    host = _LocalHost(module_or_function, devices[0] if devices else torch.device("cpu"), dump)
    fuse = options.get("fuse", True) and (frozen or bool(devices))  # Only the CPU's kernels need copies of the weights.
    return _LocalStep(host, names, example, method=method, **{**options, "fuse": fuse})


class _LocalStep(Step):
    _host: "_LocalHost"

    def _refresh(self, program: Captured) -> None:
        self._host.refresh(program)


class _LocalHost:
    replicas = 1

    def __init__(self, model: Any, device: torch.device, dump: Dump | None) -> None:
        journal = None
        if dump:
            dump.started(Rank(), os.getpid())
            journal = Journal(partial(dump.write, Rank().name))
            journal.describe(**about.process(device), **about.model(model))
        self._engine = Engine(Group(Rank(), Place(str(device), torch.get_num_threads())), journal)
        self._steps, self._device = Steps(self._engine, model), device
        self._programs: list[Captured] = []
        self._keys, self._attempts, self._lock = itertools.count(), itertools.count(1), threading.RLock()
        self._stream: torch.Stream | None = None
        self._gpu = device.index if device.type == "cuda" else None
        weakref.finalize(self, self._engine.release).atexit = False

    def wait(self, future: Future[Any]) -> Any:
        return future.result()

    def restart(self) -> None:
        """State in this process is never lost."""

    def capture(self, spec: ModuleSpec, example: Any, policy: Policy) -> Captured:
        with self._lock, torch.inference_mode(False):
            self._notice_changes()
            program = Captured(next(self._keys), spec, policy)
            if self._engine.journal:
                self._engine.journal.defined(program.key, spec, example)
            program.defined = self._steps.define(program.key, spec, example)
            try:
                self._transact(program)
            except BaseException:
                self._engine.drop(program.key, forget=True)
                raise
            self._programs.append(program)
            return program

    def _transact(self, program: Captured) -> None:
        self._follow_stream()
        deal = Transaction(program.key, [Rank().name], program.first_standings(), program.policy, self._attempts)
        torch.clear_autocast_cache()  # Casts of the weights that the caller's autocast has cached would be baked in.
        try:
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1), self._steps.capturing():
                while isinstance(deal.state, Phase):
                    vote = self._engine.obey(deal.order)
                    if vote.unhealthy:
                        deal.cancel(vote.unhealthy)
                    deal.vote(vote)
        except BaseException:
            self._engine.roll_back()
            raise
        if deal.state is End.FAILED:
            raise deal.error()
        program.commit(deal)

    def _notice_changes(self) -> None:
        if self._steps.drop_if_stale():
            for program in self._programs:
                program.went_stale()

    def _follow_stream(self) -> None:
        """Calls share buffers, so a call on another stream must wait for the last one."""
        if self._gpu is not None:
            last, self._stream = self._stream, torch.accelerator.current_stream(self._gpu)
            if last is not None and last.stream_id != self._stream.stream_id:
                self._stream.wait_stream(last)

    def refresh(self, program: Captured) -> None:
        with self._lock:
            if program.has_graphs and (program.held or program.wants_capture()):
                self._notice_changes()
            if program.wants_capture():
                self._transact(program)

    def call(self, program: Captured, bucket: Shape | None, given: Any, replica: int | None) -> Outcome:
        with self._lock, torch.set_grad_enabled(False):
            self._follow_stream()
            return self._steps.run(program.key, bucket, given, shared=True)

    def submit(self, program: Captured, bucket: Shape | None, given: Any, replica: int | None) -> Future[Outcome]:
        future = started()
        settle(future, lambda: self.call(program, bucket, given, replica))
        return future
