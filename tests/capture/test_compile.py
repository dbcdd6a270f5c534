"""`compile=True` and split points. Each compiling test is a process of its own, with a cache folder of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from faults import graph_set
from orchestrator import CaptureWarning, Orchestrator, UsageError, capture, current_rank, eager_on_graph


@torch.library.custom_op("tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 12), nn.Softplus(), nn.Linear(12, 8)

    def forward(self, x):
        return x + self.down(halve(self.act(self.up(x.sin()) * 2))).tanh()


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(4))).requires_grad_(False)


def check(step, module, device):
    for rows in (1, 2, 3, 8):
        x = torch.randn(rows, 8, device=device)
        torch.testing.assert_close(step(x), module(x), atol=1e-5, rtol=1e-4)
    assert not step.misses


def compile_and_count(device, split_at):
    """Runs in the child process."""
    from torch._dynamo.utils import counters

    module = blocks().to(device)
    step = capture(
        module, (torch.randn(4, 8, device=device),), batch=[1, 4, 8], compile=True, strict=True, split_at=split_at
    )
    check(step, module, device)
    assert all(bucket.optimised for bucket in step.buckets)
    counts = {name: counters["inductor"][f"fxgraph_cache_{name}"] for name in ("miss", "hit")}
    print(json.dumps({**counts, "segments": step.buckets[0].segments}))


def start(folder, device, split_at):
    root = Path(__file__).parents[2]
    code = f"from capture.test_compile import compile_and_count; compile_and_count({device!r}, {split_at!r})"
    paths = os.pathsep.join(map(str, [root, root / "workers", root / "tests"]))
    environment = {**os.environ, "PYTHONPATH": paths, "TORCHINDUCTOR_CACHE_DIR": str(folder)}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, text=True)


def counts(run):
    out, _ = run.communicate()
    assert run.returncode == 0
    return json.loads(out)


@pytest.fixture
def compiler(device):
    if device == "cpu" and not shutil.which(os.environ.get("CXX", "g++")):
        pytest.skip("Inductor needs a C++ compiler")


@pytest.mark.timeout(600)
def test_one_cache_folder_with_partitioning_on_off_and_on_again(tmp_path, device, compiler):
    split = ["tests::halve"]
    at_once = [start(tmp_path, device, split) for _ in range(2)]
    for first in map(counts, at_once):
        assert (first["miss"] + first["hit"], first["segments"]) == (2, 5), "two pieces serve every block and bucket"
    assert counts(start(tmp_path, device, [])) == {"miss": 1, "hit": 0, "segments": 1}
    assert counts(start(tmp_path, device, split)) == {"miss": 0, "hit": 2, "segments": 5}
    for path in (path for path in tmp_path.rglob("*") if path.is_file()):
        os.truncate(path, path.stat().st_size // 2)
    assert counts(start(tmp_path, device, [])) == {"miss": 1, "hit": 0, "segments": 1}


def test_a_function_is_compiled_around_its_breaks(device, compiler):
    calls = []
    scale = eager_on_graph(lambda x: calls.append(len(x)) or x / x[0, 0].abs().item())

    def function(x):
        for _ in range(2):  # The compiler cannot resume inside a loop, and leaves this frame to eager execution.
            x = scale(F.gelu(x) + 2).cos()
        return x

    step = capture(function, (torch.randn(4, 8, device=device),), batch=[8], compile=True, strict=True)
    check(step, function, device)
    assert [(bucket.mode, bucket.segments, bucket.optimised) for bucket in step.buckets] == [("breakable", 3, True)]


def test_a_branch_on_a_size_of_one_is_compiled_for_that_size(device, compiler):
    def function(x):
        return x.clamp(max=100) * 2 if len(x) == 1 else x * 2

    step = capture(function, (torch.randn(4, 8, device=device),), batch=[1, 4], compile=True, strict=True)
    assert step(torch.full((1, 8), 500.0, device=device)).unique().tolist() == [200]
    assert all(bucket.optimised for bucket in step.buckets) and not step.misses


def test_a_slice_that_is_longer_than_one_row_is_compiled_for_that_size(device, compiler):
    def function(x):
        return x[:2].sum(0) + x.sin()

    step = capture(function, (torch.randn(4, 8, device=device),), batch=[1, 4], compile=True, strict=True)
    torch.testing.assert_close(step(x := torch.randn(1, 8, device=device)), function(x))
    assert all(bucket.optimised for bucket in step.buckets) and not step.misses


@pytest.mark.parametrize("split_at", ["*.act", "Softplus", "aten::softplus", "tests::halve"])
def test_split_points_are_breaks_without_compiling_too(device, split_at):
    module = blocks().to(device)
    step = capture(module, (torch.randn(4, 8, device=device),), batch=[8], split_at=[split_at], strict=True)
    check(step, module, device)
    assert [(bucket.mode, bucket.segments) for bucket in step.buckets] == [("breakable", 5)]


@pytest.mark.parametrize("split_at", ["nowhere", "tests::nothing"])
def test_an_unknown_split_point_is_refused(split_at):
    with pytest.raises(UsageError, match=split_at):
        capture(blocks(), (torch.randn(4, 8),), split_at=split_at)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return self.down(self.up(x).relu())


def test_ranks_compile_together_and_a_failure_on_one_steps_all_down(device, compiler):
    def break_the_compiler(_):
        from orchestrator_workers import compat

        if current_rank().tp_rank == 1:
            compat.compile_graph = lambda *_: 1 / 0

    module, plan = Pair().requires_grad_(False), {"up": "colwise", "down": "rowwise"}
    with Orchestrator(module, tp=2, tp_plan=plan, device=device) as ranks:
        step = ranks.capture((torch.randn(4, 8),), batch=[8], compile=True, strict=True)
        check(step, module, "cpu")
        ranks.apply(break_the_compiler)
        with pytest.warns(CaptureWarning, match="without fused or compiled kernels, because rank_1"):
            plain = ranks.capture((torch.randn(2, 4, 8),), compile=True)
        assert (step.buckets[0].optimised, plain.buckets[0].optimised) == (True, False)
        assert len(graph_set(ranks)) == 2
        x = torch.randn(2, 4, 8)
        torch.testing.assert_close(plain(x), module(x), atol=1e-5, rtol=1e-4)
