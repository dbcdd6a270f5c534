"""The scheduler drives a model of the device: a page table, a cache, and the token last drawn for each row."""

import random
import subprocess
import sys
from collections import Counter, defaultdict

import pytest

from orchestrator_workers.decoder.scheduler import Scheduler
from orchestrator_workers.protocol.messages import Prompt

PAGE = 4


def next_token(tokens):
    """It depends on every earlier token, so one wrong slot of the cache shows."""
    return hash(tuple(tokens)) % 23


def alone(prompt):
    tokens = list(prompt.tokens)
    for _ in range(prompt.max_new_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in prompt.stop_tokens:
            return tokens[len(prompt.tokens) :], "stop"
    return tokens[len(prompt.tokens) :], "length"


class Device:
    def __init__(self, rows, budget, pages):
        self.rows, self.budget, self.pages = rows, budget, pages
        self.table, self.cache, self.latest = {}, {}, {}

    def slot(self, row, position):
        return self.table[row, position // PAGE], position % PAGE

    def run(self, batch):
        assert batch.tokens == sum(chunk.length for chunk in batch.chunks) <= self.budget
        assert len({chunk.row for chunk in batch.chunks}) == len(batch.chunks)
        for row, column, page in batch.new_pages:
            assert 0 <= row < self.rows and 0 <= page < self.pages
            self.table[row, column] = page
        for sequence, row, start, length, _ in batch.chunks:
            on_device = length == 1 and start >= len(sequence.tokens)
            tokens = [self.latest[row]] if on_device else sequence.tokens[start : start + length]
            assert len(tokens) == length > 0
            self.cache |= {self.slot(row, position): token for position, token in enumerate(tokens, start)}
        for _, row, start, length, _ in batch.chunks:
            self.latest[row] = next_token([self.cache[self.slot(row, at)] for at in range(start + length)])
        return dict(self.latest)


def simulate(seed, ahead):
    """Random traffic. Returns how often each of the hard cases came up."""
    chance, seen = random.Random(seed), Counter()
    rows, pages, budget = chance.randint(1, 6), chance.randint(1, 12), chance.randint(1, 20)
    scheduler, device = Scheduler(rows, budget, pages, PAGE), Device(rows, budget, pages)
    prompts = []
    for request in range(chance.randint(1, 20)):
        length = chance.randint(1, max(1, pages * PAGE // chance.choice([1, 4])))
        tokens, stop = tuple(chance.choices(range(23), k=length)), frozenset(range(chance.choice([0, 0, 2])))
        prompts.append(Prompt(request, tokens, chance.randint(1, pages * PAGE - length + 1), stop_tokens=stop))
    arriving, cancelled, made, reasons, started, launched = list(prompts), set(), defaultdict(list), {}, set(), None
    for _ in range(10_000):
        while arriving and chance.random() < 0.5:
            scheduler.add(arriving.pop(0))
        if chance.random() < 0.02 and (request := chance.randrange(len(prompts))) < len(prompts) - len(arriving):
            scheduler.remove(request)
            cancelled.add(request)
        batch = scheduler.next_batch()
        assert batch.chunks or launched or not scheduler, "requests wait, and nothing runs"
        for sequence, _, start, _, samples in batch.chunks:
            seen["recomputed"] += start == 0 and sequence in started
            seen["chunked"] += not samples
            seen["ahead"] += start >= len(sequence.tokens)
            started.add(sequence)
        step = (batch, device.run(batch)) if batch.chunks else None
        finished, launched = (launched, step) if ahead else (step, None)
        for sequence, row, _, _, samples in finished[0].chunks if finished else ():
            request, evicted = sequence.prompt.request, sequence.row < 0
            wanted, reason = scheduler.accept(sequence, finished[1][row]) if samples else (False, None)
            if wanted:
                assert request not in cancelled and not reasons.get(request)
                made[request].append(finished[1][row])
                reasons[request] = reason
                seen["evicted in flight"] += evicted
        if not (arriving or scheduler or launched):
            break
    for prompt in prompts:
        (tokens, reason), own = alone(prompt), made[prompt.request]
        if prompt.request in cancelled:
            assert own == tokens[: len(own)]
        else:
            assert (own, reasons[prompt.request]) == (tokens, reason)
    scheduler.add(Prompt(-1, (0,) * pages * PAGE, 1))
    assert scheduler.next_batch().chunks, "pages have leaked"
    return seen


@pytest.mark.parametrize("ahead", [False, True], ids=["in step", "one step ahead"])
def test_any_traffic_gives_each_request_the_tokens_that_it_would_get_alone(ahead):
    seen = sum((simulate(seed, ahead) for seed in range(600)), Counter())
    assert set(seen) == {"recomputed", "chunked"} | ({"ahead", "evicted in flight"} if ahead else set())


def test_the_youngest_gives_up_its_pages():
    scheduler = Scheduler(rows=2, tokens_per_step=16, pages=3, page_size=PAGE)
    for request in range(2):
        scheduler.add(Prompt(request, (1,) * PAGE, 5))
    for chunk in scheduler.next_batch().chunks:
        assert scheduler.accept(chunk.sequence, 1) == (True, None)
    assert [chunk.sequence.prompt.request for chunk in scheduler.next_batch().chunks] == [0]


def test_it_needs_no_torch():
    code = f"import sys; sys.path[:] = {sys.path}; import {Scheduler.__module__}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
