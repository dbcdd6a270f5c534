"""A step's calls to the ranks: through the mailbox of an idle replica, and otherwise through the fleet."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from orchestrator_workers.outcome import Outcome
from orchestrator_workers.protocol import messages as m
from orchestrator_workers.protocol import tree, wire
from orchestrator_workers.protocol.errors import UsageError
from orchestrator_workers.protocol.votes import Shape

from .captured import Captured
from .fleet_thread import FleetThread
from .futures import reject, settle, started
from .ladder import Policy
from .mailbox import Mailbox
from .router import CallJob

T = TypeVar("T")


class RemoteHost:
    """One step's way to the ranks."""

    def __init__(self, thread: FleetThread, owner: object) -> None:
        """It keeps its `owner` alive, since the ranks end with that."""
        self._thread, self._fleet, self._owner = thread, thread.fleet, owner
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
            replicas = self._fleet.replicas
            index = self._fleet.router.next_in_turn() if replica is None and len(replicas) > 1 else replica or 0
            mailbox = replicas[index].mailbox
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
            written = replica.idle and mailbox.write(call.program.key, call.bucket, call.given)
            if written and router.is_free(index, call.epoch) and call.program.held and replica.mailbox is mailbox:
                rung = True  # An interrupt can come between the ringing and the next assignment.
                rung = mailbox.ring()
            if not rung:
                return None
            router.note_turn(index)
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
