"""Shows where a GPU's time goes in `Generator.generate`, kernel by kernel.

python tests/benchmarks/timeline.py [--model NAME_OR_FOLDER] [--work 1x128x128 32x128x1]

Kernels overlap, so each is charged from the end of the one before it to its own end. Long waits are left out,
because profiling adds its own. A work is as in generate.py.
"""

import argparse
import json
import re
import tempfile
import time
from collections import defaultdict
from functools import partial

import torch
from contenders import start_generator
from generate import SAMPLING, SHAPE, requests_of

LONGEST_WAIT_US = 20


def start(model):
    torch.profiler.running = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    torch.profiler.running.start()


def stop(model):
    torch.profiler.running.stop()
    with tempfile.NamedTemporaryFile() as file:
        torch.profiler.running.export_chrome_trace(file.name)
        with open(file.name) as trace:
            events = json.load(trace)["traceEvents"]
    return [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]


def label(event):
    name = re.sub(r"void |at::native::|\(anonymous namespace\)::", "", event["name"])
    return f"{name[:56]} {'x'.join(map(str, event['args'].get('grid', ())))}"


def show(work, events, seconds, steps):
    charges, events = defaultdict(list), sorted(events, key=lambda event: event["ts"])
    now, before = events[0]["ts"], ""
    for event in events:
        if event["ts"] - now > LONGEST_WAIT_US:
            now = event["ts"]
        end = max(now, event["ts"] + event["dur"])
        # One kernel can serve two places in a layer, and what precedes it tells them apart.
        charges[label(event), before].append(end - now)
        now, before = end, event["name"][:12]
    print(f"\n{work}: {seconds * 1e3:.2f} ms unprofiled, {sum(map(sum, charges.values())) / 1e3:.2f} ms in kernels")
    print(f"{'kernel and grid':<70} {'after':<12} {'calls':>6} {'us a call':>10} {'us a step':>10}")
    for (name, before), times in sorted(charges.items(), key=lambda item: -sum(item[1]))[:20]:
        print(f"{name:<70} {before:<12} {len(times):>6} {sum(times) / len(times):>10.1f} {sum(times) / steps:>10.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=str(SHAPE))
    parser.add_argument("--work", nargs="+", default=["1x128x128"])
    options = parser.parse_args()
    with start_generator(options.model) as generator:
        for work in options.work:
            (prompts, counts), settings = requests_of(work), SAMPLING if "sampled" in work else {}
            generate = partial(generator.generate, prompts, max_new_tokens=counts, ignore_eos=True, **settings)
            generate()
            began = time.perf_counter()
            generate()
            seconds = time.perf_counter() - began
            generator.ranks.apply(start)
            generate()
            (events,) = generator.ranks.apply(stop).values()
            show(work, events, seconds, max(counts))


if __name__ == "__main__":
    main()
