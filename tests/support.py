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


class SharedRanks:
    """Ranks that load one model folder after another, since starting them costs far more than a tiny model does."""

    def __init__(self, **options):
        from orchestrator import Orchestrator

        self._options = options
        self._ranks = Orchestrator(torch.nn.Sequential(torch.nn.Linear(8, 8)), tp_plan={"0": "colwise_rep"}, **options)

    def __getattr__(self, name):
        return getattr(self._ranks, name)

    def load(self, checkpoint, dtype=None, **_):
        """What `Orchestrator(checkpoint, dtype=dtype)` would give."""
        from orchestrator_workers.protocol import messages

        checkpoint.fetch_weights()
        fleet = self.thread.fleet
        for program in list(fleet.programs.values()):
            self.thread.run(lambda program=program: fleet.forget(program))
        fleet.router.steps.clear()
        self.thread.run(lambda: fleet.ask(messages.Load(messages.Source(checkpoint.source, dtype, None, 0))))
        return self

    def generator(self, folder, **options):
        from orchestrator.tasks import generator

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(generator, "Orchestrator", self.load)
            return generator.Generator(folder, **self._options, **options)

    def close(self):
        """A `Generator` that refuses its model closes its ranks, but these must serve the next one."""

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._ranks.close()


def byte_tokenizer():
    """One token for each byte, so that many characters take several, and an end token with the id 256."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template)


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def assert_same_logits(generator, model, prompts, count=5, tolerance=1e-4):
    """Each row that the generator drew from is the one that `model` gives for the whole sequence at once."""
    done = generator.generate(prompts, max_new_tokens=count, ignore_eos=True, logits=True)
    model.set_attn_implementation("eager")  # The others leave soft-capping out.
    for prompt, one in zip(prompts, done, strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([prompt + one.token_ids[:-1]]), use_cache=False).logits[0, -count:].float()
        logits = one.logits.float().cpu()
        torch.testing.assert_close(logits, expected, rtol=0, atol=tolerance * float(expected.abs().max()))
        assert one.token_ids == logits.argmax(-1).tolist()
