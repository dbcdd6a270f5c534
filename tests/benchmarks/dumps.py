"""What dumps cost a capture and a replay, and how long the inspector takes over 64 ranks and 50 buckets.

The large dump is one real rank's, copied to 64 folders. Run it from the project's root.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from orchestrator import Orchestrator
from orchestrator_workers.protocol.grid import Rank


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def serve(layers, buckets, path):
    """Seconds for the capture, and for one call."""
    x = torch.randn(8, 32)
    with Orchestrator(nn.Sequential(*(Block() for _ in range(layers))), debug_dump_path=path) as ranks:
        start = time.perf_counter()
        step = ranks.capture((x,), batch=range(1, buckets + 1), strict=True)
        capture_s, calls = time.perf_counter() - start, []
        for _ in range(3000):
            start = time.perf_counter()
            step(x[:1])
            calls.append(time.perf_counter() - start)
    return capture_s, statistics.median(calls)


def multiply(one, path, tp=8, dp=8):
    for rank in (Rank(i, j, tp, dp) for j in range(dp) for i in range(tp)):
        (about,) = shutil.copytree(one, path / rank.name).glob("*.rank.json")
        about.write_text(json.dumps(json.loads(about.read_text()) | vars(rank) | {"rank": rank.name}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--buckets", type=int, default=50)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for label, path in (("off", None), ("on", folder / "one")):
            capture_s, call_s = serve(given.layers, given.buckets, path)
            print(f"dumps {label}: capture {capture_s:.2f} s, call {call_s * 1e6:.0f} us")
        multiply(folder / "one" / "rank_0", folder / "all")
        size = sum(file.stat().st_size for file in (folder / "all").rglob("*"))
        print(f"64 ranks x {given.buckets} buckets: {size / 1e6:.0f} MB")
        for words in ([], ["--json"], ["--html", folder / "page.html"], ["--trace", folder / "trace.json"]):
            start, command = time.perf_counter(), [sys.executable, "-m", "orchestrator.inspect", folder / "all", *words]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            print(f"inspect {' '.join(words[:1]):7} {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
