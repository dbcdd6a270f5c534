"""Times `Generator.generate` beside `transformers` in one run, and checks the tokens that it times.

python tests/benchmarks/generate.py [--model NAME_OR_FOLDER] [--work 1x128x128 256xmixed] [--layouts 1x1 2x1]

A work is requests x prompt tokens x new tokens. "mixed" draws both lengths from 100 to 1,024, and only continuous
batching competes there: a padded batch would read its whole cache on every step. Work that only Generator does may
end in "-sampled".
"""

import argparse
import multiprocessing
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

import torch
from contenders import ON_GPU, PEERS, ours
from transformers import AutoConfig, AutoModelForCausalLM, logging

SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.95}
SHAPE = Path(__file__).parents[2] / "launch/models/qwen3-0.6b"


def requests_of(work):
    count, *lengths = work.removesuffix("-sampled").split("x", 1)
    chance = random.Random(0)
    sizes = [
        [chance.randint(100, 1024) for _ in range(2)] if lengths == ["mixed"] else list(map(int, lengths[0].split("x")))
        for _ in range(int(count))
    ]
    return [chance.choices(range(100, 10_000), k=prompt) for prompt, _ in sizes], [new for _, new in sizes]


def timed(run, most_s=0.0):
    """The median seconds of as many runs as fit in `most_s`, and the last result."""
    seconds = []
    while not seconds or (sum(seconds) < most_s and len(seconds) < 9):
        start = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def share(*given):
    global turn, all_warm
    turn, all_warm = given


@torch.no_grad()
def compete(name, contender, options):
    """On a GPU's host all warm up at once, since compiling needs one core. They are timed one at a time."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    works, rows = {work: requests_of(work) for work in options.work}, {}
    with ExitStack() as stack:
        try:
            stack.enter_context(nullcontext() if ON_GPU else turn)
            generate, check, note = stack.enter_context(contender(options))
            calls = {work: partial(generate, **SAMPLING) if "sampled" in work else generate for work in works}
            first_s = {}
            for work, (prompts, counts) in works.items():
                # A peer's graphs must meet their real size. The others are warm after a few tokens.
                whole = name.endswith(("compile", "graphs")) and "mixed" not in work
                first_s[work], _ = timed(partial(calls[work], prompts, counts if whole else [4] * len(counts)))
        finally:
            if ON_GPU:
                all_warm.wait()
        stack.enter_context(turn if ON_GPU else nullcontext())
        for work, (prompts, counts) in works.items():
            seconds, made = timed(partial(calls[work], prompts, counts), 1 if ON_GPU else 5)
            shorter = [[1] * len(counts), [count // 2 for count in counts]] if note else []
            parts_s = [timed(partial(calls[work], prompts, own), 0.3)[0] for own in shorter]
            assert made is None or list(map(len, made)) == counts
            worst = check(prompts, made) if made and "sampled" not in work else 0
            assert worst < 0.5, f"a token is {worst:.2f} deviations below eager's best"
            rows[work] = first_s[work], seconds, parts_s, made is not None
            print(f"{name}, {Path(options.model).name}, {work}: {seconds:.4f} s {parts_s} {note}", file=sys.stderr)
    return note, rows


def copy_bandwidth():
    """Bytes a second, counting those read and those written."""
    source = torch.empty(1 << 31, dtype=torch.uint8, device="cuda" if ON_GPU else "cpu").fill_(1)
    target, wait = source.clone(), torch.cuda.synchronize if ON_GPU else int
    repeats = 20 if ON_GPU else 1
    return 2 * repeats * source.nbytes / timed(lambda: ([target.copy_(source) for _ in range(repeats)], wait()), 0.2)[0]


def decode_bytes(source, prompts, counts):
    """What the steps after each first token must read: the weights once a step, and each request's keys and values."""
    config = AutoConfig.from_pretrained(source)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    looked_up = 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.numel()
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    token = 2 * config.num_hidden_layers * getattr(config, "num_key_value_heads", heads) * width
    cached = sum(sum(range(len(p) + 1, len(p) + n)) for p, n in zip(prompts, counts, strict=True))
    return 2 * ((model.num_parameters() - looked_up) * (max(counts) - 1) + token * cached)


def show(model, works, results, bandwidth):
    machine = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU cores"
    print(f"{model} on {machine}, which copies {bandwidth / 1e9:.0f} GB/s")
    print(*(f"{name}: {note}" for name, note, _ in results if note), sep="\n")
    print(f"{'':<47} first s  ms a step   tokens/s  x best peer  prompt ms  decode of bandwidth")
    for work in works:
        rows, (prompts, counts) = {name: own[work] for name, _, own in results if work in own}, requests_of(work)
        best_s = min((row[1] for name, row in rows.items() if name.startswith("transformers")), default=float("nan"))
        for name, (first_s, seconds, parts_s, finished) in rows.items():
            line = f"{work:<18} {name:<28} {first_s:>7.1f} {seconds / max(counts) * 1e3:>10.3f}"
            line += f" {sum(counts) / seconds:>10.0f} {best_s / seconds:>12.2f}"
            if parts_s:  # The second halves of the outputs have no prompt's work in them.
                prompt_s, half_s = parts_s
                whole, half = (decode_bytes(model, prompts, [n // by for n in counts]) for by in (1, 2))
                line += f" {prompt_s * 1e3:>10.1f} {(whole - half) / (seconds - half_s) / bandwidth:>20.0%}"
            print(line if finished else f"{line}  (not finished, so slower than this)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=str(SHAPE) if ON_GPU else "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", nargs="+", default=["1x128x128"])
    parser.add_argument("--layouts", nargs="+", default=["1x1"], help="tp x dp")
    parser.add_argument("--peers", nargs="*", default=["eager", "compile"], choices=PEERS)
    parser.add_argument("--alone", nargs="+", default=[], help="more work, for Generator alone")
    parser.add_argument("--restart", action="store_true", help="also time a second start, with the caches warm")
    parser.add_argument("--cache-tokens", type=int, help="for Generator and for continuous batching")
    parser.add_argument("--patience-s", type=float, default=12, help="for continuous batching")
    options, entries = parser.parse_args(), []

    def enter(name, contender, work):
        entries.append((name, contender, argparse.Namespace(**vars(options) | {"work": work})))

    for layout in options.layouts:
        enter(f"Generator {layout}", partial(ours, layout), options.work + options.alone)
    for peer in options.peers:
        works = [work for work in options.work if "mixed" not in work or "batching" in peer]
        # Each compiled shape gets a process, so that it starts cold and is compiled for that shape alone.
        for own in [[work] for work in works] if peer == "compile" else [works]:
            enter(f"transformers {peer}", PEERS[peer], own)
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(len(entries), context, share, (context.Lock(), context.Barrier(len(entries)))) as pool:
        runs = [(name, pool.submit(compete, name, contender, own)) for name, contender, own in entries]
    done = [(name, *run.result()) for name, run in runs if not run.exception()]
    show(options.model, options.work + options.alone, done, copy_bandwidth())
    for _, run in runs:
        run.result()


if __name__ == "__main__":
    main()
