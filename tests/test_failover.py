"""Generations in flight while ranks die, weights change and graphs are dropped."""

import os
import signal

import pytest
import torch

from faults import graph_set, wait_for
from orchestrator import Generator, OrchestratorError
from support import greedy, random_prompts, tiny

PROMPTS = random_prompts(12, 40)


@pytest.fixture(scope="module")
def generator(device, executor):
    """Two NCCL ranks that take turns on one card are slow, so the GPU generates less."""
    sizes = {"max_batch": 4, "max_prefill_tokens": 32}
    with Generator(tiny("llama"), tp=2, dp=2, device=device, executor=executor, **sizes) as generator:
        generator.count = 300 if device == "cpu" else 24
        yield generator


def tokens(completions):
    return [completion.token_ids for completion in completions]


@pytest.mark.parametrize(
    ("victim", "settings"), [("rank_0_dp_0", {}), ("rank_1_dp_1", {"temperature": 0.9, "seed": 5})]
)
def test_generations_are_finished_elsewhere_and_peers_keep_their_process(generator, victim, settings):
    settings, ranks = {"max_new_tokens": generator.count, **settings}, generator.ranks
    expected, before, graphs = tokens(generator.generate(PROMPTS, **settings)), ranks.pids, graph_set(ranks)
    futures = generator.submit(PROMPTS, **settings)
    wait_for(lambda: any(future.done() for future in futures))
    os.kill(before[victim], signal.SIGKILL)
    assert not all(future.done() for future in futures)
    assert tokens(future.result() for future in futures) == expected
    assert graph_set(ranks) == graphs
    assert [name for name, pid in ranks.pids.items() if pid != before[name]] == [victim]
    assert victim in ranks.report().failures[-1]
    assert tokens(generator.generate(PROMPTS, **settings)) == expected


def test_upkeep_waits_for_generations_and_refreshes_the_merged_weights(generator):
    ranks, old, new = generator.ranks, tiny("llama"), tiny("llama", seed=1)
    graphs, pids = graph_set(ranks), ranks.pids

    def expected(model):
        return [greedy(model, prompt, 8) for prompt in PROMPTS]

    futures = generator.submit(PROMPTS, max_new_tokens=8)
    ranks.update_weights(new.state_dict())
    assert tokens(future.result() for future in futures) == expected(old)
    futures = generator.submit(PROMPTS, max_new_tokens=8)
    ranks.reset()
    assert tokens(future.result() for future in futures) == expected(new)
    assert tokens(generator.generate(PROMPTS, max_new_tokens=8)) == expected(new)

    ranks.sleep()
    ranks.sleep()
    held = ranks.report().ranks[0]
    assert held.graphs == 0
    assert held.device == "cpu" or held.weight_bytes == 0
    with pytest.raises(OrchestratorError, match="asleep"):
        generator.generate(PROMPTS, max_new_tokens=1)
    ranks.update_weights(old.state_dict())
    ranks.wake()
    assert (graph_set(ranks), ranks.pids) == (graphs, pids)
    assert tokens(generator.generate(PROMPTS, max_new_tokens=8)) == expected(old)
    assert ranks.report().generation.replayed_share == 1


def test_logits_match_the_unsharded_model(generator):
    model = tiny("llama").requires_grad_(False)
    for prompt, done in zip(PROMPTS, generator.generate(PROMPTS, max_new_tokens=6, logits=True), strict=True):
        whole = model(torch.tensor([prompt + done.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        torch.testing.assert_close(done.logits, whole, atol=1e-4, rtol=1e-4)
    assert all(bucket.mode == "full" and bucket.optimised for bucket in generator.buckets)


def test_a_replica_finishes_its_generations_before_it_goes_and_a_new_one_gives_the_same_tokens(generator):
    ranks, settings = generator.ranks, {"max_new_tokens": generator.count // 3}
    expected, graphs = tokens(generator.generate(PROMPTS, **settings)), graph_set(ranks)
    failures, futures = ranks.report().failures, generator.submit(PROMPTS, **settings)
    assert ranks.remove_replica(0) == 0
    assert ranks.add_replica() == 0
    assert tokens(future.result() for future in futures) == expected
    assert tokens(generator.generate(PROMPTS, **settings)) == expected
    assert (graph_set(ranks), ranks.report().failures) == (graphs, failures)
