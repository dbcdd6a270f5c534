"""Which encoder layers and calls the fused kernels take over. Without a GPU, the reference stands in for them."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from transformers.models.bert.modeling_bert import BertLayer

import orchestrator
from encoders import TINY
from modules import agrees, assert_replayed, assert_same
from orchestrator import Dim
from orchestrator_workers import steps
from orchestrator_workers.fusion.rewrite import Fusion
from orchestrator_workers.kernels import ops, reference

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
TOLERANCE = 1e-2

capture = partial(orchestrator.capture, frozen=DEVICE == "cpu")


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    """Gains an item for each call of the fused operator."""
    calls, operator = [], ops.encoder_layer if DEVICE == "cuda" else reference.encoder_layer
    monkeypatch.setattr(ops, "encoder_layer", lambda *args: calls.append(None) or operator(*args))
    if DEVICE == "cpu":
        monkeypatch.setattr(steps, "has_kernels", lambda device: True)
        monkeypatch.setattr(Fusion, "fuse_linear_layers", lambda *_: None)
    return calls


def encoder(model_type="bert", attention="sdpa", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**TINY, **changes})
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 20
    return model.to(DEVICE, torch.float16).eval()


def arguments(rows=2, length=9):
    mask = torch.ones(rows, length, dtype=torch.long, device=DEVICE)
    mask[1:, length // 2 :] = 0
    return {"input_ids": torch.randint(5, 900, mask.shape, device=DEVICE), "attention_mask": mask}


def check(model, rows=2, length=9, **options):
    step = capture(model, {**arguments(rows, length), **options})
    agrees(step, model, **{**arguments(rows, length), **options}, tolerance=TOLERANCE)
    assert_replayed(step)
    return step


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert"])
def test_layers_with_the_same_arithmetic_are_fused(fused, model_type):
    model = encoder(model_type)
    step, empty = check(model), arguments()
    assert fused
    empty["attention_mask"][1] = 0
    agrees(step, model, **empty, tolerance=TOLERANCE)


@pytest.mark.parametrize("output_attentions", [False, True])
def test_spelled_out_attention_is_fused_unless_its_weights_are_wanted(fused, output_attentions):
    mask = torch.randn(2, 1, 9, 9, device=DEVICE, dtype=torch.float16)
    mask[1, :, :, 4:] = torch.finfo(mask.dtype).min
    check(encoder(attention="eager"), attention_mask=mask, output_attentions=output_attentions)
    assert bool(fused) != output_attentions


def test_padded_calls_are_fused(fused):
    model, axes = encoder(), {0: Dim("batch", [3]), 1: Dim("seq", [12])}
    step = capture(model, arguments(), dynamic={"input_ids": axes, "attention_mask": axes})
    for size in ((3, 12), (2, 7), (7, 4)):
        agrees(step, model, **arguments(*size), tolerance=TOLERANCE)
    assert_replayed(step)
    assert fused


class Clamped(BertLayer):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs).clamp(max=1e4)


class Counting(BertLayer):
    def forward(self, *args, **kwargs):
        self.count += 1
        return super().forward(*args, **kwargs)


def miscount_heads(layer):
    layer.attention.self.num_attention_heads = 1
    layer.attention.self.scaling = TINY["hidden_size"] ** -0.5


@pytest.mark.parametrize(
    "alter",
    [
        lambda layer: setattr(layer, "__class__", Clamped),
        lambda layer: setattr(layer.attention.self, "scaling", layer.attention.self.scaling * 1.0001),
        lambda layer: setattr(layer.intermediate, "intermediate_act_fn", nn.GELU("tanh")),
        lambda layer: layer.output.dense.register_forward_hook(lambda *_: None),
        lambda layer: layer.output.dense.register_parameter("bias", None),
        miscount_heads,
    ],
    ids=["clamp", "scale", "activation", "hook", "no bias", "heads"],
)
def test_look_alikes_run_their_own_forward(fused, alter):
    model = encoder(num_hidden_layers=1)
    alter(model.encoder.layer[0])
    check(model)
    assert not fused


def test_a_layer_keeps_its_effects(fused):
    model = encoder(num_hidden_layers=1)
    (layer,) = model.encoder.layer
    layer.__class__, layer.count = Counting, nn.Buffer(torch.zeros((), device=DEVICE))
    capture(model, arguments())(**arguments())
    assert layer.count == 1
    assert not fused


def test_calls_that_the_kernels_do_not_cover(fused):
    check(encoder(), rows=60, length=40)
    check(encoder(max_position_embeddings=200), rows=1, length=200)
    check(encoder(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0).train())
    with torch.autocast(DEVICE, torch.float16):
        check(encoder())
    assert not fused


@torch.no_grad()
def test_a_graph_follows_the_weights_and_the_structure(fused):
    model, given = encoder(), arguments()
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    step = check(model)
    assert fused
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]
    for parameter in model.encoder.parameters():
        parameter.data.copy_(parameter.roll(1, 0))
    assert_same(step(**given), model(**given), TOLERANCE)

    fused.clear()
    for layer in model.encoder.layer:
        layer.intermediate.intermediate_act_fn = nn.ReLU()
    for _ in range(3):
        assert_same(step(**given), model(**given), TOLERANCE)
    assert not fused
    for layer in model.encoder.layer:
        layer.intermediate.intermediate_act_fn = nn.GELU()
        layer.output.dense = nn.Linear(layer.output.dense.in_features, 32, device=DEVICE, dtype=torch.float16).eval()
    model.eval()
    for _ in range(3):
        assert_same(step(**given), model(**given), TOLERANCE)
    assert fused


@pytest.mark.gpu
def test_a_rank_keeps_the_fused_plan():
    model, given = encoder(), arguments()
    with orchestrator.Orchestrator(model, device="cuda") as ranks, torch.no_grad():
        step = ranks.capture(arguments(), strict=True)
        assert_same(step(**given), model(**given), TOLERANCE)
        assert_replayed(step)
        assert all(bucket.optimised for bucket in step.buckets)
