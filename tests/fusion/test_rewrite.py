"""Which layers the rewrite takes over. tests/models/test_families.py checks the numbers that result."""

import pytest
import torch

from orchestrator import break_graph
from orchestrator_workers.decoder.program import DecoderProgram
from orchestrator_workers.fusion.rewrite import Fusion
from orchestrator_workers.parallel import collectives
from orchestrator_workers.parallel.group import Group
from orchestrator_workers.parallel.plan import Layout
from orchestrator_workers.parallel.shard import Shard
from orchestrator_workers.protocol.grid import Rank
from orchestrator_workers.protocol.messages import DecoderSpec, Place
from support import tiny


@pytest.fixture
def fuse(monkeypatch):
    group = Group(Rank(), Place("cpu", 1))
    monkeypatch.setattr(collectives, "_group", group)

    @torch.no_grad()
    def fuse(model):
        """The kind of stand-in of each module that has one, by name."""
        fusion = Fusion()
        DecoderProgram(Shard(model, Layout(), 0), group, fusion, DecoderSpec(2, 32, 128, 1 << 20, None))
        with fusion.applied():
            return {name: type(m.forward).__name__ for name, m in model.model.named_modules() if "forward" in vars(m)}

    return fuse


def whole_blocks(stand_ins):
    return [name for name, kind in stand_ins.items() if kind == "RotaryBlock"]


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_llama_blocks_are_fused_whole(fuse, model_type):
    blocks = dict.fromkeys(["layers.0", "layers.1"], "RotaryBlock")
    assert fuse(tiny(model_type)) == {**blocks, "embed_tokens": "partial", "norm": "Norm", "rotary_emb": "RotaryTable"}


@pytest.mark.parametrize(
    ("model_type", "changes", "blocks"),
    [
        ("granite", {"residual_multiplier": 1.001}, []),
        ("smollm3", {"no_rope_layers": [1, 0]}, ["layers.0"]),
        ("olmo", {"clip_qkv": 1e4}, []),
        ("cohere", {}, []),
        ("helium", {}, []),
        ("ministral3", {}, []),
        ("gemma", {}, []),
    ],
    ids=str,
)
def test_look_alikes_keep_their_own_attention(fuse, model_type, changes, blocks):
    stand_ins = fuse(tiny(model_type, **changes))
    assert whole_blocks(stand_ins) == blocks
    assert stand_ins["layers.1.mlp"] == "GatedFeedForward"


def test_an_activation_without_a_kernel_is_left_alone(fuse):
    assert set(fuse(tiny("llama", hidden_act="gelu")).values()) == {"partial", "Norm", "RotaryTable"}


def test_a_hook_inside_a_block_is_not_fused_away(fuse):
    model = tiny("llama")
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda module, args, out: out.clamp(max=1e4))
    assert whole_blocks(fuse(model)) == ["layers.1"]


@pytest.mark.parametrize(
    "hook",
    [
        lambda module, args, out: out * 2 if out.max() > 1e4 else out,
        lambda module, args, out: out * 2 if out[0, 0].tolist()[0] > 1e4 else out,
        lambda module, args, out: break_graph(),
    ],
)
def test_a_branch_that_was_not_taken_and_a_break_are_not_fused_away(fuse, hook):
    model = tiny("llama")
    model.model.layers[0].mlp.register_forward_hook(hook)
    assert whole_blocks(fuse(model)) == ["layers.1"]


def test_the_model_stays_the_reference_at_no_cost_in_memory(fuse):
    model, ids = tiny("qwen2"), torch.arange(9)[None]
    before, size = model(ids).logits, sum(parameter.nbytes for parameter in model.parameters())
    fuse(model)
    attention = model.model.layers[0].self_attn
    assert attention.q_proj.weight.untyped_storage() is attention.v_proj.weight.untyped_storage()
    assert sum(storage.nbytes() for storage in {p.untyped_storage() for p in model.parameters()}) == size
    torch.testing.assert_close(model(ids).logits, before)
