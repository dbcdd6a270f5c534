"""Times generation on one node under spawn and under Ray, and checks that both give the same tokens.

python tests/benchmarks/executors.py [--model NAME_OR_FOLDER] [--batch 1 8] [--tp 2] [--turns 15]

The executors take short turns, because a shared machine's memory bandwidth drifts. Ray's processes are suspended during
spawn's turns, so what its daemons cost counts against it.
"""

import argparse
import os
import statistics
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, nullcontext, suppress
from itertools import product
from pathlib import Path

import psutil
import torch

from orchestrator import Generator

sys.path.insert(0, str(Path(__file__).parents[1]))
import clusters

PROMPT_TOKENS = NEW_TOKENS = 128


@contextmanager
def suspended(node):
    processes = psutil.Process(node.pid).children(recursive=True)
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()
        time.sleep(0.5)  # Their timers catch up, which they would not have to do in real use.


def idle_share(node, seconds=10):
    """How much of one core the node's processes take while nothing is asked of them."""
    processes, used_s = psutil.Process(node.pid).children(recursive=True), defaultdict(list)
    for pause_s in (seconds, 0):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                used_s[process].append(sum(process.cpu_times()[:2]))
        time.sleep(pause_s)
    return sum(times[-1] - times[0] for times in used_s.values()) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--turns", type=int, default=15)
    arguments = parser.parse_args()
    clusters.isolate()
    torch.manual_seed(0)
    prompts = {batch: torch.randint(200, (batch, PROMPT_TOKENS)).tolist() for batch in arguments.batch}
    options = {"tp": arguments.tp, "random_weights": arguments.random_weights, "spare": False, "strict": True}
    speeds, tokens = defaultdict(list), {}
    with clusters.Cluster() as cluster, Generator(arguments.model, **options) as spawned:
        cpus = max(arguments.tp, len(os.sched_getaffinity(0)))
        node = cluster.add_node(cpus, gpus=torch.cuda.device_count(), _system_config={})
        with Generator(arguments.model, executor="ray", ray_address=cluster.address, **options) as on_ray:
            for (batch, ids), _ in product(prompts.items(), range(arguments.turns)):
                for executor, generator in (("spawn", spawned), ("ray", on_ray)):
                    with suspended(node) if executor == "spawn" else nullcontext():
                        start = time.perf_counter()
                        done = generator.generate(ids, max_new_tokens=NEW_TOKENS, ignore_eos=True)
                        speeds[batch, executor].append(batch * NEW_TOKENS / (time.perf_counter() - start))
                    made = [one.token_ids for one in done]
                    assert tokens.setdefault(batch, made) == made, f"{executor} gave other tokens"
            assert on_ray.ranks.report().generation.replayed_share == 1
            print(f"Idle, Ray's processes take {idle_share(node):.1%} of a core.")

    print(f"{arguments.model}, tp={arguments.tp}; tokens a second, median of {arguments.turns} turns")
    print(f"{'batch':>5} {'spawn':>9} {'Ray':>9} {'Ray / spawn, turn by turn':>26}")
    for batch in prompts:
        spawn, ray = (speeds[batch, executor] for executor in ("spawn", "ray"))
        ratio = statistics.median(own / other for own, other in zip(ray, spawn, strict=True))
        print(f"{batch:>5} {statistics.median(spawn):>9.1f} {statistics.median(ray):>9.1f} {ratio:>26.3f}")


if __name__ == "__main__":
    main()
