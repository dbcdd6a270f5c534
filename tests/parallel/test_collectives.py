import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

from orchestrator import Orchestrator, UsageError, current_rank, eager_on_graph
from orchestrator_workers.parallel.group import Group
from orchestrator_workers.protocol.errors import PeerFailed
from orchestrator_workers.protocol.grid import Rank
from orchestrator_workers.protocol.messages import Place


def own(rank, size, dtype):
    return (torch.arange(size) % 7 + rank).to(dtype)


def take_part(rank, one_host, pipes, done):
    """Three ranks use a link, lose it to a failure on the last, and form a new one."""
    torch.set_num_threads(1)
    group = Group(Rank(rank, 0, 3, 1), Place("cpu", 1))
    for _ in range(2):
        meeting = group.listen(one_host) if rank == 0 else pipes[rank - 1][1].recv()
        for pipe, _ in pipes if rank == 0 else ():
            pipe.send(meeting)
        group.join(meeting, 30)
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            for size in (1, 513, 700_001):
                everyone = torch.stack([own(i, size, dtype) for i in range(3)])
                assert torch.equal(group.all_gather(own(rank, size, dtype)), everyone)
                for op, expected in (("sum", everyone.sum(0)), ("max", everyone[2])):
                    group.all_reduce(x := own(rank, size, dtype), op)
                    assert torch.equal(x, expected)
        assert group.least(rank + 0.5) == 0.5
        if rank == 2:
            time.sleep(0.5)
        else:
            with pytest.raises(PeerFailed):
                group.all_reduce(torch.ones(4))
        group.leave()
    done.put(rank)
    os._exit(0)  # As a rank does: a normal exit trips over gloo's abandoned threads.


@pytest.mark.parametrize("one_host", [True, False], ids=["shared memory", "gloo"])
def test_links_compute_abort_and_form_again(one_host):
    from parallel.test_collectives import take_part  # Under the name that a child process can import.

    context = multiprocessing.get_context("spawn")
    pipes, done = [context.Pipe() for _ in range(2)], context.SimpleQueue()
    ranks = [context.Process(target=take_part, args=(rank, one_host, pipes, done), daemon=True) for rank in range(3)]
    [rank.start() for rank in ranks]
    [rank.join(90) for rank in ranks]
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    assert sorted(done.get() for _ in ranks) == [0, 1, 2]


class Talker(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        rank = current_rank()
        mine = x + rank.tp_rank
        total, largest, first = mine.clone(), mine.clone(), mine.clone()
        dist.all_reduce(total, group=rank.tp_group)
        dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True).wait()
        dist.broadcast(first, src=0)
        dist.all_gather(listed := [torch.empty_like(x), torch.empty_like(x)], mine)
        dist.all_gather_into_tensor(joined := x.new_empty(8), mine)
        dist.reduce_scatter_tensor(half := x.new_empty(2), mine)
        dist.all_to_all_single(swapped := torch.empty_like(x), mine)
        dist.barrier()
        return total, largest, first, listed[1], joined, half, swapped

    def in_a_break(self, x):
        @eager_on_graph
        def share(mine):
            dist.all_reduce(mine)
            return mine / mine.max().item()

        dist.all_reduce(total := share(x + current_rank().tp_rank) * 2)
        return total


def test_a_model_may_call_torch_distributed_itself(device):
    with Orchestrator(Talker(), tp=2, tp_plan={"up": "colwise", "down": "rowwise"}, device=device) as ranks:
        step, x = ranks.capture((torch.ones(4),)), torch.arange(4.0)
        both = torch.cat([x, x + 1])
        expected = 2 * x + 1, x + 1, x, x + 1, both, (2 * x + 1)[:2], both[[0, 1, 4, 5]]
        torch.testing.assert_close(step(x), expected)
        assert [(bucket.mode, bucket.reason) for bucket in step.buckets] == [("full", None)]

        broken = ranks.capture((torch.ones(4),), method="in_a_break", strict=True)
        torch.testing.assert_close(broken(x), 4 * (2 * x + 1) / 7)
        assert [(bucket.segments, bucket.hits) for bucket in broken.buckets] == [(2, 1)]

        def count_ranks(_):
            return functional.all_reduce(torch.ones(1, device=device), "sum", current_rank().tp_group).item()

        assert ranks.apply(count_ranks) == {"rank_0": 2, "rank_1": 2}


def test_outside_a_rank_there_is_no_current_rank():
    with pytest.raises(UsageError, match="not a rank"):
        current_rank()
