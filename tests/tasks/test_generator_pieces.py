"""Breaks, split points and compilation inside a `Generator`."""

import pytest
import torch

from orchestrator import CaptureWarning, Generator, eager_on_graph
from support import assert_same_logits, random_prompts, tiny

SIZES = {"max_batch": 4, "max_prefill_tokens": 32}


def test_a_break_around_attention_sees_the_real_tokens_alone(device):
    model, seen = tiny("llama"), []

    def build():
        own = tiny("llama")
        attention = own.model.layers[1].self_attn
        forward = attention.forward

        def noting(hidden_states, **options):
            seen.append((hidden_states.shape[1], options["position_ids"][0].tolist()))
            return forward(hidden_states, **options)

        noting.seen = seen
        attention.forward = eager_on_graph(noting)
        return own

    with Generator(build, device=device, strict=True, **SIZES) as generator:
        assert {(bucket.mode, bucket.segments) for bucket in generator.buckets} == {("breakable", 2)}
        assert_same_logits(generator, model, [[1, 2, 3], [4, 5], [6, 7, 8, 9]], count=2)
        last = generator.ranks.apply(lambda own: own.model.layers[1].self_attn.forward.seen[-2:])["rank_0"]
        assert last == [(9, [0, 1, 2, 0, 1, 0, 1, 2, 3]), (3, [3, 2, 4])]
        assert_same_logits(generator, model, random_prompts(7, 50))
        assert generator.ranks.report().generation.replayed_share == 1


@pytest.mark.parametrize(
    ("family", "options", "segments"),
    [
        ("qwen3", {"split_at": ["orchestrator::attention"], "tp": 2}, 3),
        ("llama", {"split_at": "*.1.mlp.down_proj"}, 2),
        ("gemma2", {"compile": True}, 1),
    ],
)
def test_split_points_and_compilation(device, family, options, segments):
    model = tiny(family, num_key_value_heads=2, num_hidden_layers=4 if "compile" in options else 2)
    with Generator(model, device=device, strict=True, **SIZES, **options) as generator:
        assert {(bucket.segments, bucket.optimised) for bucket in generator.buckets} == {(segments, True)}
        assert_same_logits(generator, model, random_prompts(7, 50))
        assert generator.ranks.report().generation.replayed_share == 1
        counts = generator.ranks.apply(lambda _: dict(torch._dynamo.utils.counters["stats"]))["rank_0"]
        # Compiled for each layer or each bucket, the pieces around attention would be at least eight.
        assert 0 < counts["unique_graphs"] < 8 if "compile" in options else not counts


def test_eager_experts_become_breaks_in_every_bucket(device):
    model = tiny("mixtral", num_local_experts=4)
    model.set_experts_implementation("eager")
    with pytest.warns(CaptureWarning, match="nonzero"):
        generator = Generator(model, device=device, **SIZES)
    with generator:
        assert {(bucket.mode, bucket.segments) for bucket in generator.buckets} == {("breakable", 3)}
        assert_same_logits(generator, model, random_prompts(7, 50))
        assert generator.ranks.report().generation.replayed_share == 1
