"""How fast failures are handled for the default model, and a soak in which ranks are killed.

python tests/benchmarks/failures.py [timings] [soak] [--tp 2 --dp 2]
"""

import argparse
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import wait
from pathlib import Path

import psutil
import torch
from transformers import logging

from orchestrator import CaptureError, Generator, RankError, current_rank

sys.path.insert(0, str(Path(__file__).parents[1]))
from faults import wait_for
from support import greedy, random_prompts, tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def plant_fault(model, victim, flag):
    """While the file `flag` exists, the victim raises halfway through the model and writes the time into it."""
    layer = type(model.model.layers[0])
    forward = layer.forward

    def failing(self, *args, **kwargs):
        if self.self_attn.layer_idx == 15 and current_rank().name == victim and flag.exists():
            phase = flag.read_text()
            stack = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
            if phase in stack:
                flag.write_text(repr(time.monotonic()))
                raise ValueError("planted fault")
        return forward(self, *args, **kwargs)

    layer.forward = failing


def timings(arguments, flag):
    start = time.monotonic()
    with Generator(
        arguments.model, tp=arguments.tp, dp=arguments.dp, random_weights=arguments.random_weights
    ) as generator:
        start_s, ranks = time.monotonic() - start, generator.ranks
        victim, pids = list(ranks.pids)[-1], ranks.pids
        figures = {name: [] for name in ("error", "rollback", "death", "replaced")}
        prompts = [[5, 6, 7, 8]] * arguments.dp

        def answers():
            return [done.token_ids for done in generator.generate(prompts, max_new_tokens=8)]

        expected = answers()
        processes = [psutil.Process(pid) for pid in pids.values()]
        time.sleep(1)
        used = [sum(process.cpu_times()[:2]) for process in processes]
        time.sleep(5)
        idle = max(sum(process.cpu_times()[:2]) - before for process, before in zip(processes, used, strict=True)) / 5

        ranks.apply(lambda model: plant_fault(model, victim, flag))
        example = {"input_ids": torch.arange(8)[None], "use_cache": False}
        step = ranks.capture(example, mode="eager").on(arguments.dp - 1)
        for _ in range(arguments.repeats):
            for name, phase, kind, fail in (
                ("error", "call", RankError, lambda step=step: step(**example)),
                ("rollback", "capture", CaptureError, lambda: ranks.capture(example, strict=True)),
            ):
                flag.write_text(phase)
                try:
                    fail()
                except kind as error:
                    figures[name].append(time.monotonic() - float(flag.read_text()))
                    assert error.rank == victim
                flag.unlink()
        assert ranks.pids == pids and answers() == expected
        del step, fail

        failures = ranks.thread.fleet.router.failures
        for count in range(1, arguments.repeats + 1):
            ranks.report()
            start = time.monotonic()
            os.kill(ranks.pids[victim], signal.SIGKILL)
            wait_for(lambda count=count: len(failures) == count)
            figures["death"].append(time.monotonic() - start)
            wait_for(lambda: all(replica.serving for replica in ranks.thread.fleet.replicas))
            figures["replaced"].append(time.monotonic() - start)
            assert answers() == expected
            time.sleep(arguments.rest_s)

    print(f"{arguments.model}, tp={arguments.tp}, dp={arguments.dp}; median and worst of {arguments.repeats}")
    for name, text in {
        "error": "a rank's error reaches the caller",
        "rollback": "a failed capture is rolled back and raised",
        "death": "a death is noticed",
        "replaced": "a replaced rank serves again",
    }.items():
        assert len(figures[name]) == arguments.repeats
        print(f"{text:<44} {statistics.median(figures[name]):7.3f} s {max(figures[name]):7.3f} s")
    print(f"{'a full start':<44} {start_s:7.3f} s")
    print(f"{'the busiest idle rank, of one core':<44} {idle:7.2%}")


def soak(arguments, requests=10_000, kills=20):
    model, chance = tiny("llama"), random.Random(0)
    prompts = random_prompts(100, 60)
    expected = [greedy(model, prompt, 24) for prompt in prompts]
    answered, futures, hit = Counter(), [], 0
    lock = threading.Lock()

    def count(number):
        with lock:
            answered[number] += 1

    start = time.monotonic()
    with Generator(model, tp=arguments.tp, dp=arguments.dp) as generator:
        for _ in range(kills):
            generator.ranks.report()  # It waits for the last repair, so that each kill hits a rank that serves.
            numbers = range(len(futures), len(futures) + requests // kills)
            wave = generator.submit([prompts[n % 100] for n in numbers], max_new_tokens=[1 + n % 24 for n in numbers])
            for number, future in zip(numbers, wave, strict=True):
                future.add_done_callback(lambda _, number=number: count(number))
            futures += wave
            wave[chance.randrange(len(wave) // 4)].result()
            os.kill(chance.choice(list(generator.ranks.pids.values())), signal.SIGKILL)
            hit += not all(future.done() for future in wave)
            wait(wave)
        report = generator.ranks.report()
    lost = sum(future.exception() is not None or not answered[n] for n, future in enumerate(futures))
    doubled = sum(times > 1 for times in answered.values())
    wrong = sum(
        not f.exception() and f.result().token_ids != expected[n % 100][: 1 + n % 24] for n, f in enumerate(futures)
    )
    print(
        f"soak: {len(futures)} requests in {time.monotonic() - start:.0f} s, {len(report.failures)} ranks killed "
        f"({hit} with requests in flight): {lost} lost, {doubled} doubled, {wrong} wrong"
    )
    assert (lost, doubled, wrong, len(report.failures)) == (0, 0, 0, kills)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["timings", "soak"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--dp", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rest-s", type=float, default=5, help="between kills")
    given = parser.parse_args()
    logging.set_verbosity_error()
    if "timings" in given.parts:
        with tempfile.TemporaryDirectory() as folder:
            timings(given, Path(folder, "flag"))
    if "soak" in given.parts:
        soak(given)
