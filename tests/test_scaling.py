"""Replicas that come and go while calls are in flight."""

import threading
from contextlib import contextmanager

import pytest
import torch

from faults import PLAN, Net, Script, graph_set, is_gone, wait_for
from orchestrator import CaptureError, Orchestrator, RankError, UsageError

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


@contextmanager
def traffic(step, expected):
    """Yields the answers so far. Every call must be answered rightly."""
    done, answers = threading.Event(), []

    def call():
        while not done.wait(0.01):
            answers.extend(future.exception() or future.result() for future in [step.submit(X) for _ in range(4)])

    thread = threading.Thread(target=call)
    thread.start()
    try:
        yield answers
    finally:
        done.set()
        thread.join()
    torch.testing.assert_close(answers, [expected] * len(answers))


@pytest.mark.on_ray
def test_replicas_come_and_go_while_the_others_serve(executor, tmp_path):
    script, model = Script(tmp_path), Net(Script(tmp_path / "unarmed")).requires_grad_(False)
    with Orchestrator(Net(script), tp=2, tp_plan=PLAN, device="cpu", executor=executor) as ranks:
        model.up.weight.neg_()
        ranks.update_weights({"up.weight": model.up.weight})
        step, stateful = ranks.capture((X,), batch=[1, 4]), ranks.capture((X,), method="accumulate")
        graphs, first = graph_set(ranks), ranks.pids
        stateful(X)
        for replica, message in ((None, "the last one"), (1, "no replica 1"), ("0", "whole number")):
            with pytest.raises(UsageError, match=message):
                ranks.remove_replica(replica)

        with traffic(step, model(X)) as answers:
            script.arm("raise", "rank_1_dp_1", "verify")
            with pytest.raises(CaptureError, match="planted") as caught:
                ranks.add_replica()
            assert caught.value.rank == "rank_1_dp_1"
            assert (ranks.replicas, ranks.pids, graph_set(ranks)) == ([0], first, graphs)

            before = len(answers)
            assert ranks.add_replica() == 1
            assert len(answers) > before
            assert list(ranks.pids) == ["rank_0", "rank_1", "rank_0_dp_1", "rank_1_dp_1"]
            assert graph_set(ranks) == graphs
            torch.testing.assert_close(step.on(1)(X), model(X))

            pinned = [step.on(0).submit(X) for _ in range(20)]
            assert ranks.remove_replica(0) == 0
            torch.testing.assert_close([future.result() for future in pinned], [model(X)] * 20)
            assert all(map(is_gone, first.values()))
            before = len(answers)
            wait_for(lambda: len(answers) > before)

        assert (ranks.replicas, ranks.options.dp, graph_set(ranks)) == ([1], 1, graphs)
        assert not step.misses and len(ranks.report().failures) <= 1
        for refused in (step.on(0), stateful):
            with pytest.raises(RankError, match="Replica 0 was removed"):
                refused(X)
        torch.testing.assert_close(stateful.on(1)(X), model.accumulate(X))
