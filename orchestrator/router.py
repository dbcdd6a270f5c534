"""Sends each request to the least loaded replica, and elsewhere if that one breaks. Each is answered exactly once."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from orchestrator_workers.protocol import messages as m
from orchestrator_workers.protocol.errors import Fault, OrchestratorError, RankError
from orchestrator_workers.protocol.votes import Shape

from .captured import Captured
from .connection import Connection
from .replica import Replica, first_fault

CLOSED = "The orchestrator is closed."
MOST_TRIES = 3
"""The last one runs alone, so a request is not failed for having shared a batch with the real cause."""
_CALLS_IN_FLIGHT = 2


@dataclass(eq=False, kw_only=True)
class Job:
    program: Captured
    fail: Callable[[Exception], None]
    replica: int | None = None
    """The only one that may run it."""
    arrival: int = 0
    strikes: int = 0
    dropped: bool = False


@dataclass(eq=False, kw_only=True)
class CallJob(Job):
    call: Callable[[], m.Call]
    succeed: Callable[[m.Called], None]
    state_epoch: int | None = None
    """For a call with state: how many times the replica had lost its state when the step was made."""


@dataclass(eq=False, kw_only=True)
class GenerationJob(Job):
    prompt: m.Prompt
    """What is left to do: the tokens that have arrived are part of it."""
    advance: Callable[[m.Progress], bool]
    """Returns whether more is wanted."""


@dataclass
class _Lane:
    replica: Replica
    pinned: deque[Job] = field(default_factory=deque)
    running: dict[int, Job] = field(default_factory=dict)
    calls: int = 0
    last_ticket: int = 0
    alone: Job | None = None
    has_state: bool = False
    state_losses: list[Fault] = field(default_factory=list)
    accepted_losses: int = 0
    closed_at: int | None = None
    """It is being removed, and takes no request from this arrival on."""


class Router:
    def __init__(
        self, replicas: Sequence[Replica], programs: Mapping[int, Captured], wake_fleet: Callable[[], None]
    ) -> None:
        """`wake_fleet` is called when a repair or a capture is needed, and while the gate is closed."""
        self.lanes: list[_Lane] = []
        self.gate: int | None = None
        """Requests from this arrival on must wait."""
        self.paused = False
        self.refusal: str | None = None
        self.wanted: set[Captured] = set()
        self.steps: Counter[tuple[Shape, bool]] = Counter()
        """Steps of the decode loops, by bucket and by whether they were replayed."""
        self.failures: deque[Fault] = deque(maxlen=100)
        self._programs = programs
        self._shared: deque[Job] = deque()
        self._wake_fleet, self._arrivals, self._tickets = wake_fleet, itertools.count(), itertools.count(1)
        for replica in replicas:
            self.open_lane(replica)

    def open_lane(self, replica: Replica) -> None:
        """For a new replica, or one that comes back."""
        if replica.index == len(self.lanes):
            self.lanes.append(_Lane(replica))
        self.lanes[replica.index].closed_at, replica.abandoned, replica.removed = None, None, False
        replica.on_break, replica.on_tokens = self._broke, self._tokens

    def close_lane(self, replica: Replica) -> None:
        """It still finishes what it is running, and what already waits for it alone."""
        self.lanes[replica.index].closed_at = next(self._arrivals)

    def retire(self, replica: Replica, why: Fault) -> None:
        self.close_lane(replica)
        replica.abandoned, replica.removed, replica.serving = why, True, False
        if (lane := self.lanes[replica.index]).has_state:
            lane.state_losses.append(why)
        self.dispatch()

    def submit(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            job.arrival = next(self._arrivals)
            self._queue(job).append(job)
        self.dispatch()

    def next_in_turn(self) -> int:
        """The idle replica that `dispatch` would choose. Each has its own seed, so the two must agree."""
        open_lanes = [lane for lane in self.lanes if lane.closed_at is None and lane.replica.serving]
        return min(open_lanes or self.lanes, key=attrgetter("last_ticket")).replica.index

    def note_turn(self, index: int) -> None:
        self.lanes[index].last_ticket = next(self._tickets)

    def is_free(self, index: int, state_epoch: int | None) -> bool:
        """Whether a call may go to this replica's mailbox now. Any thread may ask."""
        lane = self.lanes[index]
        if self.gate is not None or self.paused or self.refusal or lane.closed_at is not None or lane.running:
            return False
        if state_epoch is not None and not (lane.has_state and self._has_state_of(lane, state_epoch)):
            return False
        return lane.replica.idle

    def adopt(self, job: CallJob, index: int, mailbox: object) -> None:
        """Take over a call that is in a mailbox already. If that group has broken since, it is sent again."""
        lane = self.lanes[index]
        if lane.replica.mailbox is not mailbox or not lane.replica.serving or self.refusal == CLOSED:
            self.submit([job])
            return
        ticket = next(self._tickets)
        lane.running = {ticket: job, **lane.running}
        self._call(lane, ticket, job, m.Collect())

    @staticmethod
    def _has_state_of(lane: _Lane, state_epoch: int) -> bool:
        return max(state_epoch, lane.accepted_losses) >= len(lane.state_losses)

    def accept_losses(self) -> None:
        for lane in self.lanes:
            lane.accepted_losses = len(lane.state_losses)

    def close_gate(self) -> None:
        self.gate = next(self._arrivals)

    def drained(self) -> bool:
        """Whether every request from before the gate has been answered."""
        return not any(lane.running for lane in self.lanes) and not any(map(self._next, self._queues()))

    def fail_waiting(self, error: Exception, program: Captured | None = None) -> None:
        for queue in self._queues():
            jobs = list(queue)
            queue.clear()
            for job in jobs:
                job.fail(error) if program in (None, job.program) else queue.append(job)

    def close(self) -> None:
        self.refusal, self.gate = CLOSED, None
        for lane in self.lanes:
            self._shared += lane.running.values()
            lane.running.clear()
        self.fail_waiting(OrchestratorError(self.refusal))

    def _queue(self, job: Job) -> deque[Job]:
        return self._shared if job.replica is None else self.lanes[job.replica].pinned

    def _queues(self) -> list[deque[Job]]:
        return [*(lane.pinned for lane in self.lanes), self._shared]

    def _next(self, queue: deque[Job]) -> Job | None:
        return queue[0] if queue and (self.gate is None or queue[0].arrival < self.gate) else None

    def dispatch(self) -> None:
        prompts: dict[int, list[m.Prompt]] = {}
        for queue in self._queues():
            while job := self._next(queue):
                if not job.dropped and (error := self._objection(job)):
                    job.dropped = True
                    job.fail(error)
                if job.dropped:
                    queue.popleft()
                    continue
                if job.program.wants_capture():
                    self.wanted.add(job.program)
                lane = None if self.paused or job.program.wants_capture() else self._choose(job)
                if lane is None:
                    break
                lane.last_ticket = ticket = next(self._tickets)
                lane.running[ticket] = queue.popleft()
                lane.alone = job if job.strikes == MOST_TRIES - 1 else None
                if isinstance(job, GenerationJob):
                    prompts.setdefault(lane.replica.index, []).append(replace(job.prompt, request=ticket))
                elif isinstance(job, CallJob):
                    self._call(lane, ticket, job, job.call())
        for index, batch in prompts.items():
            self.lanes[index].replica.send(m.Generate(tuple(batch)))
        for lane in self.lanes:
            lane.replica.generating = len(lane.running) > lane.calls
        if self.wanted or self.gate is not None:
            self._wake_fleet()

    def _objection(self, job: Job) -> Exception | None:
        lanes = self.lanes if job.replica is None else [self.lanes[job.replica]]
        if self.refusal:
            return OrchestratorError(self.refusal)
        if job.replica is not None and (closed_at := lanes[0].closed_at) is not None and job.arrival > closed_at:
            advice = "Pick another with step.on(), or call add_replica()."
            return RankError(f"Replica {job.replica} was removed. {advice}", lanes[0].replica.ranks[0].name)
        if all(lane.replica.abandoned for lane in lanes):
            fault = min((lane.replica for lane in lanes), key=lambda replica: replica.removed).abandoned
            assert fault
            return RankError(f"No replica is left to serve this. {fault.text()}", fault.rank)
        if (
            isinstance(job, CallJob)
            and job.state_epoch is not None
            and not self._has_state_of(lanes[0], job.state_epoch)
        ):
            fault = lanes[0].state_losses[-1]
            advice = "Call step.restart() to go on from the model's initial state."
            return RankError(f"The step's state was lost. {advice} {fault.text()}", fault.rank)
        return None

    def _choose(self, job: Job) -> _Lane | None:
        spec = job.program.spec
        room = spec.max_batch + spec.max_batch // 4 if isinstance(spec, m.DecoderSpec) else _CALLS_IN_FLIGHT
        room = 1 if job.strikes == MOST_TRIES - 1 else room
        lanes = (
            (lane for lane in self.lanes if lane.closed_at is None)
            if job.replica is None
            else [self.lanes[job.replica]]
        )
        free = [lane for lane in lanes if lane.replica.serving and len(lane.running) < (1 if lane.alone else room)]
        return min(free, key=lambda lane: (len(lane.running), lane.last_ticket), default=None)

    def _call(self, lane: _Lane, ticket: int, job: CallJob, command: m.Call | m.Collect) -> None:
        replica, answers = lane.replica, dict[int, m.Answer]()
        lane.calls += 1
        lane.has_state |= job.state_epoch is not None

        def answered(connection: Connection, answer: m.Answer) -> None:
            if lane.running.get(ticket) is not job:
                return
            answers[connection.rank.tp_rank] = answer
            if answer.fault and not answer.fault.secondhand and not job.dropped:
                job.dropped = True  # The caller hears at once; the slot is free once the peers have answered too.
                job.fail(answer.fault.error())
            fault, complete = first_fault(answers.values()), len(answers) == len(replica.ranks)
            if fault and (complete or not fault.secondhand):
                out_of_step = complete and any(not a.fault or a.fault.secondhand for a in answers.values())
                if (
                    any(a.broken or a.fatal for a in answers.values())
                    or fault.secondhand
                    or (out_of_step and job.state_epoch is not None)
                ):
                    replica.fail(fault)
                    return
            if complete:
                del lane.running[ticket]
                lane.calls -= 1
                if not fault:
                    if answers[0].value.changed_module:
                        self._module_changed(lane, job.program)
                    job.succeed(answers[0].value)
                self.dispatch()

        replica.send(command, answered)

    def _module_changed(self, lane: _Lane, by: Captured) -> None:
        """An eager call changed attributes. They are state from now on, and no graph that baked them in is valid."""
        lane.has_state = by.stateful = True
        by.writes = None
        for program in self._programs.values():
            if isinstance(program.spec, m.ModuleSpec):
                program.went_stale()

    def _tokens(self, replica: Replica, report: m.Tokens) -> None:
        lane, cancelled = self.lanes[replica.index], []
        self.steps.update(report.steps)
        for ticket, progress in report.progress.items():
            if isinstance(job := lane.running.get(ticket), GenerationJob):
                left = job.prompt.max_new_tokens - len(progress.tokens)
                job.prompt = replace(job.prompt, tokens=(*job.prompt.tokens, *progress.tokens), max_new_tokens=left)
                job.strikes, lane.alone = 0, None if lane.alone is job else lane.alone
                if job.dropped or not job.advance(progress) or progress.finish_reason:
                    del lane.running[ticket]
                    cancelled += [] if progress.finish_reason else [ticket]
        if cancelled:
            replica.send(m.Generate((), tuple(cancelled)))
        self.dispatch()

    def _broke(self, replica: Replica, fault: Fault) -> None:
        lane = self.lanes[replica.index]
        self.failures.append(fault)
        if lane.has_state:
            lane.state_losses.append(fault)
        jobs, lane.running, lane.calls, lane.alone = list(lane.running.values()), {}, 0, None
        for job in reversed(jobs):
            # Calls run one after another, so only the first had started. Generations all share each step.
            job.strikes += job is jobs[0] or isinstance(job, GenerationJob)
            if job.strikes < MOST_TRIES:
                self._queue(job).appendleft(job)
            elif not job.dropped:
                job.fail(RankError(f"The request was given up after {MOST_TRIES} failures. {fault.text()}", fault.rank))
        self._wake_fleet()
        self.dispatch()
