"""Calls that go from the caller's own thread to an idle replica."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
from torch import nn

from orchestrator import Orchestrator, RankError, mailbox


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = nn.Embedding(10, 8), nn.Linear(8, 12), nn.Linear(12, 8)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        return {"y": self.down(self.up(x).relu()), "kind": "rows", "positive": x > 0}

    def look_up(self, ids):
        return self(self.table(ids))["y"]

    def accumulate(self, x):
        return self.total.mul_(2).add_(x) * 1

    def overwrite(self, x):
        return x.mul_(2) + 1

    def overwrite_first(self, x, y):
        return x.mul_(2) + y

    def echo(self, *values):
        return [(value, value.clone(), value.expand(2, *value.shape).transpose(0, -1)) for value in values]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Model().requires_grad_(False)


@pytest.fixture(scope="module")
def ranks(model, device):
    with Orchestrator(model, tp=2, tp_plan={"up": "colwise", "down": "rowwise"}, device=device) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def step(ranks):
    return ranks.capture((torch.randn(8, 8),), batch=[8], strict=True)


@pytest.fixture
def patience(monkeypatch):
    """How long callers wait for a reply, in milliseconds, before the fleet takes over."""
    monkeypatch.setattr(mailbox, "SPIN_S", 0)
    return lambda ms: monkeypatch.setattr(mailbox, "_PATIENCE_MS", ms)


def check(step, model, rows=5):
    x = torch.randn(rows, 8)
    got, expected = step(x), model(x)
    assert got.pop("kind") == expected.pop("kind")
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-4)
    return got, expected


def test_a_call_sends_no_command_and_the_caller_owns_its_result(ranks, step, model, patience):
    patience(60_000)
    (replica,) = ranks.thread.fleet.replicas
    check(step, model)
    sent = replica._number
    results = [check(step, model, rows) for rows in (8, 3, 8, 1)]
    assert replica._number == sent and not step.misses
    torch.testing.assert_close(*zip(*results, strict=True), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("ms", [0, 60_000])
def test_calls_with_state_run_once_each_and_in_order(ranks, patience, ms):
    patience(ms)
    step = ranks.capture((torch.zeros(8),), method="accumulate", strict=True)
    ranks.update_weights({"total": torch.zeros(8)})
    total = 0
    for number in range(20):
        x, total = torch.full((8,), float(number % 3)), 2 * total + number % 3
        if number % 4:
            assert step(x).tolist() == [total] * 8
        else:
            step.submit(x)


def test_a_write_to_an_argument_reaches_the_caller(ranks):
    step, x = ranks.capture((torch.ones(8),), method="overwrite", strict=True), torch.ones(8)
    assert [step(x)[0].item() for _ in range(3)] == [3, 5, 9] and x[0] == 8


def test_one_tensor_given_twice_is_still_one_on_the_ranks(ranks):
    step, x = ranks.capture((torch.ones(8), torch.ones(8)), method="overwrite_first", strict=True), torch.ones(8)
    assert [step(x, x)[0].item() for _ in range(2)] == [4, 8] and x[0] == 4


def test_odd_tensors_come_through_unchanged(ranks, model):
    def values():
        plain = torch.randn(3, 5)
        odd = plain[:0], plain[0, 0], plain > 0, plain.bfloat16()[:, ::2], plain[:1].expand(4, 5), plain.T
        return *odd, torch.randn(3, dtype=torch.cfloat).conj()

    step = ranks.capture(tuple(value.resolve_conj() for value in values()), method="echo", strict=True)
    for inference in (True, False):
        with torch.inference_mode(inference):
            given = values()
            torch.testing.assert_close(step(*given), model.echo(*given), atol=0, rtol=0)
    assert not step.misses


def test_a_handler_may_use_the_ranks_wherever_it_interrupts_a_call(ranks, step, model, patience):
    """The trace function stands for a signal handler, which can run before any line."""
    patience(60_000)
    check(step, model)
    lines = set()

    def handler(frame, event, _):
        if frame.f_code.co_name in ("_mail", "write", "ring"):
            if (line := (frame.f_code, frame.f_lineno)) not in lines:
                lines.add(line)
                ranks.thread.start(ranks.thread.fleet.measure).result(timeout=60)
            return handler

    before = sys.gettrace()
    sys.settrace(handler)
    try:
        for _ in range(30):
            check(step, model)
    finally:
        sys.settrace(before)
    assert "ring" in {code.co_name for code, _ in lines}


def test_sleep_does_not_fail_a_call_that_came_before_it(ranks, step, model, monkeypatch):
    check(step, model)
    monkeypatch.setattr(mailbox.Mailbox, "wait", lambda _: bool(ranks.sleep()))
    try:
        check(step, model)
    finally:
        ranks.wake()
    monkeypatch.undo()
    check(step, model)


def test_replicas_take_turns_whichever_way_calls_go(device):
    with Orchestrator(nn.ReLU(), dp=2, device=device) as ranks:
        step, order = ranks.capture((x := torch.ones(8),)), []
        for number in range(9):
            step(x) if number % 3 else step.submit(x).result()
            lanes = ranks.thread.fleet.router.lanes
            order.append(lanes[0].last_ticket > lanes[1].last_ticket)
        assert all(one != other for one, other in pairwise(order))


def test_bad_input_is_an_error_of_that_call_alone(ranks, model):
    step, ids = ranks.capture((torch.arange(4),), method="look_up", strict=True), torch.arange(4)
    for _ in range(2):
        torch.testing.assert_close(step(ids), model.look_up(ids), atol=1e-5, rtol=1e-4)
    with pytest.raises(RankError, match=r"^rank_\d: .*(index|assert)"):
        step(ids + 100)
    torch.testing.assert_close(step(ids), model.look_up(ids), atol=1e-5, rtol=1e-4)


def test_a_call_outlives_a_rank_that_dies_with_it_in_the_mailbox(ranks, step, model):
    check(step, model)
    victim = ranks.pids["rank_1"]
    os.kill(victim, signal.SIGSTOP)
    threading.Timer(0.3, os.kill, (victim, signal.SIGKILL)).start()
    check(step, model)
    assert ranks.pids["rank_1"] != victim
    check(step, model)


def test_an_interrupted_call_does_not_answer_the_next(ranks, step, model, patience):
    patience(60_000)
    check(step, model)
    held = ranks.pids["rank_1"]
    os.kill(held, signal.SIGSTOP)
    before = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2)).start()
    with pytest.raises(KeyboardInterrupt):
        check(step, model)
    signal.signal(signal.SIGUSR2, before)
    threading.Timer(0.2, os.kill, (held, signal.SIGCONT)).start()
    for _ in range(3):
        check(step, model)


def test_no_call_sees_half_an_update(ranks, step, model):
    x, stop = torch.randn(8, 8), threading.Event()
    weights = [{"down.weight": model.down.weight * scale} for scale in (3, 1)]
    allowed = [torch.func.functional_call(model, own, x)["y"] for own in weights]

    def call():
        while not stop.is_set():
            y = step(x)["y"]
            assert any(torch.allclose(y, one, atol=1e-4) for one in allowed)

    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(call)
        try:
            for own, expected in list(zip(weights, allowed, strict=True)) * 10:
                ranks.update_weights(own)
                torch.testing.assert_close(step(x)["y"], expected, atol=1e-4, rtol=0)
        finally:
            stop.set()
        calling.result()
