"""Starting and leaving, from real scripts."""

import ipaddress
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from faults import PLAN, Net, Script, is_gone, wait_for
from orchestrator import Orchestrator, OrchestratorError, RankError, UsageError
from orchestrator.executors.child import usable_cores

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "workers", ROOT / "tests"]))}

UNGUARDED = """
import dataclasses, torch
from orchestrator import Orchestrator

print("the script ran")

@dataclasses.dataclass
class Result:
    y: torch.Tensor

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(4, 6), torch.nn.Linear(6, 4)

    def forward(self, x):
        return Result(self.down(self.up(x).relu()))

net, x = Net(), torch.randn(3, 4)
uses_cuda = {uses_cuda}
if uses_cuda:
    net, x = net.cuda(), x.cuda()
ranks = Orchestrator(net, tp=2, tp_plan={{"up": "colwise", "down": "rowwise"}})
result = ranks.capture((x,), batch=[4], strict=True)(x)
assert type(result) is Result and torch.allclose(result.y, net(x).y, atol=1e-5)
assert torch.cuda.is_initialized() == uses_cuda
print(*ranks.pids.values())
"""


@pytest.mark.parametrize("uses_cuda", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_scripts_without_a_guard_run_once_and_side_by_side(tmp_path, uses_cuda):
    """One is a file and one is standard input. Neither closes its ranks, and both inherit a launcher's variables."""
    code = UNGUARDED.format(uses_cuda=uses_cuda)
    (tmp_path / "script.py").write_text(code)
    inherited = {**ENVIRONMENT, "RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path, "env": inherited}
    with (tmp_path / "script.py").open() as file:
        runs = [subprocess.Popen([sys.executable, name], stdin=file, **pipes) for name in ("script.py", "-")]
    for run in runs:
        out, errors = run.communicate()
        assert run.returncode == 0, errors
        assert "Traceback" not in errors
        ran, pids = out.splitlines()
        assert ran == "the script ran"
        assert all(is_gone(int(pid)) for pid in pids.split())


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_controller_even_in_native_code(tmp_path, ending):
    script, temporary = Script(tmp_path), tmp_path / "tmp"
    temporary.mkdir()
    script.arm("stall holding the lock", "rank_1")
    code = f"""
        import signal, torch
        from faults import PLAN, Net, Script
        from orchestrator import Orchestrator
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Orchestrator(Net(Script({str(tmp_path)!r})), tp=2, tp_plan=PLAN, device="cpu") as ranks:
            ranks.capture((torch.ones(2, 8),))
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    environment = {**ENVIRONMENT, "TMPDIR": str(temporary)}
    with subprocess.Popen(command, env=environment, start_new_session=True, stderr=subprocess.DEVNULL) as run:
        wait_for(lambda: script.fired)
        family = [run.pid, *(child.pid for child in psutil.Process(run.pid).children(recursive=True))]
        assert not [
            m.path for pid in family for m in psutil.Process(pid).memory_maps() if m.path.startswith("/dev/shm")
        ]
        os.killpg(run.pid, ending) if ending == signal.SIGINT else run.kill()
        wait_for(lambda: all(map(is_gone, family)), timeout_s=5)
    assert len(family) >= 3
    assert not list(temporary.iterdir())


def test_ranks_share_the_cores_listen_only_on_loopback_and_close_completely(tmp_path, device):
    Orchestrator(nn.Identity(), device="cpu").close()  # The first start leaves multiprocessing's one helper running.
    process, script = psutil.Process(), Script(tmp_path)
    descriptors = process.num_fds()
    with Orchestrator(Net(script), tp=2, tp_plan=PLAN, device=device) as ranks:
        step, pids = ranks.capture((torch.ones(2, 8),), mode="eager"), list(ranks.pids.values())
        assert set(ranks.apply(lambda _: torch.get_num_threads()).values()) == {max(1, usable_cores() // 2)}
        sockets = [c for pid in (*pids, process.pid) for c in psutil.Process(pid).net_connections()]
        assert all(ipaddress.ip_address(c.laddr.ip).is_loopback for c in sockets if c.status == psutil.CONN_LISTEN)
        script.arm("stall", "rank_0")
        in_flight = step.submit(torch.ones(2, 8))
        wait_for(lambda: script.fired)
    assert all(map(is_gone, pids))
    assert process.num_fds() <= descriptors
    for late in (in_flight.result, ranks.reset, lambda: step(torch.ones(2, 8))):
        with pytest.raises(OrchestratorError, match="closed"):
            late()


def test_a_factory_that_fails_on_one_rank_fails_the_start():
    def build():
        from orchestrator import current_rank

        if current_rank().name == "rank_0_dp_1":
            raise KeyError("planted fault")
        return nn.Identity()

    children = set(psutil.Process().children())
    with pytest.raises(RankError, match="planted fault") as caught:
        Orchestrator(build, dp=2, device="cpu")
    assert caught.value.rank == "rank_0_dp_1"
    assert all("resource_tracker" in " ".join(child.cmdline()) for child in set(psutil.Process().children()) - children)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 0}, "tp must be"),
        ({"dp": 1.5}, "dp must be"),
        ({"tp": 64, "dp": 64}, "at most 1024"),
        ({"tp": 2}, "needs a plan"),
        ({"tp": 2, "tp_plan": {"nowhere": "colwise"}}, "no such module"),
        ({"tp": 2, "tp_plan": {"0": "diagonal"}}, "none of"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "torch sees"),
        ({"dtype": "int3"}, "dtype must be"),
        ({"executor": "threads"}, "executor must be"),
        ({"timeout": 3}, "Unknown option 'timeout'"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, message):
    children = psutil.Process().children()
    with pytest.raises(UsageError, match=message):
        Orchestrator(nn.Sequential(nn.Linear(2, 2)), **options)
    assert psutil.Process().children() == children
