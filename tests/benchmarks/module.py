"""One in-process call of the MiniLM-L6 shape, against eager and, on a GPU, torch.compile's own CUDA graphs.

python tests/benchmarks/module.py [--device cuda] [--dtype bfloat16] [--tokens 32]

It ends with the parts of our own call.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
from stopwatch import Stopwatch
from transformers import BertConfig, BertModel

from orchestrator import Step, capture
from orchestrator_workers import steps as steps_module
from orchestrator_workers.capture.bucket import Bucket
from orchestrator_workers.capture.graph import BreakableGraph

sys.path.insert(0, str(Path(__file__).parents[1]))
from encoders import MINILM
from modules import assert_replayed, assert_same


def time_calls(call, inputs, wait):
    """Milliseconds for a call that is waited for, and for each of many that are queued."""
    alone = []
    for arguments in inputs:
        start = time.perf_counter()
        call(**arguments)
        wait()
        alone.append(time.perf_counter() - start)
    start = time.perf_counter()
    for arguments in inputs:
        call(**arguments)
    wait()
    return 1e3 * statistics.median(alone), 1e3 * (time.perf_counter() - start) / len(inputs)


def show_parts(step, inputs, wait):
    stopwatch, calls = Stopwatch(), []
    stopwatch.watch("Fitting the call to a bucket", Step, "_prepare")
    stopwatch.watch("Checking that the module is unchanged", steps_module.Steps, "drop_if_stale")
    stopwatch.watch("Copying the arguments", Bucket, "fill")
    stopwatch.watch("Launching the graph", BreakableGraph, "replay")
    stopwatch.watch("Copying the results", steps_module, "replay_or_run")
    step, wait = stopwatch.watched("The rest", step), stopwatch.watched("Waiting for the device", wait)
    for arguments in inputs:
        step(**arguments)
        wait()
        calls.append(stopwatch.seconds.copy())
        stopwatch.seconds.clear()
    print("The parts of a call that is waited for, microseconds")
    for label in calls[0]:
        print(f"{label:40}{1e6 * statistics.median(call[label] for call in calls):8.0f}")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", help="by default bfloat16 on a GPU and float32 on the CPU")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    on_gpu = options.device != "cpu"
    dtype = getattr(torch, options.dtype or ("bfloat16" if on_gpu else "float32"))
    torch.manual_seed(0)
    model = BertModel(BertConfig(**MINILM)).to(options.device, dtype).eval()
    ids = torch.randint(30000, (options.calls + 1, 1, options.tokens), device=options.device)
    example, *inputs = ({"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids)

    steps = {"capture": capture(model, example), "capture, frozen=True": capture(model, example, frozen=True)}
    rivals = {"torch.compile, reduce-overhead": torch.compile(model, mode="reduce-overhead")} if on_gpu else {}
    calls = {"eager": model, **rivals, **steps}
    for call in calls.values():
        for arguments in inputs[:5]:
            assert_same(call(**arguments), model(**arguments), max(1e-4, 16 * torch.finfo(dtype).eps))

    wait = torch.cuda.synchronize if on_gpu else lambda: None
    rounds = [{name: time_calls(call, inputs, wait) for name, call in calls.items()} for _ in range(options.rounds)]
    for step in steps.values():
        assert_replayed(step)
    print(f"MiniLM-L6 shape, 1 x {options.tokens}, {dtype}, {torch.cuda.get_device_name() if on_gpu else 'CPU'}")
    print(f"{'':32}{'waited, ms':>12}{'queued, ms':>12}")
    for name in calls:
        alone, queued = map(statistics.median, zip(*(times[name] for times in rounds), strict=True))
        print(f"{name:32}{alone:12.3f}{queued:12.3f}")
    show_parts(steps["capture"], inputs * options.rounds, wait)


if __name__ == "__main__":
    main()
