"""Shared by the tests. Ranks import this module too, because they inherit `sys.path`."""

import pytest
import torch


def tiny(model_type, seed=0, **changes):
    """A two-layer language model with awkward sizes, and weights large enough for a mistake to show."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "hidden_size": 96,
        "intermediate_size": 139,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 16,
        "vocab_size": 211,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | changes), dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def greedy(model, prompt, count):
    """The new tokens that `transformers` gives for one prompt."""
    ids = torch.tensor([prompt], device=model.device)
    made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return made[0, len(prompt) :].tolist()


def random_prompts(count, longest, vocabulary=211, seed=0):
    chance = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, longest + 1, (count,), generator=chance).tolist()
    return [torch.randint(vocabulary, (length,), generator=chance).tolist() for length in lengths]


def published(name):
    """The model's name, once it is in the cache. Skips the test when the Hub cannot give it."""
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"cannot get {name}: {type(error).__name__}")
    return name
