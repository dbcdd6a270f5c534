"""`Encoder.embed` against sentence-transformers, on texts of mixed lengths, tokenising included.

python tests/benchmarks/encoder.py [--model sentence-transformers/all-MiniLM-L6-v2] [--device cuda] [--texts 512]

Without --model it builds the shape of all-MiniLM-L6-v2 with random weights, and needs no network.
"""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer

from orchestrator import Encoder

sys.path.insert(0, str(Path(__file__).parents[1]))
from encoders import MINILM, add_recipe, bert_folder, texts


def compare(model, options):
    on_gpu, dtype = options.device != "cpu", getattr(torch, options.dtype)
    inputs = texts(options.texts or (16384 if on_gpu else 512), options.words)
    theirs = SentenceTransformer(model, device=options.device, model_kwargs={"dtype": dtype})
    calls = {
        f"sentence-transformers, batch {size}": partial(theirs.encode, batch_size=size, convert_to_tensor=True)
        for size in ((32, 256) if on_gpu else (32,))
    }
    expected = theirs.encode(inputs, convert_to_tensor=True).float().cpu()
    start = time.perf_counter()
    with Encoder(model, device=options.device, dtype=dtype, dp=options.dp) as encoder:
        start_s, calls["Encoder.embed"] = time.perf_counter() - start, encoder.embed
        seconds = {name: [] for name in calls}
        for _ in range(options.rounds):
            for name, call in calls.items():
                start = time.perf_counter()
                result = call(inputs).cpu()
                seconds[name].append(time.perf_counter() - start)
                torch.testing.assert_close(result.float(), expected, rtol=0, atol=max(1e-4, 2 * torch.finfo(dtype).eps))
        assert not any(step.misses for step in encoder.ranks.report().steps)
    print(f"{len(inputs)} texts, {options.dtype}, {torch.cuda.get_device_name() if on_gpu else 'CPU'}")
    print(f"{'':36}{'texts/s':>10}{'relative':>10}")
    speeds = {name: len(inputs) / statistics.median(times) for name, times in seconds.items()}
    for name, speed in speeds.items():
        print(f"{name:36}{speed:10.0f}{speed / next(iter(speeds.values())):9.2f}x")
    print(f"The Encoder started in {start_s:.1f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--dp", type=int, default=1)
    parser.add_argument("--texts", type=int, help="by default 16384 on a GPU and 512 on the CPU")
    parser.add_argument("--words", type=int, default=24, help="the median length of a text")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            modules = [
                ("Pooling", {"word_embedding_dimension": 384, "pooling_mode_mean_tokens": True}),
                ("Normalize", {}),
            ]
            add_recipe(bert_folder(Path(folder), sizes=MINILM), modules, max_seq_length=256)
        compare(options.model or folder, options)


if __name__ == "__main__":
    main()
