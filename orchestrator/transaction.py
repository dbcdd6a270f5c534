"""The capture transaction: every rank commits the same graphs, or none does. No I/O, no clock and no torch."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from enum import StrEnum

from orchestrator_workers.protocol.errors import CaptureError, Fault, OrchestratorError
from orchestrator_workers.protocol.votes import (
    BREAK_DIFFERS,
    Findings,
    Objection,
    Order,
    Phase,
    Shape,
    Vote,
    compare,
    spell,
)

from .ladder import Policy, Standing, culprit, step_down

_MOST_BLAMELESS_ATTEMPTS = 3


class End(StrEnum):
    COMMITTED = "committed"
    FAILED = "failed"


class Event(StrEnum):
    """What a round comes to, once every rank has voted or been lost."""

    YES = "all say yes"
    NO = "one objects or is lost"
    DONE = "all have answered"
    RETRY = "a plan is left"
    GIVE_UP = "no plan is left"


TABLE: Mapping[tuple[Phase, Event], Phase | End] = {
    (Phase.REHEARSE, Event.YES): Phase.WARM_UP,
    (Phase.WARM_UP, Event.YES): Phase.CAPTURE,
    (Phase.CAPTURE, Event.YES): Phase.VERIFY,
    (Phase.VERIFY, Event.YES): Phase.COMMIT,
    (Phase.REHEARSE, Event.NO): Phase.ROLL_BACK,
    (Phase.WARM_UP, Event.NO): Phase.ROLL_BACK,
    (Phase.CAPTURE, Event.NO): Phase.ROLL_BACK,
    (Phase.VERIFY, Event.NO): Phase.ROLL_BACK,
    # The decision stands once it is taken. A rank lost here is replaced, and must capture the same set to serve.
    (Phase.COMMIT, Event.DONE): End.COMMITTED,
    (Phase.ROLL_BACK, Event.RETRY): Phase.REHEARSE,
    (Phase.ROLL_BACK, Event.GIVE_UP): End.FAILED,
}


def diagram() -> str:
    """The table as a Mermaid state diagram."""
    arrows = [f"    {a.name.lower()} --> {b.name.lower()}: {event}" for (a, event), b in TABLE.items()]
    return "\n".join(["stateDiagram-v2", "    [*] --> rehearse", *arrows])


class Transaction:
    """Whoever drives it sends `order` to the ranks in `waiting`, and reports each vote and each loss.

    Lost ranks must be replaced before the order to rehearse again goes out.
    """

    def __init__(
        self,
        program: int,
        ranks: Collection[str],
        standings: Mapping[Shape, Standing],
        policy: Policy,
        attempts: Iterator[int] | None = None,
    ) -> None:
        self.program, self.standings, self._policy = program, dict(standings), policy
        self.ranks = list(ranks)
        self.findings: dict[Shape, Findings] = {}
        self.failure: tuple[Shape | None, Fault] | None = None
        self.lost: dict[str, Fault] = {}
        """Ranks that died or turned unhealthy in this attempt."""
        self._attempts, self._blameless = attempts or itertools.count(1), 0
        self._enter(Phase.REHEARSE)

    @property
    def order(self) -> Order:
        assert isinstance(self.state, Phase)
        return Order(self.program, self.attempt, self.state, {shape: s.plan for shape, s in self.standings.items()})

    def call_up(self, ranks: Collection[str]) -> None:
        """Before the order to rehearse goes out, say who takes part in this attempt."""
        assert self.state is Phase.REHEARSE and not self._votes
        self.ranks, self.waiting = list(ranks), set(ranks)

    def vote(self, vote: Vote) -> None:
        """A vote of another attempt or phase, or a second one, changes nothing."""
        if (vote.attempt, vote.phase) == (self.attempt, self.state) and vote.rank in self.waiting:
            self._votes[vote.rank] = vote
            self.lose(vote.rank, vote.unhealthy) if vote.unhealthy else self._heard(vote.rank)

    def lose(self, rank: str, fault: Fault, bucket: Shape | None = None) -> None:
        """`bucket` is the one that the rank was working on, which then takes the blame."""
        if rank not in self.lost and isinstance(self.state, Phase):
            self.lost[rank] = fault
            if bucket in self.standings and rank in self.waiting:
                self._votes[rank] = Vote(rank, self.attempt, self.state, {bucket: Objection(fault)})
            self._heard(rank)

    def cancel(self, why: Fault) -> None:
        """Roll back at the end of this round and stop, unless the commit has been decided."""
        if self.state is not Phase.COMMIT and isinstance(self.state, Phase):
            self.failure = self.failure or (None, why)

    def error(self) -> OrchestratorError:
        assert self.failure
        shape, fault = self.failure
        if fault.usage:
            return fault.error()
        where = "" if shape is None else f" of {spell(shape)}"
        eager = shape is not None and self.standings[shape].plan.mode == "eager"
        return CaptureError(
            f"The capture{where} failed{', and so does eager execution' * eager}. {fault.text()}", fault.rank
        )

    def _enter(self, state: Phase | End) -> None:
        self.state = state
        if state is Phase.REHEARSE:
            self.attempt, self.lost = next(self._attempts), {}
        self._votes: dict[str, Vote] = {}
        self.waiting = set(self.ranks) - set(self.lost) if isinstance(state, Phase) else set()

    def _heard(self, rank: str) -> None:
        self.waiting.discard(rank)
        while isinstance(self.state, Phase) and not self.waiting:
            self._enter(TABLE[self.state, self._tally()])

    def _tally(self) -> Event:
        if self.state is Phase.COMMIT:
            return Event.DONE
        if self.state is Phase.ROLL_BACK:
            return Event.GIVE_UP if self.failure else Event.RETRY
        votes = [self._votes[rank] for rank in self.ranks if rank in self._votes]
        objections = self._objections(votes)
        for shape, raised in objections.items():
            lower = step_down(self.standings[shape], raised, self._policy)
            self.standings[shape] = lower or self.standings[shape]
            self.failure = self.failure or (None if lower else (shape, culprit(raised)))
        bystanders = [*self.lost.values(), *(o.fault for vote in votes for o in vote.objections.values())]
        if bystanders and not objections:
            self._blameless += 1
            if self._policy.strict or self._blameless >= _MOST_BLAMELESS_ATTEMPTS:
                self.failure = self.failure or (None, bystanders[0])
        if objections or bystanders or self.failure:
            return Event.NO
        if self.state is Phase.VERIFY:
            self.findings = {s: _merge([vote.findings.get(s, Findings()) for vote in votes]) for s in self.standings}
        return Event.YES

    def _objections(self, votes: list[Vote]) -> dict[Shape, list[Objection]]:
        """By bucket, from the ranks that failed and not from those that waited for them."""
        raised, shaky = defaultdict(list), set()
        for vote in votes:
            for shape, objection in vote.objections.items():
                shaky.add(shape) if objection.fault.secondhand else raised[shape].append(objection)
        for shape in self.standings if self.state is Phase.REHEARSE and not self.lost else ():
            firsthand = raised.get(shape, [])
            # Votes list no breaks, so of those only the ranks themselves can tell.
            mismatches = all(o.mismatch and not o.fault.summary.startswith(BREAK_DIFFERS) for o in firsthand)
            comparable = mismatches and (firsthand or shape not in shaky)
            if comparable and (fault := compare({vote.rank: vote.collectives.get(shape, ()) for vote in votes})):
                raised[shape] = [Objection(fault)]
        return raised


def union(sets: Iterable[frozenset[int] | None]) -> frozenset[int] | None:
    """None stands for anything."""
    listed = list(sets)
    return None if None in listed else frozenset().union(*filter(None, listed))


def _merge(found: list[Findings]) -> Findings:
    """What holds on every rank."""
    return replace(
        found[0],
        stateful=any(one.stateful for one in found),
        reads=union(one.reads for one in found),
        writes=union(one.writes for one in found),
        error=max(one.error for one in found),
        memory_bytes=max(one.memory_bytes for one in found),
        paddable=frozenset.intersection(*(one.paddable for one in found)),
        rows=found[0].rows if len({one.rows for one in found}) == 1 else None,
    )
