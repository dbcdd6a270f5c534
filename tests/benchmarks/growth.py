"""Processor time and memory, of the controller and its rank together, at ten times the requests, buckets and bytes.

python tests/benchmarks/growth.py
"""

import sys
from pathlib import Path

import psutil
import torch
from torch import nn

from orchestrator import Generator, Orchestrator

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import random_prompts, tiny


def measured(name, ranks, work):
    processes = [psutil.Process(), *map(psutil.Process, ranks.pids.values())]

    def used():
        return sum(sum(p.cpu_times()[:2]) for p in processes), sum(p.memory_info().rss for p in processes)

    before, result = used(), work()
    seconds, size = (now - then for now, then in zip(used(), before, strict=True))
    print(f"{name:<28} {seconds:>6.2f} s {size / 1e6:>6.0f} MB more")
    return result


@torch.no_grad()
def main():
    options = {"device": "cpu", "threads": 1}
    torch.set_num_threads(1)
    with Generator(tiny("llama"), **options) as generator:
        for count in (1_000, 10_000):
            prompts = random_prompts(count, 32)
            done = measured(
                f"{count} requests", generator.ranks, lambda p=prompts: generator.generate(p, max_new_tokens=16)
            )
            assert [len(one.token_ids) for one in done] == [16] * count
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    with Orchestrator(model, **options) as ranks:
        ranks.capture((torch.randn(4, 64),))
        for count in (50, 500):
            x, sizes = torch.randn(4, 64), range(1, count + 1)
            step = measured(f"{count} buckets", ranks, lambda x=x, s=sizes: ranks.capture((x,), batch=s, strict=True))
            assert len(step.buckets) == count
        for rows in (16_384, 163_840):
            x = torch.randn(rows, 64)
            step = ranks.capture((x,), strict=True)
            y = measured(
                f"20 calls of {x.nbytes >> 20} MiB", ranks, lambda s=step, x=x: [s(x)[-1] * 1 for _ in range(20)]
            )
            torch.testing.assert_close(y[-1], model(x)[-1], atol=1e-5, rtol=1e-4)


if __name__ == "__main__":
    main()
