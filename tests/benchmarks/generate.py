"""Times `Generator.generate` beside `transformers` in one run, and checks the tokens that it times.

python tests/benchmarks/generate.py [--model NAME_OR_FOLDER] [--batch 1 8] [--layouts 1x1 2x1]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, logging

from orchestrator import Generator

PROMPT_TOKENS = NEW_TOKENS = 128
SHAPE = Path(__file__).parents[2] / "launch/models/qwen3-0.6b"


def timed(run, repeats):
    start = time.perf_counter()
    run()
    first_s, seconds = time.perf_counter() - start, []
    for _ in range(repeats):
        start = time.perf_counter()
        tokens = run()
        seconds.append(time.perf_counter() - start)
    return first_s, statistics.median(seconds) / NEW_TOKENS * 1e3, tokens


def shortfall(model, prompts, tokens):
    """How far below eager's best logit a chosen token ever is, in standard deviations of the logits.

    Greedy runs in bfloat16 part ways at a near tie, so each is judged on its own continuation. A wrong token is off by
    several deviations.
    """
    chosen = torch.tensor(tokens, device=model.device)
    assert chosen.shape == (len(prompts), NEW_TOKENS)
    logits = model(torch.cat([prompts, chosen[:, :-1]], 1), logits_to_keep=NEW_TOKENS).logits.float()
    worst = ((logits.amax(-1) - logits.gather(-1, chosen[..., None])[..., 0]) / logits.std(-1)).max().item()
    assert worst < 0.5, f"a token is {worst:.2f} deviations below eager's best"
    return worst


@torch.no_grad()
def main():
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=str(SHAPE) if on_gpu else "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--layouts", nargs="+", default=["1x1"] if on_gpu else ["1x1", "2x1"], help="tp x dp")
    parser.add_argument("--peers", nargs="*", default=["eager", "compile"], choices=["eager", "compile"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    device, source = "cuda" if on_gpu else "cpu", arguments.model
    if Path(source).is_dir() and not list(Path(source).glob("*.safetensors")):
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source), dtype=torch.bfloat16).eval()
        folder = tempfile.TemporaryDirectory()
        model.save_pretrained(source := folder.name)
    else:
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).to(device)
    model.generation_config.eos_token_id = None
    prompts = {batch: torch.randint(100, 10_000, (batch, PROMPT_TOKENS), device=device) for batch in arguments.batch}

    rows = {batch: {} for batch in prompts}
    for layout in arguments.layouts:
        tp, dp = map(int, layout.split("x"))
        start = time.perf_counter()
        with Generator(source, tp=tp, dp=dp, dtype="bfloat16", strict=True) as generator:
            start_s = time.perf_counter() - start
            for batch, ids in prompts.items():

                def ours(generator=generator, ids=ids.tolist()):  # noqa: B008
                    return [c.token_ids for c in generator.generate(ids, max_new_tokens=NEW_TOKENS, ignore_eos=True)]

                rows[batch][f"Generator tp={tp} dp={dp}"] = start_s, *timed(ours, arguments.repeats)[1:]
            report = generator.ranks.report()
            assert report.generation.replayed_share == 1
            print(f"tp={tp} dp={dp}: {report.ranks[0].graphs} graphs captured in {report.ranks[0].capture_s:.1f} s")

    from transformers import CompileConfig

    compiled = CompileConfig(mode="reduce-overhead" if on_gpu else "default")
    compiled._compile_all_devices = True
    modes = {"eager": {}, "compile": {"cache_implementation": "static", "compile_config": compiled}}
    for batch, ids in prompts.items():
        for peer in arguments.peers:

            def theirs(ids=ids, options=modes[peer]):
                mask = torch.ones_like(ids)
                made = model.generate(ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False, **options)
                return made[:, PROMPT_TOKENS:].tolist()

            repeats = 1 if on_gpu and peer == "eager" else arguments.repeats  # It is ten times slower than the other.
            rows[batch][f"transformers {peer}"] = timed(theirs, repeats)

    print(f"{arguments.model} on {torch.cuda.get_device_name() if on_gpu else f'{torch.get_num_threads()} CPU cores'}")
    print(f"{'batch':>5} {'':<24} {'start s':>8} {'ms a step':>10} {'x best peer':>12} {'shortfall':>10}")
    for batch, results in rows.items():
        best = min(
            (ms for name, (_, ms, _) in results.items() if name.startswith("transformers")), default=float("nan")
        )
        for name, (start_s, ms, tokens) in results.items():
            worst = shortfall(model, prompts[batch], tokens)
            print(f"{batch:>5} {name:<24} {start_s:>8.1f} {ms:>10.3f} {best / ms:>12.2f} {worst:>10.3f}")


if __name__ == "__main__":
    main()
