"""The ways to generate that generate.py compares. Each runs in a process of its own."""

import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, CompileConfig, ContinuousBatchingConfig, GenerationConfig

from orchestrator import Generator

ON_GPU = torch.cuda.device_count() > 0


def is_shape(source):
    return Path(source).is_dir() and not any(Path(source).glob("*.safetensors"))


def start_generator(model, **options):
    return Generator(model, random_weights=is_shape(model), dtype="bfloat16", spare=False, **options)


def shortfall(model, prompts, made):
    """How far below eager's best logit a chosen token ever is, in standard deviations of the logits.

    Greedy runs in bfloat16 part ways at a near tie, so each is judged on its own continuation. A wrong token is off by
    several deviations.
    """
    worst = 0.0
    for prompt, tokens in list(zip(prompts, made, strict=True))[:: max(1, len(prompts) // 4)]:
        ids = torch.tensor([prompt + tokens], device=model.device)
        logits = model(ids[:, :-1], logits_to_keep=len(tokens), use_cache=False).logits[0].float()
        chosen = logits.gather(-1, ids[0, len(prompt) :, None])[:, 0]
        worst = max(worst, ((logits.amax(-1) - chosen) / logits.std(-1)).max().item())
    return worst


@contextmanager
def ours(layout, options):
    """Like the others, gives `generate(prompts, counts)`, a check of what it made, and a note on the start."""
    tp, dp = map(int, layout.split("x"))
    start = partial(start_generator, options.model, tp=tp, dp=dp, cache_tokens=options.cache_tokens, strict=True)
    starts_s = []
    if options.restart:
        with start() as generator:
            starts_s.append(generator.ranks.report().ranks[0].capture_s)
    with start() as generator:

        def generate(prompts, counts, **settings):
            return [
                c.token_ids for c in generator.generate(prompts, max_new_tokens=counts, ignore_eos=True, **settings)
            ]

        def check(prompts, made):
            assert generator.ranks.report().generation.replayed_share == 1
            return max(generator.ranks.apply(partial(shortfall, prompts=prompts, made=made)).values())

        rank = generator.ranks.report().ranks[0]
        times = ", then ".join(f"{seconds:.1f} s" for seconds in (*starts_s, rank.capture_s))
        yield generate, check, f"{times} from loaded weights to {rank.graphs} verified graphs"


def load(options):
    device = "cuda" if ON_GPU else "cpu"
    if is_shape(options.model):
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=torch.bfloat16)
    else:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    model.generation_config = GenerationConfig()
    return model.eval()


@contextmanager
def padded_batch(compiled, options):
    model, config = load(options), CompileConfig(mode="reduce-overhead" if ON_GPU else "default")
    config._compile_all_devices = True
    mode = {"cache_implementation": "static", "compile_config": config} if compiled else {}

    def generate(prompts, counts):
        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
        made = model.generate(ids, attention_mask=(ids != 0).long(), max_new_tokens=max(counts), **mode)
        return [row[:count] for row, count in zip(made[:, longest:].tolist(), counts, strict=True)]

    yield generate, partial(shortfall, model), ""


@contextmanager
def continuous_batching(graphs, options):
    """It gives up after `patience_s`, and returns None."""
    model, judge = load(options), []
    model.generation_config.eos_token_id = -1
    blocks = (options.cache_tokens or 1 << 14) // 256
    config = ContinuousBatchingConfig(
        num_blocks=blocks, max_batch_tokens=2048, allow_block_sharing=False, use_cuda_graph=graphs
    )
    attention = model.config._attn_implementation
    manager = model.init_continuous_batching(model.generation_config, config)
    manager.start()

    def generate(prompts, counts):
        deadline, made = time.perf_counter() + options.patience_s, {}
        names = [manager.add_request(p, max_new_tokens=n) for p, n in zip(prompts, counts, strict=True)]
        while len(made) < len(names):
            if time.perf_counter() > deadline:
                for name in names:
                    manager.cancel_request(name)
                return None
            assert manager.is_running()
            if (result := manager.get_result(timeout=0.1)) and result.is_finished() and result.request_id in names:
                made[result.request_id] = result.generated_tokens
        return [made[name] for name in names]

    def check(prompts, made):
        if not judge:
            torch.manual_seed(0)
            judge.append(load(options))
            judge[0].set_attn_implementation(attention)
        return shortfall(judge[0], prompts, made)

    try:
        yield generate, check, ""
    finally:
        manager.stop(block=True, timeout=1)


PEERS = {
    "eager": partial(padded_batch, False),
    "compile": partial(padded_batch, True),
    "batching": partial(continuous_batching, False),
    "batching-graphs": partial(continuous_batching, True),
}
