"""Which slice of each parameter each rank holds."""

import pytest
import torch
from torch import nn

from orchestrator import UsageError
from orchestrator_workers.parallel.plan import Cut, lay_out, split, split_heads
from support import tiny

MLP = nn.ModuleDict({"up": nn.Linear(4, 7), "norm": nn.LayerNorm(7), "down": nn.Linear(7, 4)})


def spans(layout, name):
    return [cut.spans for cut in layout.cuts[name]]


def test_a_width_is_split_as_evenly_as_can_be():
    assert split(8, 3) == [(0, 3), (3, 6), (6, 8)]


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (8, 8), (8, 1), (14, 2), (12, 4)])
def test_each_query_head_is_on_one_rank_with_its_kv_head(heads, kv_heads):
    for tp in range(1, heads + 1):
        shares = split_heads(heads, kv_heads, tp)
        assert len(shares) == tp
        assert [head for queries, _ in shares for head in range(*queries)] == list(range(heads))
        for queries, kvs in shares:
            assert sorted({head // (heads // kv_heads) for head in range(*queries)}) == list(range(*kvs)) != []


def test_a_users_plan_cuts_weights_and_counts_a_summed_bias_once():
    layout = lay_out(MLP, {"up": "colwise", "down": "rowwise"}, 2)
    assert layout.cuts == {
        "up.weight": [Cut(0, ((0, 4),)), Cut(0, ((4, 7),))],
        "up.bias": [Cut(0, ((0, 4),)), Cut(0, ((4, 7),))],
        "down.weight": [Cut(1, ((0, 4),)), Cut(1, ((4, 7),))],
        "down.bias": [Cut(), Cut(zero=True)],
    }


def test_kv_heads_are_replicated_when_ranks_outnumber_them():
    layout = lay_out(tiny("llama"), None, 4)
    attention = "model.layers.0.self_attn"
    assert spans(layout, f"{attention}.q_proj.weight") == [((0, 16),), ((16, 32),), ((32, 64),), ((64, 96),)]
    assert spans(layout, f"{attention}.k_proj.weight") == [((0, 16),), ((0, 16),), ((16, 32),), ((32, 48),)]
    assert layout.attributes[attention, "num_key_value_groups"] == [1, 1, 2, 2]


def test_gpt2_takes_its_heads_from_each_third_of_one_matrix():
    layout = lay_out(tiny("gpt2"), None, 4)
    assert layout.cuts["transformer.h.0.attn.c_attn.weight"][2] == Cut(1, ((64, 80), (160, 176), (256, 272)))
    assert layout.cuts["transformer.h.0.attn.c_proj.weight"][2] == Cut(0, ((64, 80),))


def test_each_expert_is_split_in_whole_groups_of_eight():
    layout, experts = lay_out(tiny("mixtral", intermediate_size=40), None, 2), "model.layers.0.mlp.experts"
    assert spans(layout, f"{experts}.gate_up_proj") == [((0, 24), (40, 64)), ((24, 40), (64, 80))]
    assert spans(layout, f"{experts}.down_proj") == [((0, 24),), ((24, 40),)]


def test_latent_attention_is_split_by_heads_though_its_projections_differ_in_width():
    sizes = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
    with torch.device("meta"):
        model = tiny("deepseek_v3", num_key_value_heads=6, **sizes)
    styles = {"q_b_proj": "colwise", "kv_b_proj": "colwise", "o_proj": "rowwise"}
    layout = lay_out(model, {f"model.layers.*.self_attn.{name}": style for name, style in styles.items()}, 2)
    assert layout.attributes["model.layers.0.self_attn", "num_key_value_groups"] == [1, 1]
    assert spans(layout, "model.layers.0.self_attn.kv_b_proj.weight") == [((0, 72),), ((72, 144),)]


@pytest.mark.parametrize(
    ("plan", "tp", "message"),
    [
        (None, 2, "needs a plan"),
        ({"upp": "colwise"}, 2, "no such module"),
        ({"upp": "colwise"}, 1, "no such module"),
        ({"up": "columns"}, 2, "which is none of"),
        ({"norm": "colwise"}, 2, "not a plain linear"),
    ],
    ids=str,
)
def test_a_plan_that_cannot_work_is_refused(plan, tp, message):
    with pytest.raises(UsageError, match=message):
        lay_out(MLP, plan, tp)
