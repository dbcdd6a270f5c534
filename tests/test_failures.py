"""Faults in real ranks, at tp=2 and dp=2. Each test checks that its fault fired and that the ranks ended agreed."""

import gc
import os
import signal
import threading
import warnings

import psutil
import pytest
import torch
from safetensors.torch import save_file

from faults import PHASES, PLAN, Net, Script, graph_set, is_gone, wait_for
from orchestrator import CaptureError, CaptureWarning, Orchestrator, OrchestratorError, RankError, UsageError

VICTIM = "rank_1_dp_1"
X = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Net(Script(tmp_path_factory.mktemp("unarmed"))).requires_grad_(False)


@pytest.fixture(scope="module")
def fleet(script, executor):
    with Orchestrator(Net(script), tp=2, dp=2, tp_plan=PLAN, device="cpu", timeout_s=4, executor=executor) as ranks:
        yield ranks


@pytest.fixture
def ranks(fleet, script, model):
    gc.collect()
    fleet.update_weights(model.state_dict())
    fleet.reset()
    with warnings.catch_warnings(action="error", category=CaptureWarning):
        yield fleet
    script.disarm()


def check(step, model, rows=(1, 3, 4)):
    for replica in (0, 1):
        for count in rows:
            torch.testing.assert_close(step.on(replica)(X[:count]), model(X[:count]))


def replaced(ranks, before):
    graph_set(ranks)
    return [name for name, pid in ranks.pids.items() if pid != before[name]]


@pytest.mark.on_ray(kind="raise", phase="verify")
@pytest.mark.on_ray(kind="exit", phase="capture")
@pytest.mark.parametrize("phase", [*PHASES, "roll_back", "drop"])
@pytest.mark.parametrize("kind", ["raise", "exit", "stall"])
def test_one_fault_in_any_phase_ends_with_the_same_graphs_everywhere(ranks, script, model, kind, phase):
    """A commit begins by dropping, so "drop" stands for the commit."""
    earlier, before = ranks.capture((X,), batch=[2]), ranks.pids
    script.arm(kind, VICTIM, phase) if phase in PHASES else script.arm(f"{kind} in {phase}", VICTIM, "capture")
    step = ranks.capture((X,), batch=[1, 4])
    assert script.fired == 1
    assert graph_set(ranks) == ["batch=2: full", "batch=1: full", "batch=4: full"]
    assert replaced(ranks, before) == ([] if kind == "raise" and phase in PHASES else [VICTIM])
    check(step, model)
    check(earlier, model, rows=[2])
    assert not step.misses and not earlier.misses


@pytest.mark.parametrize("kind", ["raise", "out of memory", "segfault"])
def test_a_bucket_that_keeps_failing_steps_down_on_every_rank(ranks, script, model, kind):
    script.arm(kind, VICTIM, "capture", times=2, batch=4)
    with pytest.warns(CaptureWarning, match=VICTIM) as warned:
        step = ranks.capture((X,), batch=[1, 4])
    assert len(warned) == 1
    assert graph_set(ranks) == ["batch=1: full", "batch=4: breakable"]
    assert step.buckets[0].reason is None
    assert VICTIM in step.buckets[1].reason
    assert ("SIGSEGV" if kind == "segfault" else "faults.py:") in step.buckets[1].reason
    assert step.buckets[1].reason in str(ranks.report())
    check(step, model)


def test_the_last_step_down_is_eager(ranks, script, model):
    script.arm("raise", VICTIM, "capture", times=99, batch=4)
    with pytest.warns(CaptureWarning, match="eager"):
        step = ranks.capture((X,), batch=[1, 4])
    assert script.fired == 3
    assert graph_set(ranks) == ["batch=1: full", "batch=4: eager"]
    check(step, model)


@pytest.mark.parametrize("kind", ["raise", "exit", "failing reset"])
def test_strict_names_the_rank_that_failed(ranks, script, model, kind):
    before = ranks.pids
    script.arm(kind, VICTIM, "capture")
    with pytest.raises(
        CaptureError, match="code 3" if kind == "exit" else r"(?s)planted fault \(.*Traceback"
    ) as caught:
        ranks.capture((X,), batch=[1, 4], strict=True)
    assert caught.value.rank == VICTIM
    assert graph_set(ranks) == []
    assert replaced(ranks, before) == ([] if kind == "raise" else [VICTIM])
    check(ranks.capture((X,), batch=[4], strict=True), model)


def test_a_model_that_fails_in_eager_too_is_an_error(ranks, script):
    script.arm("raise", VICTIM, times=99)
    with pytest.raises(CaptureError, match="so does eager") as caught:
        ranks.capture((X,))
    assert caught.value.rank == VICTIM
    assert graph_set(ranks) == []


@pytest.mark.on_ray
@pytest.mark.parametrize("rank", ["rank_0_dp_0", VICTIM])
def test_collectives_that_differ_are_refused_with_a_diff(ranks, script, rank):
    before = ranks.pids
    script.arm("extra collective", rank, times=99)
    with pytest.raises(
        CaptureError, match=rf"\+ {rank}: all_reduce\(sum\) of float32\[3\] on cpu .*faults.py:"
    ) as caught:
        ranks.capture((X,))
    assert caught.value.rank == rank
    assert "all_reduce(sum) of float32[8, 8]" in str(caught.value)
    assert replaced(ranks, before) == []


def test_a_rollback_restores_state_and_random_generators(ranks, script):
    def look(module):
        return module.total.tolist(), torch.get_rng_state().tolist(), gc.isenabled()

    before = ranks.apply(look)
    for method in ("accumulate", "noisy"):
        script.arm("raise", VICTIM, "capture")
        with pytest.raises(CaptureError):
            ranks.capture((X,), method=method, strict=True)
    assert ranks.apply(look) == before


@pytest.mark.on_ray(kind="stall holding the lock")
@pytest.mark.parametrize("kind", ["stall", "stall holding the lock", "stop"])
def test_a_stuck_rank_is_named_with_every_stack(ranks, script, kind):
    script.arm(kind, VICTIM, "warm_up")
    with pytest.raises(CaptureError, match="stuck") as caught:
        ranks.capture((X,), strict=True)
    assert caught.value.rank == VICTIM
    stacks = dict(part.split(":", 1) for part in str(caught.value).split("Stacks of ")[1:])
    assert stacks.keys() == ranks.pids.keys()
    assert "faults.py" in stacks[VICTIM]
    assert "_wait_for_peers" in stacks["rank_0_dp_1"]


def test_a_slow_rank_is_waited_for(ranks, script, model):
    before = ranks.pids
    script.arm("slow", VICTIM, "rehearse")
    check(ranks.capture((X,), batch=[4], strict=True), model)
    assert script.fired == 1
    assert replaced(ranks, before) == []


@pytest.mark.on_ray
@pytest.mark.parametrize("options", [{"mode": "eager"}, {"method": "with_break"}])
def test_a_rank_that_raises_between_collectives_while_serving_frees_its_peers(ranks, script, model, options):
    step, before = ranks.capture((X,), batch=[4], **options), ranks.pids
    script.arm("raise", VICTIM)
    with pytest.raises(RankError, match=r"(?s)planted fault.*Traceback") as caught:
        step.on(1)(X[:4])
    assert caught.value.rank == VICTIM
    check(step, model)
    assert replaced(ranks, before) == []


def test_a_rank_that_fails_inside_a_replay_never_pairs_one_call_with_another(ranks, model):
    step, before = ranks.capture((X, torch.zeros(2, dtype=torch.int64)), method="pick"), ranks.pids
    with pytest.raises(RankError):
        ranks.apply(lambda module: 1 / 0)
    good, bad = torch.tensor([1, 2]), torch.tensor([1, 99])
    futures = [step.on(1).submit(X + i, rows) for i, rows in enumerate((bad, good, good))]
    assert futures[0].exception().rank == VICTIM
    for i in (1, 2):
        torch.testing.assert_close(futures[i].result(), model.pick(X + i, good))
    assert replaced(ranks, before) == []


def test_a_strict_step_that_a_replacement_cannot_capture_fails_alone(ranks, script, model):
    step = ranks.capture((X,), batch=[4], strict=True)
    script.arm("raise", VICTIM, "capture", times=99)
    os.kill(ranks.pids[VICTIM], signal.SIGKILL)
    wait_for(lambda: script.fired >= 2)
    assert graph_set(ranks) == []
    with pytest.raises(CaptureError, match="planted"):
        step(X[:4])
    script.disarm()
    check(step, model)


@pytest.mark.on_ray
def test_calls_in_flight_survive_a_death(ranks, script, model):
    step, before = ranks.capture((X,), batch=[4], method="with_break"), ranks.pids
    script.arm("exit", VICTIM)
    inputs = [X[:4] + i for i in range(40)]
    for result, x in zip(step.map(inputs), inputs, strict=True):
        torch.testing.assert_close(result, model(x))
    assert script.fired == 1
    assert replaced(ranks, before) == [VICTIM]
    assert graph_set(ranks) == ["batch=4: breakable"]


def test_kills_that_keep_coming_during_a_repair_lose_nothing(ranks, model):
    step = ranks.capture((X,), batch=[4]).on(1)
    for _ in range(5):
        victim = psutil.Process(ranks.pids[VICTIM])
        victim.kill()
        victim.wait(10)  # This may collect the process before the controller does.
        wait_for(lambda victim=victim: ranks.pids[VICTIM] != victim.pid)
    torch.testing.assert_close(step(X[:4]), model(X[:4]))
    assert graph_set(ranks) == ["batch=4: full"]


def test_an_input_that_kills_ranks_fails_alone(ranks, script, model):
    step = ranks.capture((X,), batch=[4], method="with_break")
    script.arm("exit", None, times=99, batch=3)
    futures = [step.submit(X[:count]) for count in (4, 3, 2, 4, 1, 4)]
    with pytest.raises(RankError, match="given up after 3"):
        futures.pop(1).result()
    for future in futures:
        torch.testing.assert_close(future.result(), model(X[: len(future.result())]))


def test_a_replacement_that_cannot_capture_makes_all_step_down(ranks, script, model):
    step = ranks.capture((X,), batch=[1, 4])
    script.arm("raise", VICTIM, "capture", times=99, batch=4)
    os.kill(ranks.pids[VICTIM], signal.SIGKILL)
    wait_for(lambda: script.fired >= 3)
    with pytest.warns(CaptureWarning, match=VICTIM):
        check(step, model)
    assert graph_set(ranks) == ["batch=1: full", "batch=4: eager"]


@pytest.mark.on_ray
def test_lost_state_raises_until_it_is_restarted(ranks, model):
    step, stateless = ranks.capture((X,), method="accumulate"), ranks.capture((X,))
    first, on_the_other = step(X), [step.on(1)(X), step.on(1)(X)]
    second = step(X)
    os.kill(ranks.pids["rank_1_dp_0"], signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(RankError, match="state was lost") as caught:
            step(X)
    assert caught.value.rank == "rank_1_dp_0"
    torch.testing.assert_close(step.on(1)(X), 2 * on_the_other[1] - on_the_other[0])
    check(stateless, model, rows=[8])
    step.restart()
    torch.testing.assert_close([step(X), step(X)], [first, second])


@pytest.mark.on_ray
def test_upkeep_is_safe_while_calls_are_in_flight(ranks, model, script):
    step, other = ranks.capture((X,), batch=[8]), Net(script).requires_grad_(False)
    other.down.weight.mul_(2)
    allowed, done, results = [model(X), other(X)], threading.Event(), []

    def call():
        while not done.is_set():
            try:
                results.append(step(X))
            except OrchestratorError as error:
                results.append(error)
                done.wait(0.01)

    threads = [threading.Thread(target=call) for _ in range(3)]
    [thread.start() for thread in threads]
    for weights in (other, model, other, model):
        ranks.update_weights(weights.state_dict())
        check(step, weights, rows=[8])
        ranks.reset()
        ranks.sleep()
        ranks.sleep()
        assert graph_set(ranks) == []
        ranks.wake()
        assert graph_set(ranks) == ["batch=8: full"]
    done.set()
    [thread.join() for thread in threads]
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    assert tensors and all(any(torch.allclose(y, want, atol=1e-5) for want in allowed) for y in tensors)
    assert all("asleep" in str(result) for result in results if isinstance(result, Exception))


def test_reset_drops_every_graph_and_steps_capture_again(ranks, model):
    step = ranks.capture((X,), batch=[1, 4])
    ranks.reset()
    assert graph_set(ranks) == step.buckets == []
    check(step, model)
    assert graph_set(ranks) == ["batch=1: full", "batch=4: full"]
    assert not step.misses


def test_an_update_keeps_the_graphs_and_reaches_later_ranks(ranks, model, script, tmp_path):
    step, other = ranks.capture((X,), batch=[4]), Net(script).requires_grad_(False)
    other.up.weight.neg_()
    other.down.bias.add_(1)
    save_file({"up.weight": other.up.weight}, tmp_path / "up.safetensors")
    script.arm("raise", None, times=99)  # Any new capture, or eager call, would run into this.
    ranks.update_weights(tmp_path / "up.safetensors")
    ranks.update_weights({"down.bias": other.down.bias})
    got = step(X[:4])
    script.disarm()
    torch.testing.assert_close(got, other(X[:4]))
    os.kill(victim := ranks.pids[VICTIM], signal.SIGKILL)
    wait_for(lambda: is_gone(victim))
    check(step, other)
    ranks.sleep()
    ranks.update_weights(model.state_dict())
    os.kill(ranks.pids[VICTIM], signal.SIGKILL)
    ranks.wake()
    check(step, model)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"nowhere": torch.zeros(1)}, "does not have"),
        ({"down.weight": torch.zeros(8, 20)}, r"\[8, 20\], not"),
        ({"down.weight": torch.zeros(8, 21, dtype=torch.int64)}, "int64"),
        ({"down.weight": torch.zeros(8, 21).index_fill(1, torch.tensor([20]), torch.nan)}, "NaN"),
        ({"down.weight": 3}, "not a tensor"),
    ],
)
def test_a_bad_update_changes_nothing(ranks, model, bad, message):
    step = ranks.capture((X,), batch=[4])
    with pytest.raises(UsageError, match=message):
        ranks.update_weights({"up.weight": torch.zeros(21, 8), **bad})
    check(step, model)


@pytest.mark.parametrize(
    "change", [lambda m: m.up.weight.data.zero_(), lambda m: setattr(m, "up", None), lambda m: m.eval()]
)
def test_apply_refuses_and_undoes_a_change(ranks, model, change):
    with pytest.raises(UsageError, match="for reading"):
        ranks.apply(lambda module: change(module) is None)
    assert ranks.apply(lambda module: module.training) == dict.fromkeys(ranks.pids, True)
    check(ranks.capture((X,), batch=[4]), model)
