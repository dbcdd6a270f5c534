"""Published models, unchanged. A GPU gets their shapes with random weights, so that it needs no download."""

import pytest
import torch
import transformers

from encoders import MINILM
from modules import agrees, assert_replayed, assert_same
from orchestrator import Dim, Orchestrator, capture
from support import published

WHISPER = {"d_model": 384, "encoder_layers": 4, "encoder_attention_heads": 6, "encoder_ffn_dim": 1536}
# The class, and how the published shape differs from the default config.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("BertModel", MINILM),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("BertForSequenceClassification", {**MINILM, "num_labels": 1}),
    "google-t5/t5-small": ("T5EncoderModel", {}),
    "microsoft/resnet-50": ("ResNetForImageClassification", {"num_labels": 1000}),
    "google/vit-base-patch16-224": ("ViTForImageClassification", {"num_labels": 1000}),
    "openai/whisper-tiny": ("WhisperForConditionalGeneration", WHISPER),
}


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.hub), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def load(name, device):
    torch.manual_seed(0)
    kind, shape = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    model = kind.from_pretrained(published(name)) if device == "cpu" else kind(kind.config_class(**shape))
    return model.to(device).eval()


def tolerance(device):
    return 1e-4 if device == "cpu" else 1e-2


@pytest.mark.parametrize("name", list(MODELS)[:3])
def test_text_models_pad_in_both_dimensions(name, device):
    def arguments(rows, length):
        mask = torch.ones(rows, length, dtype=torch.long, device=device)
        mask[1:, length // 2 :] = 0
        return {"input_ids": torch.randint(1000, 9000, mask.shape, device=device), "attention_mask": mask}

    model, axes = load(name, device), {0: Dim("batch", [3]), 1: Dim("seq", [12])}
    step = capture(model, arguments(2, 9), dynamic={"input_ids": axes, "attention_mask": axes})
    for size in ((3, 12), (2, 7), (7, 4)):
        agrees(step, model, **arguments(*size), tolerance=1e-4)
    assert_replayed(step)


@pytest.mark.parametrize("name", list(MODELS)[3:5])
def test_image_models(name, device):
    model, rows = load(name, device), 2 if device == "cuda" or "resnet" in name else 1
    step = capture(model, (torch.randn(1, 3, 224, 224, device=device),), batch=[rows])
    agrees(step, model, torch.randn(rows + 1, 3, 224, 224, device=device), tolerance=tolerance(device))
    assert_replayed(step)


def test_the_whisper_encoder_on_a_rank(device):
    name = "openai/whisper-tiny"
    model, (example, audio) = load(name, device), torch.randn(2, 1, 80, 3000, device=device)
    with Orchestrator(name if device == "cpu" else model, device=device) as ranks, torch.no_grad():
        step = ranks.capture((example,), method="model.encoder")
        assert_same(step(audio), model.model.encoder(audio), 1e-3 if device == "cpu" else 1e-2)
        assert_replayed(step)
