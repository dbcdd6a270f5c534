"""Times generation on one node under spawn and under Ray, and checks that both give the same tokens.

python tests/benchmarks/executors.py [--model NAME_OR_FOLDER] [--batch 1 8] [--tp 2] [--rounds 3]

The executors take turns. Ray runs only during its own turns, so what its daemons cost counts against it.
"""

import argparse
import os
import statistics
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from orchestrator import Generator

sys.path.insert(0, str(Path(__file__).parents[1]))
import clusters

PROMPT_TOKENS = NEW_TOKENS = 128


@contextmanager
def one_node(ranks):
    with clusters.Cluster() as cluster:
        cluster.add_node(max(ranks, len(os.sched_getaffinity(0))), gpus=torch.cuda.device_count(), _system_config={})
        yield {"ray_address": cluster.address}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    clusters.isolate()
    torch.manual_seed(0)
    prompts = {batch: torch.randint(200, (batch, PROMPT_TOKENS)).tolist() for batch in arguments.batch}
    options = {"tp": arguments.tp, "random_weights": arguments.random_weights, "spare": False, "strict": True}
    speeds, tokens = defaultdict(list), {}
    for executor in ["spawn", "ray"] * arguments.rounds:
        with (
            one_node(arguments.tp) if executor == "ray" else nullcontext({}) as cluster,
            Generator(arguments.model, executor=executor, **options, **cluster) as generator,
        ):
            for batch, ids in prompts.items():
                for repeat in range(arguments.repeats + 1):
                    start = time.perf_counter()
                    done = generator.generate(ids, max_new_tokens=NEW_TOKENS, ignore_eos=True)
                    speeds[batch, executor] += [batch * NEW_TOKENS / (time.perf_counter() - start)] * bool(repeat)
                    made = [one.token_ids for one in done]
                    assert tokens.setdefault(batch, made) == made, f"{executor} gave other tokens"
            assert generator.ranks.report().generation.replayed_share == 1

    print(f"{arguments.model}, tp={arguments.tp}; tokens a second, median of {arguments.rounds * arguments.repeats}")
    print(f"{'batch':>5} {'spawn':>9} {'Ray':>9} {'Ray / spawn':>12}")
    for batch in prompts:
        spawn, ray = (statistics.median(speeds[batch, executor]) for executor in ("spawn", "ray"))
        print(f"{batch:>5} {spawn:>9.1f} {ray:>9.1f} {ray / spawn:>12.3f}")


if __name__ == "__main__":
    main()
