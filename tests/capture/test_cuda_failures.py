"""What only a GPU can get wrong: invalidated captures, NCCL inside graphs, and leaks."""

import gc
import threading
import warnings

import psutil
import pytest
import torch
from torch import nn

from faults import PLAN, Net, Script, graph_set
from orchestrator import CaptureError, Orchestrator, RankError, capture

pytestmark = pytest.mark.gpu
X = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
KINDS = ["raise", "out of memory", "item", "synchronize"]


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="module", params=[1, 2], ids=["tp1", "tp2"])
def fleet(request, script):
    with Orchestrator(Net(script), tp=request.param, tp_plan=PLAN, device="cuda", timeout_s=15) as ranks:
        yield ranks


@pytest.fixture
def ranks(fleet, script):
    gc.collect()
    fleet.reset()
    yield fleet
    script.disarm()


def check(step, script):
    script.disarm()
    with torch.no_grad():
        torch.testing.assert_close(step(X[:3]), Net(script)(X[:3]), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", [*KINDS, "unjoined stream", "raw synchronize"])
def test_a_failed_capture_on_one_rank_is_survived(ranks, script, kind):
    earlier, before = ranks.capture((X,), batch=[3], strict=True), ranks.pids
    script.arm(kind, list(before)[-1], "capture")
    step = ranks.capture((X,), batch=[1, 4])
    assert script.fired == 1
    assert graph_set(ranks) == ["batch=3: full", "batch=1: full", "batch=4: full"]
    noisy = ranks.capture((X,), method="noisy", strict=True)
    assert not torch.equal(noisy(X), noisy(X))
    check(step, script)
    check(earlier, script)
    assert ranks.pids == before


@pytest.mark.parametrize("kind", KINDS)
def test_a_lasting_fault_steps_down_and_strict_names_its_rank(ranks, script, kind):
    victim = list(ranks.pids)[-1]
    script.arm(kind, victim, "capture", times=99)
    with pytest.raises(CaptureError) as caught:
        ranks.capture((X,), batch=[4], strict=True)
    assert caught.value.rank == victim
    with warnings.catch_warnings(action="ignore"):
        step = ranks.capture((X,), batch=[4])
    assert graph_set(ranks) == [f"batch=4: {'breakable' if kind in ('item', 'synchronize') else 'eager'}"]
    check(step, script)


def test_fifty_rounds_leak_nothing(ranks, script):
    def usage(_):
        torch.cuda.synchronize()
        memory = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        return memory, psutil.Process().num_fds(), psutil.Process().num_threads()

    def one_round(number):
        step = ranks.capture((X,), batch=[4], strict=True)
        script.arm(KINDS[number % len(KINDS)], list(ranks.pids)[-1], "capture")
        with pytest.raises(CaptureError):
            ranks.capture((X,), batch=[4], strict=True)
        check(step, script)
        ranks.reset()

    def everywhere():
        gc.collect()
        return ranks.apply(usage), psutil.Process().num_fds(), threading.active_count(), ranks.pids

    one_round(0)
    start = everywhere()
    for number in range(50):
        one_round(number)
    assert everywhere() == start


@pytest.mark.parametrize("kind", ["raise", "exit", "stall"])
def test_a_rank_that_fails_between_collectives_while_serving(ranks, script, kind):
    step, before = ranks.capture((X,), batch=[4], method="with_break"), ranks.pids
    victim = list(before)[-1]
    script.arm(kind, victim)
    if kind == "raise":
        with pytest.raises(RankError, match="planted"):
            step(X[:3])
    else:
        step(X[:3])
    assert script.fired == 1
    check(step, script)
    assert graph_set(ranks) == ["batch=4: breakable"]
    assert [name for name, pid in ranks.pids.items() if pid != before[name]] == ([] if kind == "raise" else [victim])


def test_a_device_side_assertion_costs_the_rank_and_only_that_call():
    table = nn.Embedding(5, 3).requires_grad_(False)
    with Orchestrator(table, device="cuda") as ranks:
        step = ranks.capture((torch.tensor([1, 2]),))
        with pytest.raises(RankError, match="assert"):
            step(torch.tensor([1, 99]))
        torch.testing.assert_close(step(torch.tensor([4, 0])), table.weight[[4, 0]])


def test_dropping_one_graph_leaves_its_siblings_workspace_alone():
    layer = nn.Linear(8192, 64, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    x = torch.randn(16, 8192, device="cuda", dtype=torch.bfloat16)
    first, second = capture(layer, (x,), strict=True), capture(layer, (x,), strict=True)
    del first
    gc.collect()
    torch.cuda.empty_cache()
    canaries = [torch.zeros(1 << 25, dtype=torch.uint8, device="cuda") for _ in range(4)]
    torch.testing.assert_close(second(x), layer(x))
    assert not any(canary.any() for canary in canaries)
