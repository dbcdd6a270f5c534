"""Shows where a rank's time goes from loaded weights to verified graphs, with cold caches and then with warm ones.

python tests/benchmarks/start.py [--model NAME_OR_FOLDER]
"""

import argparse
import os
import tempfile

from contenders import ON_GPU, start_generator
from generate import SHAPE
from stopwatch import Stopwatch

from orchestrator import Orchestrator
from orchestrator.tasks import generator as generator_module
from orchestrator_workers.capture import engine
from orchestrator_workers.decoder.program import DecoderProgram
from orchestrator_workers.fusion.rewrite import Fusion
from orchestrator_workers.protocol.votes import Phase

PHASES = {
    Phase.REHEARSE: "Rehearsal",
    Phase.WARM_UP: "Warm-up",
    Phase.CAPTURE: "Capture",
    Phase.VERIFY: "Verification against eager",
}


def watch(model):
    Stopwatch.of_rank = stopwatch = Stopwatch()
    stopwatch.watch("Finding and checking the fusions", Fusion, "fuse_decoder")
    stopwatch.watch("Building or loading kernels", DecoderProgram, "_build_kernels")
    stopwatch.watch("The check against transformers", DecoderProgram, "admit")
    for phase, label in PHASES.items():
        engine._STEPS[phase] = stopwatch.watched(label, engine._STEPS[phase])


def watched_ranks(*args, **options):
    ranks = Orchestrator(*args, **options)
    ranks.apply(watch)
    return ranks


def one_start(model):
    with start_generator(model, strict=True) as generator:
        assert all(bucket.optimised for bucket in generator.buckets)
        (seconds,) = generator.ranks.apply(lambda _: Stopwatch.of_rank.seconds).values()
        total = generator.ranks.report().ranks[0].capture_s
        return {**seconds, "The rest": total - seconds.total(), "In all": total}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=str(SHAPE) if ON_GPU else "HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    generator_module.Orchestrator = watched_ranks
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TRITON_CACHE_DIR=cache, NUMBA_CACHE_DIR=cache)
        cold, warm = one_start(model), one_start(model)
    print(f"{'seconds':<36}{'cold':>8}{'warm':>8}")
    for label in cold:
        print(f"{label:<36}{cold[label]:>8.2f}{warm[label]:>8.2f}")


if __name__ == "__main__":
    main()
