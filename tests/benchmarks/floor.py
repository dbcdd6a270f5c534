"""Times a CPU decode step at batch 1 beside the least it could take: reading as many bytes as the weights hold.

python tests/benchmarks/floor.py [--model NAME_OR_FOLDER]

The two take short turns, because a shared machine's memory bandwidth drifts.
"""

import argparse
import statistics

import torch
from contenders import start_generator
from generate import timed

STEPS, TURNS = 32, 41


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with start_generator(model, device="cpu") as generator:
        memory = torch.ones(generator.ranks.report().ranks[0].weight_bytes // 4)
        runs = (
            lambda: generator.generate([[1]], max_new_tokens=STEPS, ignore_eos=True),
            lambda: [memory.sum() for _ in range(STEPS)],
        )
        turns = [[timed(run)[0] / STEPS * 1e3 for run in runs] for _ in range(TURNS)]
        assert generator.ranks.report().generation.replayed_share == 1
    for name, times in zip(("A step", "torch.sum"), zip(*turns, strict=True), strict=True):
        print(f"{name:<10} {statistics.median(times):.2f} ms, from {min(times):.2f} to {max(times):.2f}")
    print(f"Reading {memory.nbytes / 1e6:.0f} MB takes {statistics.median(b / a for a, b in turns):.0%} of a step.")


if __name__ == "__main__":
    main()
