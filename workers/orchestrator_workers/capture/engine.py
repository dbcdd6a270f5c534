"""Carries out a transaction's orders on one rank, and owns the graphs that they commit."""

import gc
import math
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch

from ..dumping.journal import Journal
from ..parallel.group import CollectivesDiffer, Group
from ..protocol.errors import Fault
from ..protocol.votes import Collective, Objection, Order, Phase, Shape, Vote
from . import cuda
from .bucket import Bucket
from .checkpoint import Checkpoint
from .graph import new_pool, no_garbage_collection
from .program import Program
from .recorder import locate, one_at_a_time
from .runner import Runner
from .trial import Hazardous, Trial
from .verification import Judge

_STEPS = {
    Phase.REHEARSE: Trial.rehearse,
    Phase.WARM_UP: Trial.warm_up,
    Phase.CAPTURE: Trial.capture,
    Phase.VERIFY: Trial.verify,
}


def _size(shape: Shape) -> int:
    return math.prod(size for _, size in shape)


@contextmanager
def _young_garbage_only() -> Iterator[None]:
    """A recording makes many small objects, and each full collection that they set off walks all of torch's."""
    if gc.get_freeze_count() > 1000:  # The user's own freeze must outlast ours. Python 3.12 starts with a few hundred.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class Engine:
    def __init__(self, group: Group, journal: Journal | None = None) -> None:
        self.group, self.device, self.journal = group, torch.device(group.place.device), journal
        self.programs: dict[int, Program] = {}
        self.buckets: dict[int, dict[Shape, Bucket]] = {}
        """What has been committed, by program. Nothing of an attempt is here before its commit."""
        self.capture_s = 0.0
        self._pool = new_pool(self.device)
        self._trials: dict[Shape, Trial] = {}
        self._checkpoint: Checkpoint | None = None

    def obey(self, order: Order, working: Callable[[Shape], None] = lambda shape: None) -> Vote:
        if self.journal is None:
            return self._obey(order, working)
        with self.journal.phase(order):
            vote = self._obey(order, working)
            self.journal.voted(order, vote, self.device)
        return vote

    def _obey(self, order: Order, working: Callable[[Shape], None]) -> Vote:
        vote = Vote(self.group.rank.name, order.attempt, order.phase)
        with self.timed(), one_at_a_time, torch.inference_mode(False), torch.no_grad():
            if order.phase is Phase.ROLL_BACK:
                vote = replace(vote, unhealthy=self.roll_back())
            elif order.phase is Phase.COMMIT:
                self.drop(order.program)
                self.buckets[order.program] = {shape: trial.bucket for shape, trial in self._trials.items()}
                self._trials, self._checkpoint = {}, None
            else:
                with no_garbage_collection() if order.phase is Phase.CAPTURE else _young_garbage_only():
                    vote = self._work(order, vote, working)
        return vote

    @contextmanager
    def timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.capture_s += time.perf_counter() - start

    def _work(self, order: Order, vote: Vote, working: Callable[[Shape], None]) -> Vote:
        objections, collectives, program, journal = {}, {}, self.programs[order.program], self.journal
        # Largest first: the smaller graphs then fit in the memory that it has freed.
        for shape in sorted(order.plans, key=_size, reverse=True):
            working(shape)
            calls: list[Collective] = []
            try:
                noted = journal.bucket(order, shape, program.modules, calls) if journal else nullcontext()
                with noted, self.group.checked(calls):
                    self._step(order, shape)
            except Exception as error:
                objections[shape] = self._objection(program, error)
                if journal:
                    journal.objected(error, objections[shape], shape)
                if self._checkpoint and not self.is_broken():
                    self._checkpoint.restore()
            if order.phase is Phase.REHEARSE:
                collectives[shape] = tuple(calls)
        findings = {shape: trial.findings for shape, trial in self._trials.items()}
        return replace(vote, objections=objections, collectives=collectives, findings=findings)

    def _step(self, order: Order, shape: Shape) -> None:
        program = self.programs[order.program]
        if self._checkpoint is None:
            written = program.written | {tensor.untyped_storage() for tensor in program.state}
            self._checkpoint, self._judge = Checkpoint(program.root, self.device, written), Judge(self.group)
        if order.phase is Phase.REHEARSE:
            runner = Runner(program, shape, order.plans[shape], self.group, self._checkpoint, self._judge)
            self._trials[shape] = Trial(runner, self._pool)
        if order.phase is Phase.WARM_UP and not self.group.everyone(program.admitted):
            program.admit(min(order.plans, key=_size), self._checkpoint.restore)
            program.admitted = True
        trial = self._trials[shape]
        _STEPS[order.phase](trial)
        if order.phase is Phase.WARM_UP and trial.runner.plan.optimised:
            program.warm_up(shape, trial.runner.call)
        self.group.synchronize()
        self._checkpoint.restore()

    def _objection(self, program: Program, error: Exception) -> Objection:
        fault = Fault.of(self.group.rank.name, error)
        if isinstance(error, Hazardous):
            return Objection(replace(fault, where=error.where, detail=""), error.breaks, True, marked=error.marked)
        if isinstance(error, CollectivesDiffer):
            return Objection(fault, mismatch=True)
        program.failed_while_recorded |= not fault.secondhand
        names = {id(module): name for name, module in program.modules.items() if name}
        site = locate(reversed(list(traceback.walk_tb(error.__traceback__))), names)
        # What fails in one layer of a model fails in the others too, but torch's own layers are used for everything.
        kinds = {type(program.modules[name]) for name in site.modules[:1]}
        kinds = {kind for kind in kinds if not kind.__module__.startswith("torch.")}
        alike = (name for name in names.values() if type(program.modules[name]) in kinds)
        return Objection(fault, frozenset({*site.modules[:1], *alike}))

    def is_broken(self) -> bool:
        """A device-side assertion or an illegal address fails every later CUDA call."""
        try:
            if self.device.type == "cuda":
                torch.zeros(1, device=self.device)
        except RuntimeError as error:
            return not isinstance(error, torch.OutOfMemoryError)
        return False

    def roll_back(self, check_health: bool = True) -> Fault | None:
        """Leave nothing of the attempt behind. Returns why this rank cannot be trusted any more, if it cannot."""
        trials, checkpoint = self._trials, self._checkpoint
        self._trials, self._checkpoint = {}, None
        try:
            with ExitStack() as steps:  # Each runs even if one before it raised; they run in reverse.
                if self.device.type == "cuda" and check_health:
                    steps.callback(torch.cuda.empty_cache)
                    steps.callback(cuda.prove_healthy, self.device)
                if checkpoint:
                    steps.callback(checkpoint.restore)
                for trial in trials.values():
                    steps.callback(trial.bucket.release)
        except Exception as error:
            fault = Fault.of(self.group.rank.name, error)
            if self.journal:
                self.journal.failed(error, fault)
            return fault
        return None

    def drop(self, program: int, forget: bool = False) -> None:
        buckets = self.buckets.pop(program, {})
        if forget:
            self.programs.pop(program, None)
        with ExitStack() as steps:
            if self.journal and buckets:
                steps.enter_context(self.journal.span("release" if forget else "reset", program=program))
            for bucket in buckets.values():
                steps.callback(bucket.release)
        if buckets and not self.buckets and not self._trials:
            self._pool = new_pool(self.device)

    def release(self) -> None:
        for program in list(self.programs):
            self.drop(program, forget=True)

    def give_back_memory(self) -> None:
        if self.device.type == "cuda" and not self.is_broken():
            gc.collect()
            torch.cuda.empty_cache()
