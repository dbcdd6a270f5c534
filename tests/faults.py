"""Models that fail on cue. The cue is a file, so it reaches every rank, a replacement included."""

import ctypes
import json
import os
import signal
import time
import traceback
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn

from orchestrator import current_rank, eager_on_graph

PLAN = {"up": "colwise", "down": "rowwise"}
PHASES = ("rehearse", "warm_up", "capture", "verify")


class Script:
    def __init__(self, folder):
        self._cue, self._log = Path(folder, "cue.json"), Path(folder, "fired")

    def arm(self, kind, rank, phase=None, times=1, batch=None):
        """`phase` names the function that must be on the stack, and `batch` the number of rows."""
        self.disarm()
        self._cue.write_text(json.dumps({"kind": kind, "rank": rank, "phase": phase, "times": times, "batch": batch}))

    def disarm(self):
        self._cue.unlink(missing_ok=True)
        self._log.unlink(missing_ok=True)

    @property
    def fired(self):
        return len(self._log.read_text()) if self._log.exists() else 0

    def act(self, x):
        if not self._cue.exists():
            return
        cue = json.loads(self._cue.read_text())
        running = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)} | {None}
        here = cue["rank"] in (None, current_rank().name) and cue["phase"] in running
        if here and cue["batch"] in (None, len(x)) and self.fired < cue["times"]:
            with self._log.open("a") as log:
                log.write(".")
            FAULTS[cue["kind"]](x)


def _raise(x):
    raise ValueError("planted fault")


def _unjoined_stream(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x * 2


def _slow(x):
    time.sleep(1.5)
    time.sleep(1.5)
    time.sleep(1.5)
    time.sleep(1.5)


def _break_the_next_reset(x):
    """The first release of a bucket raises, after the capture has failed."""
    from orchestrator_workers.capture.graph import BreakableGraph

    reset = BreakableGraph.reset

    def failing(graph):
        BreakableGraph.reset = reset
        reset(graph)
        raise RuntimeError("planted fault in reset")

    BreakableGraph.reset = failing
    _raise(x)


def _during(method, kind):
    """A fault for a phase in which none of the model's code runs."""

    def plant(x):
        from orchestrator_workers.capture.engine import Engine

        original = getattr(Engine, method)

        def failing(engine, *arguments, **options):
            setattr(Engine, method, original)
            FAULTS[kind](x)

        setattr(Engine, method, failing)
        if method == "roll_back":
            _raise(x)

    return plant


FAULTS = {
    "raise": _raise,
    "exit": lambda x: os._exit(3),
    "segfault": lambda x: ctypes.string_at(0),
    "stall": lambda x: time.sleep(3600),
    "stall holding the lock": lambda x: ctypes.PyDLL(None).sleep(3600) or ctypes.PyDLL(None).sleep(3600),
    "stop": lambda x: os.kill(os.getpid(), signal.SIGSTOP),
    "slow": _slow,
    "out of memory": lambda x: torch.empty(1 << 42, device=x.device),
    "item": lambda x: x.sum().item(),
    "synchronize": lambda x: torch.cuda.synchronize(),
    "raw synchronize": lambda x: torch._C._cuda_synchronize(),
    "unjoined stream": _unjoined_stream,
    "extra collective": lambda x: dist.all_reduce(torch.zeros(3, device=x.device)),
    "failing reset": _break_the_next_reset,
    **{f"{kind} in {m}": _during(m, kind) for kind in ("raise", "exit", "stall") for m in ("roll_back", "drop")},
}


class Trap(nn.Module):
    def __init__(self, script):
        super().__init__()
        self._act = script.act

    def forward(self, x):
        self._act(x)
        return x.relu()


class Net(nn.Module):
    """Two collectives with a trap between them, and methods with state, randomness and a break."""

    def __init__(self, script):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.trap = nn.Linear(8, 21), nn.Linear(21, 8), Trap(script)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        return self._block(self.trap(self._block(x)))

    def _block(self, x):
        return self.down(self.up(x).tanh())

    def accumulate(self, x):
        self.total += self._block(x).sum(0)
        return self.trap(x).sum(0) + self.total

    def noisy(self, x):
        return self.trap(x) + torch.rand_like(x)

    def pick(self, x, rows):
        """Each rank looks at one of the rows, so a bad one fails on a single rank, between two collectives."""
        hidden = self._block(x)
        return self._block(hidden + 0 * hidden[rows[dist.get_rank() if dist.is_initialized() else 0, None]])

    def with_break(self, x):
        return self._block(eager_on_graph(self.trap.forward)(self._block(x)))


def wait_for(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def graph_set(ranks):
    """The graphs that the ranks themselves say they hold, which must be the same on all."""
    sets = [rank.buckets for rank in ranks.report().ranks]
    assert len(sets) == ranks.options.tp * ranks.options.dp
    assert all(one == sets[0] for one in sets), sets
    return sets[0]
