"""Published models give the greedy tokens of `transformers`, on every layout."""

import pytest
import torch
import transformers

from orchestrator import Generator
from support import greedy, published

pytestmark = pytest.mark.hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 8
STORY = "The lighthouse keeper climbed the stairs each night, counted the ships and wrote their names in a book. "
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
PROMPTS = [
    "Hello",
    STORY * 2 + "One night",
    "def fibonacci(n):",
    "The three primary colours are",
    "Übermorgen fährt der Zug nach",
    STORY,
    "1, 2, 3, 4,",
]


@pytest.fixture(scope="module", params=[SMOL, "openai-community/gpt2"])
def reference(request):
    name = published(request.param)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts, ids = list(PROMPTS), tokenizer(PROMPTS)["input_ids"]
    if tokenizer.chat_template:
        prompts.append(CHAT)
        ids.append(tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"])
    tokens = [greedy(model, one, NEW_TOKENS) for one in ids]
    whole_bytes = sum(parameter.nbytes for parameter in model.parameters())
    return name, prompts, tokens, tokenizer.batch_decode(tokens, skip_special_tokens=True), whole_bytes


@pytest.mark.parametrize(("tp", "dp"), [(1, 1), (2, 1), (1, 2), (3, 1), (2, 2)])
def test_greedy_tokens_equal_those_of_transformers(reference, tp, dp):
    name, prompts, tokens, texts, whole_bytes = reference
    with Generator(name, tp=tp, dp=dp, device="cpu", dtype="float32", max_batch=2, max_prefill_tokens=32) as generator:
        done = generator.generate(prompts, max_new_tokens=NEW_TOKENS)
        buckets, report = generator.buckets, generator.ranks.report()
        assert max(len(generator.tokenizer.encode(prompt)) for prompt in PROMPTS) > 32
    assert [one.token_ids for one in done] == tokens
    assert [one.text for one in done] == texts
    assert [(bucket.mode, bucket.optimised) for bucket in buckets] == [("full", True)] * 3
    assert report.generation.replayed_share == 1
    assert [rank.graphs for rank in report.ranks] == [3] * tp * dp
    assert max(rank.weight_bytes for rank in report.ranks) < 1.1 * whole_bytes / tp
    if name == SMOL:
        assert (done[-1].text, done[-1].finish_reason) == ("The capital of France is Paris.", "stop")
