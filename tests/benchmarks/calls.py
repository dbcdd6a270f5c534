"""A `step(x)` through two ranks beside the same call on two Ray actors, and an all-reduce beside gloo's.

python tests/benchmarks/calls.py
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from orchestrator import Orchestrator

sys.path.insert(0, str(Path(__file__).parents[1]))
import clusters

WIDTH, PLAN = 64, {"0": "colwise", "2": "rowwise"}
REDUCES = 100
ROWS = {"small": 4, "large": 16_384}


def median_us(call, most_s=2.0):
    seconds, deadline = [], time.perf_counter() + most_s
    while time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(seconds)


class Reducing(nn.Sequential):
    def reduce_often(self, x):
        x = x.clone()
        for _ in range(REDUCES):
            dist.all_reduce(x)
        return x


def gloo_us(rank, folder, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    x, seconds = torch.zeros(512), []
    for _ in range(2000):
        start = time.perf_counter()
        dist.all_reduce(x)
        seconds.append(time.perf_counter() - start)
    results[rank] = 1e6 * statistics.median(seconds)
    dist.barrier()
    dist.destroy_process_group()


class Half:
    """What a Ray user would write: each actor holds a shard and returns its part of the sum, as NumPy."""

    def __init__(self, up, up_bias, down):
        torch.set_num_threads(1)
        self.up, self.up_bias, self.down = up, up_bias, down

    def forward(self, x):
        hidden = nn.functional.gelu(nn.functional.linear(torch.tensor(x), self.up, self.up_bias))
        return nn.functional.linear(hidden, self.down).numpy()


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model = Reducing(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)).requires_grad_(False)
    inputs, times = {size: torch.randn(rows, WIDTH) for size, rows in ROWS.items()}, {}

    def measure(name, call):
        for size, x in inputs.items():
            torch.testing.assert_close(call(x), model(x), atol=1e-5, rtol=1e-4)
            times[name, size] = median_us(lambda x=x: call(x))

    with Orchestrator(model, tp=2, tp_plan=PLAN, device="cpu") as ranks:
        step = ranks.capture((inputs["small"],), batch=list(ROWS.values()), strict=True)
        measure("step(x)", step)
        measure("step.submit(x)", lambda x: step.submit(x).result())
        assert not step.misses
        x = torch.rand(512)
        reduce_often = ranks.capture((x,), method="reduce_often", strict=True)
        assert torch.equal(reduce_often(x), x * 2.0**REDUCES)
        ours = median_us(lambda: reduce_often(x)) / REDUCES
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(gloo_us, (folder, results := torch.zeros(2).share_memory_()), nprocs=2)
    clusters.isolate()
    import ray

    with clusters.Cluster() as cluster:
        cluster.add_node(cpus=2)
        ray.init(cluster.address, logging_level="ERROR")
        shards = zip(model[0].weight.chunk(2), model[0].bias.chunk(2), model[2].weight.chunk(2, 1), strict=True)
        actors = [ray.remote(Half).remote(*(part.clone() for part in shard)) for shard in shards]

        def on_actors(x):
            first, second = ray.get([actor.forward.remote(x.numpy()) for actor in actors])
            return torch.from_numpy(first + second) + model[2].bias

        measure("two Ray actors", on_actors)
        ray.shutdown()
    for (name, size), us in times.items():
        print(f"{name:<15} {ROWS[size]:>6} rows {us:>9.1f} us {times['two Ray actors', size] / us:>6.1f}x Ray")
    gloo = float(results[0])
    print(f"all-reduce of 2 KB: {ours:.1f} us, gloo {gloo:.0f} us, {gloo / ours:.0f}x")


if __name__ == "__main__":
    main()
