"""Model families against `transformers`: the logits of every step, whole and split."""

import pytest
import torch
import transformers

from orchestrator import Generator, UsageError
from shrink import random_model, tiny_config
from support import SharedRanks, assert_same_logits, random_prompts, saved, tiny

PROMPTS = [[3], *random_prompts(2, 30), list(range(70))]
WINDOW = {"sliding_window": 12}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 80}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


def long_rope(original):
    factors = {"short_factor": [1.0 + i / 8 for i in range(8)], "long_factor": [4.0] * 8}
    limit = {"original_max_position_embeddings": original}
    return rope("longrope", **factors, **limit) | limit


SCALED = {"factor": 16.0, "original_max_position_embeddings": 32}
ROPE_BY_LAYER = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama, biases and tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama, one KV head": ("llama", {"num_key_value_heads": 1}),
    "llama, llama3 rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED)),
    "llama, yarn": ("llama", rope("yarn", **SCALED)),
    "llama, dynamic rope": ("llama", rope("dynamic", factor=4.0) | {"max_position_embeddings": 80}),
    "llama, linear rope": ("llama", rope("linear", factor=4.0)),
    "mistral": ("mistral", WINDOW),
    "qwen2": ("qwen2", MIXED | {"use_sliding_window": True}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3, biases, yarn and a window": (
        "qwen3",
        MIXED | rope("yarn", **SCALED) | {"use_sliding_window": True, "attention_bias": True},
    ),
    "gemma2": ("gemma2", MIXED | {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", MIXED | {"query_pre_attn_scalar": 20}),
    "gemma3, scaled rope and soft-capping": (
        "gemma3_text",
        MIXED | {"rope_parameters": ROPE_BY_LAYER, "final_logit_softcapping": 2.0},
    ),
    "phi3, partial rope and tied": ("phi3", rope("default", partial_rotary_factor=0.5) | {"tie_word_embeddings": True}),
    "phi3": ("phi3", WINDOW | long_rope(80)),
    "olmo2": ("olmo2", {}),
    "olmo2, biases": ("olmo2", {"attention_bias": True}),
    "gpt_neox, sequential": ("gpt_neox", {"num_key_value_heads": 6, "use_parallel_residual": False}),
    "gpt_neox": ("gpt_neox", {"num_key_value_heads": 6}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "mixtral": ("mixtral", EXPERTS | WINDOW | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 4, "moe_intermediate_size": 40}),
    "qwen3_moe, a dense layer": (
        "qwen3_moe",
        EXPERTS | {"num_experts": 4, "moe_intermediate_size": 40, "mlp_only_layers": [0], "norm_topk_prob": True},
    ),
}
# These name their layers as Llama does. Some differ only at late positions, or for large values.
LOOK_ALIKES = {
    "granite": ("granite", {"residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 2.0}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "olmo": ("olmo", {"clip_qkv": 2.5}),
    "cohere": ("cohere", {"use_qk_norm": False}),
    "cohere, a norm for each head": ("cohere", {"use_qk_norm": True}),
    "helium": ("helium", {}),
    "ministral3": (
        "ministral3",
        rope("yarn", llama_4_scaling_beta=0.5, **SCALED | {"original_max_position_embeddings": 64, "factor": 8.0}),
    ),
}
# Its feed-forward blocks are of one class, and only some of them can be split.
GEMMA3N = MIXED | {
    "activation_sparsity_pattern": [0.95, 0.0],
    "num_kv_shared_layers": 0,
    "vocab_size_per_layer_input": 211,
    "hidden_size_per_layer_input": 8,
}
CASES = FAMILIES | LOOK_ALIKES | {"gemma3n": ("gemma3n_text", GEMMA3N)}
SIZES = {"max_batch": 2, "max_prefill_tokens": 32}


@pytest.fixture(scope="module", params=[1, 2], ids="tp={}".format)
def ranks(request, device):
    with SharedRanks(tp=request.param, device=device) as ranks:
        yield ranks


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_those_of_transformers(ranks, case, device, tmp_path):
    model_type, changes = CASES[case]
    model = tiny(model_type, **changes)
    generator = ranks.generator(saved(model, tmp_path), **SIZES)
    assert_same_logits(generator, model, PROMPTS)
    # On a GPU, torch's grouped matrix product reads its offsets on the host unless it is in bfloat16.
    if device == "cpu" or "num_experts_per_tok" not in changes:
        assert [bucket.reason for bucket in generator.buckets] == [None] * 3
        assert all(bucket.optimised for bucket in generator.buckets) or model_type == "gpt2"


@pytest.mark.filterwarnings("ignore:.*forced_eos_token_id")
@pytest.mark.parametrize("model_type", ["gpt_neo", "gptj", "openai-gpt", "xglm", "bart", "opt", "stablelm"])
def test_older_attention_and_our_own_plans_match_too(ranks, model_type, tmp_path):
    model = random_model(tiny_config(model_type))
    assert_same_logits(ranks.generator(saved(model, tmp_path), **SIZES), model, PROMPTS)


def test_a_narrow_type_stays_close(ranks, tmp_path):
    model = tiny("qwen3").bfloat16()
    generator = ranks.generator(saved(model, tmp_path), **SIZES)
    assert generator.generate([[1]], max_new_tokens=1, logits=True)[0].logits.dtype == torch.bfloat16
    assert_same_logits(generator, model.float(), PROMPTS, tolerance=0.05)
    assert [(bucket.mode, bucket.optimised) for bucket in generator.buckets] == [("full", True)] * 3


def test_long_rope_ends_the_context_where_it_would_switch(ranks, tmp_path):
    generator = ranks.generator(saved(tiny("phi3", **long_rope(40)), tmp_path), **SIZES)
    assert len(generator.generate([[1] * 30], max_new_tokens=20)[0].token_ids) == 10


def test_a_model_that_counts_positions_its_own_way_is_refused():
    model = tiny("gpt2")
    model.transformer.wpe.register_forward_pre_hook(lambda _, given: torch.arange(given[0].shape[1])[None])
    with pytest.raises(UsageError, match="its logits are off"):
        Generator(model, device="cpu", **SIZES)


def test_a_window_that_only_the_cache_of_transformers_applies_is_refused(ranks, tmp_path):
    with pytest.raises(UsageError, match="It can run with context=12"):
        ranks.generator(saved(tiny("llama", **WINDOW), tmp_path), **SIZES)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("t5", {}, "no decoder-only language model"),
        ("bert", {}, "bidirectional attention"),
        ("roberta", {"is_decoder": True}, "where the padding tokens are"),
        ("mamba", {}, "recurrent state|linear_attention"),
        ("bloom", {}, "does not let us replace"),
        ("gpt_oss", {}, "attention sinks"),
        ("llama4_text", {}, "chunked_attention"),
        ("llama", {"head_dim": 512}, "heads wider than 256"),
        ("deepseek_v3", {"num_hidden_layers": 1}, "values of another width"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised"),
    ],
    ids=str,
)
def test_what_the_structure_shows_is_refused_before_a_rank_starts(model_type, changes, message, tmp_path):
    transformers.AutoConfig.for_model(model_type, **changes).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=message) as caught:
        Generator(tmp_path, device="cpu")
    assert caught.value.rank is None and "\n" not in str(caught.value)
