"""The cost of a break on a GPU, beside `breakable-cuda-graphs`, and the time that `compile=True` takes to start.

pip install breakable-cuda-graphs
python tests/benchmarks/breaks.py [replay] [compile]
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from orchestrator import BreakableGraph, capture, eager_on_graph

SHAPE = Path(__file__).parents[2] / "launch/models/qwen3-0.6b"


def fastest_us(runs, repeats, rounds=40):
    """The best round of each, taken in shuffled turns so that all meet the same conditions."""
    best = dict.fromkeys(runs, float("inf"))
    for turn in range(rounds):
        for name, run in random.Random(turn).sample(list(runs.items()), len(runs)):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                run()
            torch.cuda.synchronize()
            best[name] = min(best[name], (time.perf_counter() - start) / repeats * 1e6)
    return best


def replays(count):
    """Each way to run `count` breaks, with segments of one kernel around them. A break is one kernel too."""
    from breakable_cuda_graphs import BreakableCUDAGraph, breakable_graph, no_graph

    x = torch.zeros(1024, device="cuda")

    def in_place(t):
        t.add_(1)

    def body(split):
        x.add_(1)
        for _ in range(count):
            split(x)
            x.add_(1)

    def returning():
        x.add_(1)
        for _ in range(count):
            torch.add(eager_on_graph(lambda t: t.add_(1))(x), 1, out=x)

    body(in_place)
    ours, with_results, theirs = BreakableGraph(), BreakableGraph(), BreakableCUDAGraph()
    with ours.capture():
        body(eager_on_graph(in_place))
    with with_results.capture():
        returning()
    with breakable_graph(theirs):
        body(no_graph(in_place))
    segments = [torch.cuda.CUDAGraph() for _ in range(count + 1)]
    for segment in segments:
        with torch.cuda.graph(segment):
            x.add_(1)

    def by_hand():
        segments[0].replay()
        for segment in segments[1:]:
            in_place(x)
            segment.replay()

    runs = {"ours": ours.replay, "theirs": theirs.replay, "by hand": by_hand, "returning": with_results.replay}
    for run in runs.values():
        x.zero_()
        run()
        assert x.unique().tolist() == [2 * count + 1]
    return runs


@torch.no_grad()
def replay():
    print(f"Replay on {torch.cuda.get_device_name()}, microseconds")
    print(f"{'':<43} our own cost of a break that returns")
    print("breaks     ours  breakable-cuda-graphs  a bare loop  nothing  a tensor")
    for count in (1, 32, 128):
        us = fastest_us(replays(count), repeats=max(10, 500 // count))
        own, returned = ((us[name] - us["by hand"]) / count for name in ("ours", "returning"))
        print(
            f"{count:>6} {us['ours']:>8.1f} {us['theirs']:>22.1f} {us['by hand']:>12.1f} {own:>8.2f} {returned:>9.2f}"
        )


@torch.no_grad()
def one_start(kind, *batch):
    """In a process of its own: from loaded weights to the first compiled answer."""
    from torch._dynamo.utils import counters
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SHAPE), dtype=torch.bfloat16).eval()
        ids = torch.randint(10_000, (1, 128))
    given = {"input_ids": ids, "use_cache": False, "logits_to_keep": 1}
    expected = model(**given).logits.float()
    start = time.perf_counter()
    if kind == "transformers":
        options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        logits = model.generate(ids, max_new_tokens=4, cache_implementation="static", **options).logits[0]
    else:
        step = capture(model, given, batch=list(map(int, batch)), compile=True, strict=True)
        logits = step(**given).logits
        assert all(bucket.optimised for bucket in step.buckets) and not step.misses
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    assert (logits.float() - expected).norm() < 0.1 * expected.norm()
    compiled = counters["inductor"]["fxgraph_cache_miss"]
    print(f"{kind:<14} batch {' '.join(batch):<8} {seconds:>6.1f} s, {compiled} graphs compiled", flush=True)


def compile_starts():
    print("From loaded weights to the first compiled answer, Qwen3-0.6B shape")
    with tempfile.TemporaryDirectory() as root:

        def start(kind, folder, *batch):
            caches = {"TORCHINDUCTOR_CACHE_DIR": f"{root}/{folder}", "TRITON_CACHE_DIR": f"{root}/{folder}/triton"}
            return subprocess.Popen([sys.executable, __file__, "start", kind, *batch], env=os.environ | caches)

        # Compiling is the host's work, so with cores to spare these overlap.
        peer = start("transformers", "peer", "1")
        for kind in ("ours, cold", "ours, warm"):
            runs = [start(kind, "one", "1"), start(kind, "several", "1", "2", "4")]
            assert [run.wait() for run in runs] == [0, 0]
        assert peer.wait() == 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["start"]:
        one_start(*sys.argv[2:])
    else:
        for part in sys.argv[1:] or ["replay", "compile"]:
            {"replay": replay, "compile": compile_starts}[part]()
