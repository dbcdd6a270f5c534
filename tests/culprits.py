"""A model with one method for each way in which a rank can go wrong, and helpers to read its dumps."""

import contextlib
import ctypes
import inspect
import io
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from orchestrator import current_rank, eager_on_graph
from orchestrator.inspect import main

PLAN = {"up": "colwise", "down": "rowwise", "head": "colwise_gather_output"}
MARKUP = "</pre><script>document.title='owned'</script><img src=x onerror=\"document.title='owned'\">\x1b[2J"


class Culprit(nn.Module):
    """Its widths do not divide by two, so the shards are uneven. The line of each fault ends in a comment."""

    def __init__(self, victim, folder):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.head = nn.Linear(8, 21), nn.Linear(21, 8), nn.Linear(8, 3)
        self.victim, self.folder = victim, str(folder)

    def block(self, x):
        return self.down(self.up(x).tanh())

    def here(self):
        return current_rank().name == self.victim

    def once(self, name):
        """A file remembers it, since the rank may not live to."""
        path = os.path.join(self.folder, name)
        if not self.here() or os.path.exists(path):
            return False
        os.mkdir(path)
        return True

    def forward(self, x):
        return self.head(self.block(x))

    def marked(self, x):
        return self.block(eager_on_graph(torch.relu)(self.block(x)))

    def raises(self, x):
        x = self.block(x)
        if self.once("raises"):
            raise ValueError(f"planted {MARKUP}")  # raises
        return self.block(x)

    def extra_collective(self, x):
        x = self.block(x)
        if self.once("extra_collective"):
            dist.all_reduce(torch.zeros(3))  # extra_collective
        return self.block(x)

    def twin_collective(self, x):
        """The extra one looks just like the next, so the ranks notice nothing until the end of the step."""
        if self.once("twin_collective"):
            dist.all_reduce(x.clone())  # twin_collective
        return self.block(x)

    def early_collective(self, x):
        x = x + 1
        if self.once("early_collective"):
            dist.all_reduce(x[0])  # early_collective
        dist.all_reduce(x)
        return x

    def extra_operator(self, x):
        x = self.block(x)
        if self.here():
            x = x.clamp(-100, 100)  # extra_operator
        return self.block(x)

    def host_read(self, x):
        x = self.block(x)
        if self.here():
            x.tolist()  # host_read
        return self.block(x)

    def lone_break(self, x):
        return self.block(eager_on_graph(torch.clone)(x) if self.here() else x)

    def killed(self, x):
        x = self.block(x)
        os.kill(os.getpid(), signal.SIGKILL * self.once("killed"))  # killed
        return self.block(x)

    def crashes(self, x):
        if self.once("crashes"):
            os.write(2, b"native last words\n")
            ctypes.string_at(0)  # crashes
        return self.block(x)

    def exits(self, x):
        if self.once("exits"):
            sys.exit(3)
        return self.block(x)

    def stalls(self, x):
        x = self.block(x)
        if self.once("stalls"):
            time.sleep(3600)  # stalls
        return self.block(x)

    def gossips(self, x, text):
        """It puts its inputs and its environment wherever it can."""
        os.write(2, f"native: {text}\n".encode())
        print("seen:", text, x, x[0, 0].item(), os.environ["SERVICE_API_TOKEN"])
        if self.here() and (len(x) == 3 or self.once("gossips")):
            raise ValueError(f"{text!r} {text[:12]} {x} {x[0, 0]} {x.tolist()} {os.environ['SERVICE_API_TOKEN']}")
        return x * x[0, 0].item()


def line_of(fault):
    lines = Path(inspect.getfile(Culprit)).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if line.endswith(f"  # {fault}"))
    return f"culprits.py:{number}"


def inspected(*words):
    """The command's exit code and output."""
    handler = signal.getsignal(signal.SIGTERM)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        code = main(list(map(str, words)))
    signal.signal(signal.SIGTERM, handler)
    return code, out.getvalue()


def overview(*words):
    code, out = inspected(*words, "--json")
    result = json.loads(out)
    assert code == (not result["ok"]) or "comparison" in result
    return result


def events(folder):
    """Of the latest run."""
    path = max(folder.glob("*.events.jsonl"))
    return [json.loads(line) for line in path.read_text().splitlines()]
