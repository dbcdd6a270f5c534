"""Steps on several ranks: plans, replicas, state, randomness and threads."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from modules import WIDTH, Around, Decode, Heads, Sandwich, agrees, assert_replayed, assert_same, hits, modes
from orchestrator import Dim, Orchestrator, UsageError, current_rank, eager_on_graph

PLAN = {
    **dict.fromkeys(["*.up", "heads.q", "heads.k", "heads.v"], "colwise"),
    **dict.fromkeys(["*.down", "heads.out"], "rowwise"),
}


def drawn_on_every_rank(self, x):
    own = torch.rand_like(x)
    total = own.clone()
    dist.all_reduce(total, group=current_rank().tp_group)
    return own, total


@eager_on_graph
def waits_at_the_gate(x, gate):
    """Holds a call on its rank for as long as the file exists, and says so."""
    if x[0, 0] == 1234 and os.path.exists(gate):
        Path(f"{gate}.reached").touch()
        while os.path.exists(gate):
            time.sleep(0.005)
    return x


def zoo():
    return nn.ModuleDict(
        {
            "mlp": Sandwich(nn.GELU()),
            "heads": Heads(),
            "mixing": Sandwich(nn.Softmax(-1)),
            "decode": Decode(),
            "draws": Around(drawn_on_every_rank),
            "where": Around(lambda self, x: x * 0 + current_rank().dp_rank),
            "gated": Around(lambda self, x, gate: self.linear(waits_at_the_gate(x, gate))),
        }
    )


@pytest.fixture(scope="module")
def eager():
    torch.manual_seed(0)
    return zoo().requires_grad_(False)


@pytest.fixture(scope="module")
def ranks(device, eager, executor):
    with Orchestrator(eager, tp=2, dp=2, tp_plan=PLAN, device=device, seed=5, executor=executor) as ranks:
        yield ranks


def test_a_plan_shards_the_weights_and_keeps_the_result(ranks, eager):
    assert set(ranks.apply(lambda zoo: tuple(zoo.mlp.up.weight.shape)).values()) == {(11, WIDTH)}
    step = ranks.capture((torch.randn(4, WIDTH),), method="mlp", batch=[1, 4])
    heads = ranks.capture((torch.randn(2, 6, WIDTH),), method="heads", dynamic={"x": {1: Dim("seq", [6])}})
    for size in (1, 3, 6):
        agrees(step, eager.mlp, torch.randn(size, WIDTH))
        agrees(heads, eager.heads, torch.randn(2, size, WIDTH))
    assert_replayed(step)
    assert_replayed(heads)
    agrees(step, eager.mlp, torch.randn(2, 3, WIDTH))


@pytest.mark.parametrize("mode", ["auto", "eager"])
def test_a_plan_that_changes_the_result_is_refused(ranks, mode):
    with pytest.raises(UsageError, match="changes the result of mixing"):
        ranks.capture((torch.randn(4, WIDTH),), method="mixing", mode=mode)


@pytest.mark.parametrize(("plan", "message"), [({"upp": "colwise"}, "no such module"), (None, "needs a plan")])
def test_a_plan_that_names_nothing_is_refused(plan, message):
    with pytest.raises(UsageError, match=message):
        Orchestrator(Sandwich(nn.GELU()), tp=2, tp_plan=plan)


def test_a_large_call_is_split_over_the_replicas(ranks):
    step = ranks.capture((torch.randn(4, WIDTH),), method="where", batch=[4])
    served_by = step(torch.randn(39, WIDTH))
    assert served_by.shape == (39, WIDTH) and set(served_by.unique().tolist()) == {0, 1} and hits(step) == 10


def test_the_ranks_of_a_replica_draw_alike_and_replicas_differ(ranks):
    x = torch.zeros(4, WIDTH)
    step = ranks.capture((x,), method="draws")
    draws = [step.on(replica)(x) for replica in (0, 0, 1, 1)]
    assert all(torch.equal(total, 2 * own) for own, total in draws)
    assert len({float(own[0, 0]) for own, _ in draws}) == 4
    assert_replayed(step)


def test_eight_threads_get_their_own_results_also_after_an_interrupt(ranks, eager, tmp_path):
    gate = tmp_path / "gate"
    step = ranks.capture((torch.randn(4, WIDTH), str(gate)), method="gated", batch=[4])
    assert modes(step) == {"breakable"}

    def work(_):
        for rows in range(1, 11):
            x = torch.randn(rows, WIDTH)
            assert_same(step(x, str(gate)), eager.gated.linear(x))

    def interrupt():
        deadline = time.monotonic() + 60
        while not Path(f"{gate}.reached").exists() and time.monotonic() < deadline:
            time.sleep(0.005)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(work, range(8)))
            gate.touch()
            threads.submit(interrupt)
            with pytest.raises(KeyboardInterrupt):
                step(torch.full((4, WIDTH), 1234.0), str(gate))
            assert Path(f"{gate}.reached").exists()
            later = threads.map(work, range(8))
            gate.unlink()
            list(later)
    finally:
        signal.signal(signal.SIGINT, before)
    work(None)
    assert not step.misses


def test_state_stays_on_one_replica_unless_the_caller_picks_another(ranks, eager):
    step = ranks.capture((torch.randn(2, WIDTH),), method="decode")
    for _ in range(4):
        agrees(step, eager.decode, torch.randn(2, WIDTH))
    step.on(1)(torch.randn(2, WIDTH))
    positions = ranks.apply(lambda zoo: int(zoo.decode.position))
    assert positions == {"rank_0_dp_0": 4, "rank_1_dp_0": 4, "rank_0_dp_1": 1, "rank_1_dp_1": 1}
    assert_replayed(step)
    with pytest.raises(UsageError, match="replica"):
        step.on(2)


def test_a_seed_reproduces_a_factorys_weights_and_each_replicas_draws(device, executor):
    def run():
        with Orchestrator(lambda: Sandwich(nn.Dropout(0.5)), dp=2, device=device, seed=7, executor=executor) as ranks:
            weights = list(ranks.apply(lambda module: module.up.weight.tolist()).values())
            step = ranks.capture((torch.ones(4, WIDTH),))
            return weights, [step.on(replica)(torch.ones(4, WIDTH)).tolist() for replica in (0, 0, 1)]

    weights, draws = first = run()
    assert first == run() and weights[0] == weights[1] and draws[0] != draws[1] and draws[0] != draws[2]


def test_all_ranks_start_alike_from_a_factory_that_no_seed_reaches(device, executor):
    def factory():
        torch.manual_seed(int.from_bytes(os.urandom(4)))
        return Sandwich(nn.GELU())

    with Orchestrator(factory, tp=2, tp_plan={"up": "colwise_rep"}, device=device, executor=executor) as ranks:
        first, second = ranks.apply(lambda module: module.down.weight).values()
    assert torch.equal(first, second)
