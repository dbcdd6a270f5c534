import itertools
import random
from collections import Counter
from pathlib import Path

import pytest

from orchestrator.ladder import Policy, top
from orchestrator.transaction import TABLE, End, Transaction, diagram
from orchestrator_workers.protocol.errors import CaptureError, Fault
from orchestrator_workers.protocol.votes import Collective, Objection, Phase, Vote

SMALL, LARGE = (("batch", 1),), (("batch", 8),)
WORK = [Phase.REHEARSE, Phase.WARM_UP, Phase.CAPTURE, Phase.VERIFY]


def begin(ranks=("a", "b"), policy=None, optimisable=False, attempts=None):
    policy = policy or Policy()
    return Transaction(0, ranks, dict.fromkeys((SMALL, LARGE), top(policy, optimisable)), policy, attempts)


def drive(deal, answer):
    """The plans of the large bucket that were tried."""
    tried = []
    while isinstance(deal.state, Phase):
        order = deal.order
        tried += [order.plans[LARGE]] * (order.phase is Phase.REHEARSE)
        for rank in sorted(deal.waiting):
            deal.vote(Vote(rank, order.attempt, order.phase, **(answer(rank, order) if order.phase in WORK else {})))
    return tried


def failing(when):
    def answer(rank, order):
        fault = Fault(rank, "no", secondhand=rank != "b")
        return {"objections": {LARGE: Objection(fault)}} if when(order) else {}

    return answer


def test_a_bucket_steps_down_alone_through_every_rung():
    deal = begin(optimisable=True)
    tried = drive(deal, failing(lambda order: order.phase is Phase.CAPTURE and order.plans[LARGE].mode != "eager"))
    rungs = [("full", True), ("full", True), ("full", False), ("breakable", False), ("eager", False)]
    assert [(plan.mode, plan.optimised) for plan in tried] == rungs
    assert deal.state is End.COMMITTED
    assert deal.standings[SMALL].plan.mode == "full"
    assert deal.standings[LARGE].reason == "b: no"


@pytest.mark.parametrize(("policy", "attempts"), [(Policy(strict=True), 1), (Policy(), 4)])
def test_the_error_names_the_rank_that_failed_and_not_the_one_that_waited(policy, attempts):
    deal = begin(policy=policy)
    assert len(drive(deal, failing(lambda order: True))) == attempts
    assert isinstance(deal.error(), CaptureError)
    assert deal.error().rank == "b"


def test_the_odd_rank_out_is_blamed_for_a_collective_even_across_replicas():
    deal = begin("abcd", Policy(strict=True))
    calls = {rank: (Collective("sum"), Collective("max" if rank == "a" else "min", "m.py:3")) for rank in "abcd"}
    drive(deal, lambda rank, order: {"collectives": {LARGE: calls[rank]}})
    assert deal.error().rank == "a"
    assert "+ a: max  m.py:3\n- b: min  m.py:3" in str(deal.error())


def test_the_docs_draw_the_table():
    assert diagram() in (Path(__file__).parents[1] / "docs/failures.md").read_text()


class ModelRank:
    """Does as it is told, and checks that what it is told makes sense."""

    def __init__(self, name, committed=None):
        self.name, self.committed, self.passed, self.trying = name, committed, [], None

    def obey(self, order, chance, flakiness):
        vote = {"rank": self.name, "attempt": order.attempt, "phase": order.phase}
        if order.phase is Phase.ROLL_BACK:
            self.passed, self.trying = [], None
            return Vote(**vote, unhealthy=Fault(self.name, "unwell") if chance.random() < flakiness else None)
        if order.phase is Phase.REHEARSE:
            assert self.trying is None, "an attempt began before the last one was rolled back"
            self.trying = order.attempt, order.plans
        assert self.trying == (order.attempt, order.plans)
        if order.phase is Phase.COMMIT:
            assert self.passed == WORK, "told to commit what it never verified"
            self.committed, self.passed, self.trying = dict(order.plans), [], None
        elif chance.random() < flakiness:
            fault = Fault(self.name, "no", secondhand=chance.random() < 0.3)
            breaks = frozenset(chance.sample("xyz", chance.randrange(2)))
            return Vote(
                **vote, objections={chance.choice([SMALL, LARGE]): Objection(fault, breaks, chance.random() < 0.3)}
            )
        else:
            self.passed.append(order.phase)
        return Vote(**vote)


def interleave(seed, seen):
    """Two transactions with a reset between, while votes come late, twice and in any order, and ranks die."""
    chance, attempts, mail = random.Random(seed), itertools.count(1), []
    ranks = {name: ModelRank(name) for name in "abcd"[: chance.randint(1, 4)]}
    flakiness = chance.choice([0.01, 0.05, 0.2])
    for _ in range(2):
        policy = Policy(chance.choice(["auto", "auto", "full", "breakable", "eager"]), chance.random() < 0.2)
        deal, sent, inbox = begin(ranks, policy, chance.random() < 0.5, attempts), None, {}
        for _ in range(100_000):
            if not isinstance(deal.state, Phase):
                break
            if sent != (deal.attempt, deal.state):
                seen[sent and sent[1], deal.state] += 1
                sent, inbox = (deal.attempt, deal.state), dict.fromkeys(sorted(deal.waiting), deal.order)
                if deal.state is Phase.REHEARSE:
                    ranks = {name: rank or ModelRank(name) for name, rank in ranks.items()}
            roll, name = chance.random(), chance.choice(list(ranks))
            if roll < flakiness / 10 and ranks[name]:
                ranks[name] = None
                deal.lose(name, Fault(name, "died"), chance.choice([SMALL, LARGE, None]))
            elif roll < flakiness / 8:
                deal.cancel(Fault(name, "reset"))
            elif roll < 0.5 and name in inbox and ranks[name]:
                mail.append(ranks[name].obey(inbox.pop(name), chance, flakiness))
            elif mail:
                index = chance.randrange(len(mail))
                vote = mail[index] if chance.random() < 0.3 else mail.pop(index)
                if vote.unhealthy and vote.rank in deal.waiting and (vote.attempt, vote.phase) == sent:
                    ranks[vote.rank] = None
                deal.vote(vote)
        seen[sent[1], deal.state] += 1
        assert isinstance(deal.state, End), "the transaction never ended"
        plans = {shape: standing.plan for shape, standing in deal.standings.items()}
        for rank in filter(None, ranks.values()):
            assert rank.trying is None
            assert rank.committed == (plans if deal.state is End.COMMITTED else None)
        ranks = {name: ModelRank(name) for name in ranks}


def test_ranks_never_disagree():
    seen = Counter()
    for seed in range(10_000):
        interleave(seed, seen)
    assert all(seen[phase, following] >= 100 for (phase, _), following in TABLE.items()), seen
